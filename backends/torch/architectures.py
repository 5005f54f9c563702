"""Moves the weights of a transformers model into the packed decoder's form, one function per family."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from rowmill.backends.kernels.protocol import Attention, Kernels, Layer, Matrix, Norm, Weights
from rowmill.backends.model.facts import PACKED_ACTIVATIONS, PACKED_FAMILIES


def convert(model: Any, kernels: Kernels) -> Weights:
    """Takes `model` apart as it goes, so that the weights are never in memory twice."""
    model.requires_grad_(False)
    table, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    embedding = kernels.matrix(table)
    head = embedding if output is table else kernels.matrix(output)
    family = _FAMILIES[PACKED_FAMILIES[model.config.model_type]]
    weights = family(model.base_model, kernels, embedding, head)
    model.to_empty(device="meta")
    return weights


def _drain(layers: Any) -> Iterator[Any]:
    while len(layers):
        yield layers.pop(0)


def fused(kernels: Kernels, *linears: Any, gated: bool = False) -> Matrix:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return kernels.matrix(torch.cat([linear.weight for linear in linears]), bias, gated)


def norm_of(kernels: Kernels, module: Any) -> Norm:
    if isinstance(module, torch.nn.LayerNorm):
        return Norm(kernels.vector(module.weight), kernels.vector(module.bias), module.eps)
    return Norm(kernels.vector(module.weight), None, module.variance_epsilon)


def _rotary(body: Any) -> dict[str, Any]:
    rotary = body.rotary_emb
    return {"frequencies": rotary.inv_freq.float().numpy(), "rotary_scale": float(rotary.attention_scaling)}


def _llama(body: Any, kernels: Kernels, embedding: Matrix, head: Matrix) -> Weights:
    config = body.config
    head_size = body.layers[0].self_attn.head_dim
    # Mistral has one window for all layers, in its config. Qwen sets one on the layers that slide.
    shared_window = config.sliding_window if config.model_type == "mistral" else None

    def layer(block: Any) -> Layer:
        attention, head_norm = block.self_attn, None
        if hasattr(attention, "q_norm"):
            both = torch.stack([attention.q_norm.weight, attention.k_norm.weight])
            head_norm = Norm(kernels.vector(both), None, attention.q_norm.variance_epsilon)
        return Layer(
            norm_of(kernels, block.input_layernorm),
            fused(kernels, attention.q_proj, attention.k_proj, attention.v_proj),
            Attention(attention.scaling, getattr(attention, "sliding_window", shared_window), head_norm),
            fused(kernels, attention.o_proj),
            norm_of(kernels, block.post_attention_layernorm),
            fused(kernels, block.mlp.gate_proj, block.mlp.up_proj, gated=True),
            fused(kernels, block.mlp.down_proj),
        )

    return Weights(
        embedding,
        [layer(block) for block in _drain(body.layers)],
        norm_of(kernels, body.norm),
        head,
        config.num_key_value_heads,
        head_size,
        PACKED_ACTIVATIONS[config.hidden_act],
        **_rotary(body),
    )


def _gpt_neox(body: Any, kernels: Kernels, embedding: Matrix, head: Matrix) -> Weights:
    config = body.config
    heads = config.num_attention_heads

    def by_kind(tensor: Any) -> Any:
        """The checkpoint has q, k, v of the first head, then of the second, and so on."""
        return None if tensor is None else tensor.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    def layer(block: Any) -> Layer:
        qkv = block.attention.query_key_value
        return Layer(
            norm_of(kernels, block.input_layernorm),
            kernels.matrix(by_kind(qkv.weight), by_kind(qkv.bias)),
            Attention(block.attention.scaling),
            fused(kernels, block.attention.dense),
            norm_of(kernels, block.post_attention_layernorm),
            fused(kernels, block.mlp.dense_h_to_4h),
            fused(kernels, block.mlp.dense_4h_to_h),
        )

    return Weights(
        embedding,
        [layer(block) for block in _drain(body.layers)],
        norm_of(kernels, body.final_layer_norm),
        head,
        heads,
        config.hidden_size // heads,
        PACKED_ACTIVATIONS[config.hidden_act],
        parallel_residual=config.use_parallel_residual,
        **_rotary(body),
    )


def _gpt2(body: Any, kernels: Kernels, embedding: Matrix, head: Matrix) -> Weights:
    config = body.config

    def transposed(convolution: Any) -> Matrix:
        return kernels.matrix(convolution.weight.T, convolution.bias)

    def layer(block: Any) -> Layer:
        return Layer(
            norm_of(kernels, block.ln_1),
            transposed(block.attn.c_attn),
            Attention(block.attn.scaling),
            transposed(block.attn.c_proj),
            norm_of(kernels, block.ln_2),
            transposed(block.mlp.c_fc),
            transposed(block.mlp.c_proj),
        )

    return Weights(
        embedding,
        [layer(block) for block in _drain(body.h)],
        norm_of(kernels, body.ln_f),
        head,
        config.n_head,
        config.n_embd // config.n_head,
        PACKED_ACTIVATIONS[config.activation_function],
        learned_positions=kernels.matrix(body.wpe.weight),
    )


_FAMILIES: dict[str, Callable[[Any, Kernels, Matrix, Matrix], Weights]] = {
    "llama": _llama,
    "gpt_neox": _gpt_neox,
    "gpt2": _gpt2,
}
