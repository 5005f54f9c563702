"""Counts a transformer's parameters from its config, closely enough to bound `auto` settings."""

from typing import Any


def estimate_parameters(config: Any) -> int:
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
    tables = 1 if getattr(config, "tie_word_embeddings", False) else 2
    return depth * attention + mlps + tables * width * config.vocab_size
