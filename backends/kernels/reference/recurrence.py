"""The gated delta rule over one span, in plain torch."""

import torch
import torch.nn.functional as F

from rowmill.backends.kernels.protocol import Recurrence


def recur_span(
    layer: Recurrence, x: torch.Tensor, rates: torch.Tensor, history: torch.Tensor, memory: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """What the queries read, and the history and the memory after the span."""
    shape, inputs = layer.shape, torch.cat([history, x.float()])
    mixed = F.silu((inputs.unfold(0, shape.taps, 1) * layer.convolution.T).sum(-1))
    keyed, values = mixed.tensor_split([2 * shape.key_heads * shape.key_size], dim=1)
    keyed = keyed.unflatten(1, (2, shape.key_heads, -1)).repeat_interleave(shape.value_heads // shape.key_heads, dim=2)
    queries, keys = (keyed * (keyed.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
    writes, decays = rates.float().chunk(2, dim=1)
    fades, read = (layer.decay_scale * F.softplus(decays + layer.decay_bias)).exp(), []
    tokens = zip(queries, keys, values.unflatten(1, (shape.value_heads, -1)), writes.sigmoid(), fades, strict=True)
    for query, key, value, write, fade in tokens:
        memory = memory * fade[:, None, None]
        news = (value - (key[..., None] * memory).sum(1)) * write[:, None]
        memory = memory + key[..., None] * news[:, None]
        read.append((query[..., None] * memory).sum(1).flatten() * shape.key_size**-0.5)
    return torch.stack(read).to(x.dtype), inputs[len(x) :], memory
