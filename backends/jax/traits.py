"""What the decoder needs to know of each architecture, from its config. Imports no JAX."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowmill.backends.model.facts import PACKED_ACTIVATIONS, PACKED_ROTARY_TYPES, Activation
from rowmill.schemas.errors import JobError

# Our name for each module, and the checkpoint's. Those under "layers" are relative to one layer.
_LLAMA = {
    "embedding": "embed_tokens", "final_norm": "norm", "layers": "layers", "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
}  # fmt: skip
MODULE_NAMES = {
    "gptj": {
        "embedding": "wte", "final_norm": "ln_f", "layers": "h", "attention_norm": "ln_1", "query": "attn.q_proj",
        "key": "attn.k_proj", "value": "attn.v_proj", "out": "attn.out_proj", "up": "mlp.fc_in", "down": "mlp.fc_out",
    },
    "gpt_neox": {
        "embedding": "embed_in", "final_norm": "final_layer_norm", "layers": "layers",
        "attention_norm": "input_layernorm", "qkv": "attention.query_key_value", "out": "attention.dense",
        "mlp_norm": "post_attention_layernorm", "up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h",
    },
    "gpt2": {
        "embedding": "wte", "positions": "wpe", "final_norm": "ln_f", "layers": "h", "attention_norm": "ln_1",
        "qkv": "attn.c_attn", "out": "attn.c_proj", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj",
    },
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"},
}  # fmt: skip
_EPSILON_KEYS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")


@dataclass(frozen=True, eq=False)
class Traits:
    family: str
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    activation: Activation
    epsilon: float
    parallel_residual: bool
    tied_head: bool
    # For each layer: what scores are multiplied by, and how many positions a token sees (None: all).
    scales: tuple[float, ...]
    windows: tuple[int | None, ...]
    frequencies: np.ndarray  # [rotated size / 2]
    rotary_scale: float

    def splits_into(self, shards: int) -> bool:
        """Whole heads go to each shard. With fewer KV heads than shards, each is copied to several."""
        return self.heads % shards == 0 and (self.kv_heads % shards == 0 or shards % self.kv_heads == 0)


def read_traits(config: Any) -> Traits:
    family = getattr(config, "model_type", "x-transformers")
    if family not in MODULE_NAMES:
        raise _lacks(f"the architecture {family}; it has {', '.join(MODULE_NAMES)}")
    activation = getattr(config, "hidden_act", None) or config.activation_function
    if activation not in PACKED_ACTIVATIONS:
        raise _lacks(f"the activation {activation}")
    for feature in ("quantization_config", "add_cross_attention"):
        if getattr(config, feature, None):
            raise _lacks(f"the config's {feature}")
    heads, depth = config.num_attention_heads, config.num_hidden_layers
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    scale = head_size**-0.5 if getattr(config, "scale_attn_weights", True) else 1.0
    by_depth = getattr(config, "scale_attn_by_inverse_layer_idx", False)
    kinds = config.layer_types if family.startswith("qwen") else ["sliding" if family == "mistral" else ""] * depth
    return Traits(
        family,
        config.vocab_size,
        config.hidden_size,
        heads,
        getattr(config, "num_key_value_heads", None) or heads,
        head_size,
        PACKED_ACTIVATIONS[activation],
        next(getattr(config, key) for key in _EPSILON_KEYS if hasattr(config, key)),
        family == "gptj" or getattr(config, "use_parallel_residual", False),
        config.tie_word_embeddings,
        tuple(scale / (index + 1) if by_depth else scale for index in range(depth)),
        tuple(config.sliding_window if kind.startswith("sliding") else None for kind in kinds),
        *_rotary(config, head_size),
    )


def _lacks(what: str) -> JobError:
    return JobError(f"hardware.backend: the JAX decoder lacks {what}. Use backend torch for this model.")


def _rotary(config: Any, head_size: int) -> tuple[np.ndarray, float]:
    if config.model_type == "gpt2":
        return np.zeros(0, np.float32), 1.0
    rope: dict[str, Any]
    if config.model_type == "gptj":
        rope, size = {"rope_type": "default", "rope_theta": 10_000.0}, config.rotary_dim or head_size
    else:
        rope = config.rope_parameters
        size = int(head_size * rope.get("partial_rotary_factor", 1)) if config.model_type == "gpt_neox" else head_size
    if rope["rope_type"] not in PACKED_ROTARY_TYPES:
        raise _lacks(f"the rotary scaling {rope['rope_type']}")
    powers = np.float64(rope["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    plain = 1 / powers.astype(np.float32)
    if rope["rope_type"] == "default":
        return plain, 1.0
    kept, factor, scale = _scaling(rope, plain.astype(np.float64), config.max_position_embeddings)
    return (plain * kept + plain / factor * (1 - kept)).astype(np.float32), scale


def _scaling(rope: dict[str, Any], plain: np.ndarray, context: int) -> tuple[Any, float, float]:
    """How far each frequency stays as it was, what the rest of it is divided by, and the scale of cos and sin."""
    trained = rope.get("original_max_position_embeddings", context)
    factor = rope.get("factor") or context / trained
    if rope["rope_type"] == "linear":
        return 0.0, factor, 1.0
    if rope["rope_type"] == "llama3":
        turns, low, high = trained * plain / (2 * math.pi), rope["low_freq_factor"], rope["high_freq_factor"]
        return np.clip((turns - low) / (high - low), 0, 1), factor, 1.0

    def index_with(turns: float) -> float:
        return len(plain) * math.log(trained / (2 * math.pi * turns)) / math.log(rope["rope_theta"])

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = index_with(rope.get("beta_fast") or 32), index_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    kept = 1 - np.clip((np.arange(len(plain)) - low) / (high - low or 1e-3), 0, 1)
    own, overall = rope.get("mscale"), rope.get("mscale_all_dim")
    scale = magnitude(own) / magnitude(overall) if own and overall else magnitude(1)
    return kept, factor, rope.get("attention_factor") or scale
