"""The parts of a decoder layer. Each loads its modules from the weights, and runs on any set of kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rowmill.backends.kernels.protocol import Attention, Experts, Kernels, Matrix, Norm, Recurrence, Rows
from rowmill.backends.model.decoders.quantized import Module, joined
from rowmill.backends.model.decoders.shapes import QKV, AttentionShape, ExpertShape, RecurrentShape
from rowmill.backends.model.decoders.sharding import is_split
from rowmill.backends.model.decoders.weights import Weights

# Computes rows, and adds them onto its argument unless that is None.
_Addend = Callable[[Rows | None], Rows]
# Weights that keep at least 16 bits: their errors would change routing, accumulate, or go straight into the logits.
_WIDE_ROLES = ("router", "shared_router", "write_rate", "positions", "embedding", "head")
_EXPERT_NORMS = ("router_norm", "experts_norm")
_NORM_ROLES = (
    "attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm", "dense_post_norm", "experts_post_norm",
    "layer_post_norm", *_EXPERT_NORMS,
)  # fmt: skip


class TensorParallelGroup(NamedTuple):
    """This device's part in tensor parallelism."""

    rank: int
    # An in-place all-reduce of a torch tensor, summing in rank order.
    sum: Callable[[Any], None]


class WeightLoader:
    """Loads the modules of one layer, or with `layer=None` those outside the layers, into the kernels."""

    def __init__(self, weights: Weights, kernels: Kernels, layer: int | None) -> None:
        self.weights, self.kernels, self.layer, self.architecture = weights, kernels, layer, weights.architecture
        self.roles = self.architecture.roles if layer is None else self.architecture.roles_in(layer)

    def values(self, role: str) -> np.ndarray:
        return self.weights.module(role, self.layer).weight.astype(np.float32)

    def matrix(self, *roles: str, gated: bool = False, scale: float = 1.0, stacked: bool = False) -> Matrix:
        """Fuse the modules `roles` into one matrix. `stacked` gives it a leading axis for a single expert."""
        module: Module = joined([self.weights.module(role, self.layer) for role in roles], self.weights.dtype)
        weight, bias, scales = joined([module], self.weights.dtype, stacked)
        return replace(self.kernels.matrix(weight, bias, gated, scales, wide=roles[0] in _WIDE_ROLES), scale=scale)

    def table(self, role: str, scale: float) -> Matrix:
        """Load an embedding table. Its scale is rounded to the model's type, as it was in training."""
        return self.matrix(role, scale=float(self.weights.dtype.type(scale)))

    def norm(self, role: str) -> Norm | None:
        if role not in self.roles:
            return None
        (weight, bias, _), vector = self.weights.module(role, self.layer), self.kernels.vector
        return Norm(vector(weight), None if bias is None else vector(bias), self.architecture.epsilon)


class _AttentionMixer:
    def __init__(self, load: WeightLoader, shape: AttentionShape, index: int) -> None:
        kernels, epsilon, head_norm = load.kernels, load.architecture.epsilon, None
        queries, keys = shape.heads * shape.head_size, shape.stored_heads * shape.head_size
        self._kernels, self._index = kernels, index
        # (norm, first column, runs) for each norm that the attention kernel does not apply itself.
        self._norms: list[tuple[Any, int, int]] = []
        if shape.wide_norms:
            self._norms += [(load.norm("query_norm"), 0, 1), (load.norm("key_norm"), queries, 1)]
        elif norms := [load.values(role) for role in ("query_norm", "key_norm") if role in load.roles]:
            head_norm = Norm(kernels.vector(np.stack([norms[0], norms[-1]])), None, epsilon)
        if shape.norms_values and keys:
            self._norms.append(
                (Norm(kernels.vector(np.ones(shape.head_size)), None, epsilon), queries + keys, shape.kv_heads)
            )
        self._qkv = load.matrix(*(role for role in QKV if role in load.roles))
        self._gate = load.matrix("attention_gate") if "attention_gate" in load.roles else None
        sinks = kernels.vector(load.values("sinks")) if "sinks" in load.roles else None
        self.cached, self.out_role = Attention(shape, load.weights.rotary(shape), head_norm, sinks), "out"

    def __call__(self, x: Rows, only_outputs: bool) -> Rows:
        kernels, qkv = self._kernels, self._kernels.linear(x, self._qkv)
        for norm, start, runs in self._norms:
            kernels.norm_runs(qkv, norm, start, runs)
        attended = kernels.attend(qkv, self._index, only_outputs)
        attended = kernels.select_outputs(attended) if only_outputs else attended
        if self._gate is None:
            return attended
        return kernels.linear_multiply(
            attended, kernels.select_outputs(x) if only_outputs else x, self._gate, "sigmoid"
        )


class _RecurrentMixer:
    def __init__(self, load: WeightLoader, shape: RecurrentShape, index: int) -> None:
        self._kernels, self._index, vector = load.kernels, index, load.kernels.vector
        self._in, self._rates = load.matrix("recurrent_in"), load.matrix("write_rate", "decay_rate")
        self._gate, self._norm = load.matrix("recurrent_gate"), load.norm("recurrent_norm")
        decay = -np.exp(load.values("decay_scale").astype(np.float64)), load.values("decay_bias")
        self.cached = Recurrence(shape, vector(load.values("convolution")[:, 0].T), *map(vector, decay))
        self.out_role = "recurrent_out"

    def __call__(self, x: Rows, only_outputs: bool) -> Rows:
        kernels = self._kernels
        read = kernels.recur(kernels.linear(x, self._in), kernels.linear(x, self._rates), self._index)
        if only_outputs:
            x, read = kernels.select_outputs(x), kernels.select_outputs(read)
        assert self._norm is not None
        kernels.norm_runs(read, self._norm, 0, self.cached.shape.value_heads)
        return kernels.linear_multiply(read, x, self._gate, "silu")


class _LayerInput:
    """Gemma 4's per-layer embedding, which gates one more product at the end of a layer."""

    def __init__(self, load: WeightLoader, norm: Norm) -> None:
        self._kernels, architecture = load.kernels, load.architecture
        self._table = load.table("layer_embedding", architecture.layer_input**0.5)
        self._projection = load.matrix("layer_projection", scale=architecture.width**-0.5)
        self._norm, self._activation = replace(norm, scale=0.5**0.5), architecture.activation
        self._gate, self._out = load.matrix("layer_gate"), load.matrix("layer_out")

    def __call__(self, x: Rows, embedded: Rows, only_outputs: bool) -> Rows:
        kernels = self._kernels
        embedding = kernels.embed(self._table, None, use_virtual=False)
        embedding = kernels.norm(kernels.linear(embedded, self._projection), self._norm, embedding)
        embedding = kernels.select_outputs(embedding) if only_outputs else embedding
        return kernels.linear(kernels.linear_multiply(embedding, x, self._gate, self._activation), self._out)


class DecoderLayer:
    """One transformer layer: attention or a recurrence, then an MLP, experts or both."""

    def __init__(
        self, load: WeightLoader, index: int, input_norm: Norm | None, parallel_group: TensorParallelGroup | None
    ) -> None:
        architecture, roles, shape = load.architecture, load.roles, load.architecture.layers[index]
        self._kernels, self._parallel_group, self._parallel_residual = (
            load.kernels,
            parallel_group,
            architecture.parallel_residual,
        )
        self._activation, self._mixer_group = architecture.activation, parallel_group if is_split(shape.mixer) else None
        self._norms = {role: load.norm(role) for role in roles if role in _NORM_ROLES}
        self._mixer = (
            _AttentionMixer(load, shape.mixer, index)
            if isinstance(shape.mixer, AttentionShape)
            else _RecurrentMixer(load, shape.mixer, index)
        )
        self.cached = self._mixer.cached
        self._mixer_out = load.matrix(self._mixer.out_role, scale=architecture.residual_scale)
        self._mlp: tuple[Matrix, Matrix] | None = None
        if shape.mlp_width:
            mlp_in = load.matrix("gate", "up", gated=True) if "gate" in roles else load.matrix("up")
            self._mlp = mlp_in, load.matrix("down", scale=architecture.residual_scale)
        self._experts = [_routed_experts(load, shape.experts)] if shape.experts else []
        self._experts += [_shared_expert(load, shape.shared)] if shape.shared else []
        self._input = _LayerInput(load, input_norm) if input_norm else None
        if "layer_scale" in roles and (
            last := self._norms[role := "layer_post_norm" if self._input else "mlp_post_norm"]
        ):
            self._norms[role] = replace(last, scale=float(load.values("layer_scale")[0]))

    def __call__(self, x: Rows, embedded: Rows, only_outputs: bool) -> Rows:
        """With `only_outputs`, return only the rows of the step's outputs. Other tokens just fill the cache."""
        kernels, normed = self._kernels, self._normed(x, "attention_norm")
        mixed = self._mixer(normed, only_outputs)
        if only_outputs:
            x, normed = kernels.select_outputs(x), kernels.select_outputs(normed) if self._parallel_residual else None
        if self._parallel_residual and "mlp_norm" in self._norms:
            normed = self._normed(x, "mlp_norm")
        out = self._product(mixed, self._mixer_out)
        x = self._add(x, lambda onto: self._all_reduced(out, onto, self._mixer_group), "attention_post_norm")
        normed = normed if self._parallel_residual else self._normed(x, "mlp_norm")
        x = self._add(x, lambda onto: self._feed_forward(x, normed, onto), "mlp_post_norm")
        if layer_input := self._input:
            return self._add(x, lambda _: layer_input(x, embedded, only_outputs), "layer_post_norm")
        return x

    def _feed_forward(self, x: Rows, normed: Rows, onto: Rows | None) -> Rows:
        kernels, dense = self._kernels, None
        if self._mlp:
            out = self._product(kernels.linear_activation(normed, self._mlp[0], self._activation), self._mlp[1])
            if not self._experts:
                return self._all_reduced(out, onto, self._parallel_group)
            # Beside a dense MLP, the router and the experts each norm the layer's states anew.
            dense = self._normed(self._all_reduced(out, None, self._parallel_group), "dense_post_norm")
        router_input, expert_input = (
            (normed, normed) if dense is None else (self._normed(x, role) for role in _EXPERT_NORMS)
        )

        def mix(total: Rows | None) -> Rows:
            for experts in self._experts:
                total = kernels.mix_experts(expert_input, router_input, experts, total)
            return total

        if dense is None:
            return self._all_reduced(mix, onto, self._parallel_group)
        return self._add(dense, lambda _: self._all_reduced(mix, None, self._parallel_group), "experts_post_norm")

    def _normed(self, x: Rows, role: str) -> Rows:
        return self._kernels.norm(x, norm) if (norm := self._norms.get(role)) else x

    def _product(self, x: Rows, matrix: Matrix) -> _Addend:
        kernels = self._kernels
        return lambda onto: kernels.linear(x, matrix) if onto is None else kernels.linear_add(onto, x, matrix)

    def _add(self, residual: Rows, addend: _Addend, norm_role: str) -> Rows:
        """`residual` plus the addend, which first goes through the norm `norm_role` if the layer has it."""
        norm = self._norms.get(norm_role)
        return self._kernels.norm(addend(None), norm, residual) if norm else addend(residual)

    def _all_reduced(self, addend: _Addend, onto: Rows | None, parallel_group: TensorParallelGroup | None) -> Rows:
        """Sum the addend over all devices. Only rank 0 adds the residual `onto`."""
        total = addend(None if parallel_group and parallel_group.rank else onto)
        if parallel_group:
            self._kernels.in_place(total, parallel_group.sum)
        return total


def _routed_experts(load: WeightLoader, shape: ExpertShape) -> Experts:
    scales = load.values("expert_scales") if "expert_scales" in load.roles else np.ones(shape.count)
    matrices = load.matrix("router"), load.matrix("experts_in", gated=True), load.matrix("experts_out")
    return Experts(shape, load.architecture.activation, *matrices, load.kernels.vector(scales))


def _shared_expert(load: WeightLoader, shape: ExpertShape) -> Experts:
    up, down = (
        load.matrix("shared_gate", "shared_up", gated=True, stacked=True),
        load.matrix("shared_down", stacked=True),
    )
    scales = load.kernels.vector(np.ones(1))
    return Experts(shape, load.architecture.activation, load.matrix("shared_router"), up, down, scales)
