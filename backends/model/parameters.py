"""Counts a transformer's parameters from its config, closely enough to bound `auto` settings."""

import math
from contextlib import suppress
from copy import deepcopy
from typing import Any

from rowmill.backends.model.decoders.architectures import read_architecture
from rowmill.backends.model.decoders.quantized import FP8_ROLES, MXFP4_GROUP, MXFP4_ROLES
from rowmill.backends.model.decoders.shapes import OUTER_ROLES, Architecture


def estimate_parameters(config: Any, is_packed_decoder: bool) -> int:
    """The parameters of the text model and its head. For a packed decoder the count is exact, but for biases."""
    if is_packed_decoder:
        return sum(math.prod(shape) for _, shape in _modules(read_architecture(config), has_tied_head(config)))
    text = config.get_text_config()
    # Experts hold most of such a model, and each family has its own way to say which layers have how large ones.
    has_experts = any("expert" in key and value for key, value in text.to_dict().items())
    return (has_experts and _count_on_meta_device(text)) or _by_usual_keys(text, has_tied_head(config))


def _count_on_meta_device(config: Any) -> int | None:
    """Count by building the model without weights, which takes seconds. None if transformers lacks its code."""
    import torch
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    with suppress(Exception), torch.device("meta"):  # A config that it cannot build is reported when it is loaded.
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](deepcopy(config)).num_parameters()
    return None


def has_tied_head(config: Any) -> bool:
    # The model around a text model has the head, and so decides whether that is tied.
    return getattr(config, "tie_word_embeddings", getattr(config.get_text_config(), "tie_word_embeddings", False))


def bytes_on_gpu(architecture: Architecture, is_tied: bool, value_bytes: int) -> int:
    """The size of a packed decoder's weights on a GPU, where FP8 and MXFP4 stay quantised."""

    def width(role: str, inputs: int) -> float:
        if architecture.mxfp4 and role in MXFP4_ROLES and inputs % MXFP4_GROUP == 0:
            return 1 / 2 + 1 / MXFP4_GROUP
        return 1 if architecture.fp8 and role in FP8_ROLES else value_bytes

    return int(sum(math.prod(shape) * width(role, shape[-1]) for role, shape in _modules(architecture, is_tied)))


def _modules(architecture: Architecture, is_tied: bool) -> list[tuple[str, tuple[int, ...]]]:
    """The role and the shape of each weight."""
    modules: list[tuple[str, int | None]] = [(role, None) for role in architecture.roles if role in OUTER_ROLES]
    modules += [] if is_tied else [("head", None)]
    modules += [(role, layer) for layer in range(len(architecture.layers)) for role in architecture.roles_in(layer)]
    return [(role, architecture.shape_of(role, layer)) for role, layer in modules]


def _by_usual_keys(config: Any, is_tied: bool) -> int:
    config = config.per_layer_config[0] if config.is_heterogeneous else config

    def setting(*keys: str) -> int:
        return next((value for key in keys if isinstance(value := getattr(config, key, None), int) and value > 0), 0)

    width, depth, heads = setting("hidden_size"), setting("num_hidden_layers"), setting("num_attention_heads") or 1
    head_size, kv_heads = setting("head_dim") or width // heads, setting("num_key_value_heads") or heads
    attention = 2 * width * head_size * (heads + kv_heads)
    inner = setting("intermediate_size", "ffn_dim", "n_inner", "d_ff") or 4 * width
    # Models with grouped KV heads have a gate; nearly all older ones have none.
    unit = (3 if setting("num_key_value_heads") else 2) * width
    mlps = depth * unit * inner
    if experts := setting("num_local_experts", "num_experts", "n_routed_experts"):
        expert = setting("moe_intermediate_size") or inner
        shared = setting("shared_expert_intermediate_size") or setting("n_shared_experts") * expert
        dense = setting("first_k_dense_replace") + len(getattr(config, "mlp_only_layers", None) or ())
        sparse = (depth - dense) // (setting("decoder_sparse_step", "interleave_moe_layer_step") or 1)
        mlps += sparse * unit * (experts * expert + shared - inner)
    tables = 1 if is_tied else 2
    return depth * attention + mlps + tables * width * config.vocab_size
