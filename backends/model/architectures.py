"""The one table of the decoders that rowmill computes itself, on torch and on JAX.

It is an allow-list: each entry is tested against transformers, past its window. Every other model is left-padded.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
ROTARY_TYPES = ("default", "linear", "llama3", "yarn")
# A role is our name for a module. These stand outside the layers.
OUTER_ROLES = ("embedding", "positions", "final_norm", "head")
QKV = ("query", "key", "value")
# The axis of a role's weight that is split when a replica has several devices. Others are whole on each.
SPLIT_AXES = {"embedding": 0, "head": 0, "query": 0, "key": 0, "value": 0, "gate": 0, "up": 0, "out": 1, "down": 1}

_ATTENTION, _MLP, _NORMS = (*QKV, "out"), ("gate", "up", "down"), ("attention_norm", "mlp_norm", "final_norm")
_ACTIVATION_KEYS = ("hidden_act", "activation_function")


@dataclass(frozen=True)
class Layout:
    """How a checkpoint stores the modules."""

    # By role. "layers" is the list of layers, and the roles within a layer are relative to one.
    names: dict[str, str]
    # Where query, key and value are one module: all queries first, or the three of each head together.
    fused_qkv: Literal["by_kind", "by_head"] | None = None
    # The layers' matrices are [inputs, outputs].
    transposed: bool = False
    # Rotary positions turn neighbouring values, and not the two halves of a head.
    interleaved_rotary: bool = False


@dataclass(frozen=True)
class Entry:
    """What transformers' code for a model type does, beyond what the usual config keys say."""

    layout: Layout
    # The roles that have a bias. A norm with one is a LayerNorm, and without one an RMSNorm.
    biases: Callable[[Any], Iterable[str]]
    # From the config and a layer's index: how many positions a token sees.
    window: Callable[[Any, int], int | None] = lambda config, layer: None
    # From the config and the head size: how much of a head is rotated.
    rotated: Callable[[Any, int], int] = lambda config, size: size
    parallel_residual: Callable[[Any], bool] = lambda config: False
    backends: tuple[str, ...] = ("torch", "jax")


def _window_by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


_LLAMA = Layout({
    "embedding": "embed_tokens", "final_norm": "norm", "layers": "layers", "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
})  # fmt: skip
TABLE = {
    "gpt2": Entry(
        Layout({
            "embedding": "wte", "positions": "wpe", "final_norm": "ln_f", "layers": "h", "attention_norm": "ln_1",
            **dict.fromkeys(QKV, "attn.c_attn"), "out": "attn.c_proj", "mlp_norm": "ln_2", "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        }, fused_qkv="by_kind", transposed=True),
        biases=lambda config: _ATTENTION + _MLP + _NORMS,
        rotated=lambda config, size: 0,
    ),
    "gpt_neox": Entry(
        Layout({
            "embedding": "embed_in", "final_norm": "final_layer_norm", "layers": "layers",
            "attention_norm": "input_layernorm", **dict.fromkeys(QKV, "attention.query_key_value"),
            "out": "attention.dense", "mlp_norm": "post_attention_layernorm", "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
        }, fused_qkv="by_head"),
        biases=lambda config: _ATTENTION * config.attention_bias + _MLP + _NORMS,
        rotated=lambda config, size: int(size * config.rope_parameters.get("partial_rotary_factor", 1)),
        parallel_residual=lambda config: config.use_parallel_residual,
    ),
    "gptj": Entry(
        Layout({
            "embedding": "wte", "final_norm": "ln_f", "layers": "h", "attention_norm": "ln_1", "query": "attn.q_proj",
            "key": "attn.k_proj", "value": "attn.v_proj", "out": "attn.out_proj", "up": "mlp.fc_in",
            "down": "mlp.fc_out",
        }, interleaved_rotary=True),
        biases=lambda config: (*_MLP, *_NORMS, "head"),
        rotated=lambda config, size: config.rotary_dim or size,
        parallel_residual=lambda config: True,
        backends=("jax",),
    ),
    "llama": Entry(_LLAMA, biases=lambda config: _ATTENTION * config.attention_bias + _MLP * config.mlp_bias),
    "mistral": Entry(_LLAMA, biases=lambda config: (), window=lambda config, layer: config.sliding_window),
    "qwen2": Entry(_LLAMA, biases=lambda config: QKV, window=_window_by_layer_type),
    "qwen3": Entry(
        replace(_LLAMA, names=_LLAMA.names | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}),
        biases=lambda config: _ATTENTION * config.attention_bias,
        window=_window_by_layer_type,
    ),
}  # fmt: skip


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    # How many of a head's first values are rotated.
    rotated: int
    scale: float
    # A token sees this many positions, itself included. None: all before it.
    window: int | None = None

    @property
    def group(self) -> int:
        """The query heads of each KV head."""
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class Architecture:
    """One model: its entry in the table, filled in from its config."""

    layout: Layout
    biases: tuple[str, ...]
    vocabulary: int
    width: int
    mlp_width: int
    # The rows of its table of learned positions, if it has one.
    positions: int
    layers: tuple[AttentionShape, ...]
    activation: Activation
    epsilon: float
    parallel_residual: bool

    @property
    def layer_roles(self) -> list[str]:
        return [role for role in self.layout.names if role not in (*OUTER_ROLES, "layers")]

    @property
    def cached_values(self) -> int:
        """The keys and values that one token leaves in the cache."""
        return sum(2 * layer.kv_heads * layer.head_size for layer in self.layers)

    def shape_of(self, role: str, layer: int | None) -> tuple[int, ...]:
        """Of a role's weight. A matrix is [outputs, inputs]."""
        attention, width = self.layers[layer or 0], self.width
        queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(_NORMS, (width,)),
            **dict.fromkeys(["embedding", "head"], (self.vocabulary, width)),
            **dict.fromkeys(["key", "value"], (keys, width)),
            **dict.fromkeys(["query_norm", "key_norm"], (attention.head_size,)),
            **dict.fromkeys(["gate", "up"], (self.mlp_width, width)),
            "positions": (self.positions, width),
            "query": (queries, width),
            "out": (width, queries),
            "down": (width, self.mlp_width),
        }
        return shapes[role]


def model_types(backend: str) -> list[str]:
    return [name for name, entry in TABLE.items() if backend in entry.backends]


def obstacle(config: Any, backend: str) -> str | None:
    """Why the back end's own decoder cannot run this model."""
    kind, known = getattr(config, "model_type", "x-transformers"), model_types(backend)
    if kind not in known:
        return f"the architecture {kind} is not one of {', '.join(known)}"
    if (activation := _setting(config, *_ACTIVATION_KEYS)) not in ACTIVATIONS:
        return f"the activation {activation} is not built in"
    if (rotary := rotary_type(config)) not in ROTARY_TYPES:
        return f"the rotary scaling {rotary} is not built in"
    if getattr(config, "quantization_config", None):
        return "its weights are quantised"
    if not getattr(config, "is_causal", True):
        return "its tokens attend both ways"
    return None


def rotary_type(config: Any) -> str:
    return (_setting(config, "rope_parameters") or {}).get("rope_type", "default")


def _setting(config: Any, *keys: str, default: Any = None) -> Any:
    """The first of these that its model type has. A config may hold other types' keys too, which nothing reads."""
    return next((getattr(config, key) for key in keys if hasattr(type(config), key)), default)


def read_architecture(config: Any) -> Architecture:
    """Of a model without an `obstacle`."""
    entry, width, heads = TABLE[config.model_type], config.hidden_size, config.num_attention_heads
    size = (not entry.layout.fused_qkv and getattr(config, "head_dim", None)) or width // heads
    kv_heads = _setting(config, "num_key_value_heads") or heads
    scale = size**-0.5 if _setting(config, "scale_attn_weights", default=True) else 1.0
    by_depth = _setting(config, "scale_attn_by_inverse_layer_idx")
    layers = tuple(
        AttentionShape(
            heads, kv_heads, size, entry.rotated(config, size), scale / (index + 1) if by_depth else scale,
            entry.window(config, index),
        )
        for index in range(config.num_hidden_layers)
    )  # fmt: skip
    return Architecture(
        layout=entry.layout,
        biases=tuple(entry.biases(config)),
        vocabulary=config.vocab_size,
        width=width,
        mlp_width=_setting(config, "intermediate_size", "n_inner") or 4 * width,
        positions=config.max_position_embeddings if "positions" in entry.layout.names else 0,
        layers=layers,
        activation=ACTIVATIONS[_setting(config, *_ACTIVATION_KEYS)],
        epsilon=_setting(config, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
        parallel_residual=entry.parallel_residual(config),
    )
