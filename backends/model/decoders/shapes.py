"""Describes a decoder's sizes and arithmetic, independent of any config's or checkpoint's names.

A role is rowmill's name for a module, such as "query" or "mlp_norm".
"""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]

QKV = ("query", "key", "value")
ATTENTION, MLP = (*QKV, "out"), ("gate", "up", "down")
# The roles outside the layers.
OUTER_ROLES = ("embedding", "positions", "final_norm", "head", "layer_input_norm")
_ATTENTION_ROLES = (*ATTENTION, "query_norm", "key_norm", "attention_gate", "sinks")
_RECURRENT_ROLES = (
    "recurrent_in", "convolution", "write_rate", "decay_rate", "decay_scale", "decay_bias", "recurrent_norm",
    "recurrent_gate", "recurrent_out",
)  # fmt: skip
_EXPERT_ROLES = (
    "router", "experts_in", "experts_out", "router_norm", "expert_scales", "experts_norm", "experts_post_norm",
    "dense_post_norm",
)  # fmt: skip
_SHARED_ROLES = ("shared_router", "shared_gate", "shared_up", "shared_down")
_LAYER_INPUT_ROLES = ("layer_embedding", "layer_projection", "layer_gate", "layer_out", "layer_post_norm")


@dataclass(frozen=True)
class AttentionShape:
    """The sizes and variants of one layer's attention."""

    heads: int
    kv_heads: int
    head_size: int
    # How many of a head's first values are rotated.
    rotated: int
    scale: float
    # The sliding window: a token sees this many positions, itself included. None: all before it.
    window: int | None = None
    # Where tokens attend both ways, each sees at most this many after it.
    ahead: int | None = None
    # Scores become cap * tanh(score / cap).
    cap: float | None = None
    # The layer's type, where each type has rotary settings of its own.
    rotary_kind: str | None = None
    # (rate, period): a query is multiplied by 1 + rate * log(1 + position // period).
    growth: tuple[float, int] | None = None
    # For a layer without keys and values of its own, the earlier layer whose it reads.
    source: int | None = None
    # One matrix gives both keys and values.
    value_is_key: bool = False
    # Each value head is divided by its root mean square.
    norms_values: bool = False
    # The norms of queries and keys span all heads.
    wide_norms: bool = False

    @property
    def group(self) -> int:
        """The number of query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def reach(self) -> tuple[int | None, int | None]:
        return self.window, self.ahead

    @property
    def stored_heads(self) -> int:
        return self.kv_heads if self.source is None else 0


@dataclass(frozen=True)
class RecurrentShape:
    """A gated delta rule after a short convolution."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def sections(self) -> list[int]:
        """The channels of all query heads, then of all key heads, then of all value heads."""
        return [*[self.key_heads * self.key_size] * 2, self.value_heads * self.value_size]

    @property
    def channels(self) -> int:
        return sum(self.sections)

    @property
    def state_values(self) -> int:
        return self.value_heads * self.key_size * self.value_size + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class ExpertShape:
    """The sizes and routing of one layer's mixture of experts."""

    count: int
    chosen: int
    width: int
    # A chosen expert's weight: a softmax over those chosen or over all, or the sigmoid of its own score.
    weighting: Literal["chosen", "all", "sigmoid"] = "chosen"
    # (slope, limit): both halves are clamped, and the result is gate * sigmoid(slope * gate) * (signal + 1).
    clamp: tuple[float, float] | None = None


@dataclass(frozen=True)
class LayerShape:
    """One layer: its attention or recurrence (the mixer), and its MLP or experts."""

    mixer: AttentionShape | RecurrentShape
    # 0 in a layer that has only experts.
    mlp_width: int
    experts: ExpertShape | None = None
    # One expert that every token takes.
    shared: ExpertShape | None = None


@dataclass(frozen=True)
class Architecture:
    """A model's entry in the table of models, filled in from its config."""

    # The roles that occur in any layer or outside the layers.
    roles: tuple[str, ...]
    # The roles that have a bias. A norm with one is a LayerNorm, and without one an RMSNorm.
    biases: tuple[str, ...]
    vocabulary: int
    width: int
    layers: tuple[LayerShape, ...]
    activation: Activation
    epsilon: float
    # The number of learned position embeddings. 0: there are none.
    positions: int = 0
    parallel_residual: bool = False
    embedding_scale: float = 1.0
    # Multiplies input embeddings that are passed in place of a token's.
    given_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # The width of the per-layer input embeddings, as in Gemma 4. 0: there are none.
    layer_input: int = 0
    # A row of more tokens than this takes LongRoPE's long frequencies, from its first token on.
    long_above: int | None = None
    # Whether the products within layers are in FP8.
    fp8: bool = False
    # Whether the experts' weights stay in MXFP4.
    mxfp4: bool = False

    @property
    def attentions(self) -> list[AttentionShape]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionShape)]

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent states, which are in float32."""
        return 4 * sum(layer.mixer.state_values for layer in self.layers if isinstance(layer.mixer, RecurrentShape))

    def roles_in(self, layer: int) -> list[str]:
        shape, absent = self.layers[layer], {*OUTER_ROLES}
        if isinstance(shape.mixer, RecurrentShape):
            absent.update(_ATTENTION_ROLES)
        else:
            absent.update(_RECURRENT_ROLES, () if shape.mixer.source is None else ("key", "value", "key_norm"))
        for roles, present in (
            (MLP, shape.mlp_width),
            (_EXPERT_ROLES, shape.experts),
            (_SHARED_ROLES, shape.shared),
            (_LAYER_INPUT_ROLES, self.layer_input),
        ):
            absent.update(() if present else roles)
        return [role for role in self.roles if role not in absent]

    def sections_of(self, role: str, layer: int) -> list[int]:
        """The sizes of the sections of a role's outputs. Each section spans all heads, or the whole inner width."""
        mixer, shape = self.layers[layer].mixer, self.shape_of(role, layer)
        if role in ("recurrent_in", "convolution") and isinstance(mixer, RecurrentShape):
            return mixer.sections
        return [shape[1] // 2] * 2 if role == "experts_in" else [shape[0]]

    def shape_of(self, role: str, layer: int | None) -> tuple[int, ...]:
        """The shape of a role's weight.

        A matrix is [outputs, inputs], and the experts' have a first axis of experts.
        """
        layer_shape, width, extra = self.layers[layer or 0], self.width, self.layer_input
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(["embedding", "head"], (self.vocabulary, width)),
            **dict.fromkeys(["gate", "up"], (layer_shape.mlp_width, width)),
            **dict.fromkeys(["layer_projection", "layer_gate"], (extra, width)),
            "positions": (self.positions, width), "down": (width, layer_shape.mlp_width), "layer_scale": (1,),
            "layer_embedding": (self.vocabulary, extra), "layer_input_norm": (extra,), "layer_out": (width, extra),
        }  # fmt: skip
        if isinstance(mixer := layer_shape.mixer, AttentionShape):
            queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
            shapes |= dict.fromkeys(["query", "attention_gate"], (queries, width))
            shapes |= {"key": (keys, width), "value": (keys, width), "out": (width, queries), "sinks": (mixer.heads,)}
            shapes["query_norm"] = (queries if mixer.wide_norms else mixer.head_size,)
            shapes["key_norm"] = (keys if mixer.wide_norms else mixer.head_size,)
        else:
            heads, values = mixer.value_heads, mixer.value_heads * mixer.value_size
            shapes |= {"recurrent_in": (mixer.channels, width), "convolution": (mixer.channels, 1, mixer.taps)}
            shapes |= {
                "write_rate": (heads, width),
                "decay_rate": (heads, width),
                "recurrent_norm": (mixer.value_size,),
            }
            shapes |= {"decay_scale": (heads,), "decay_bias": (heads,)}
            shapes |= {"recurrent_gate": (values, width), "recurrent_out": (width, values)}
        if experts := layer_shape.experts:
            count, inner = experts.count, experts.width
            shapes |= {"router": (count, width), "expert_scales": (count,)}
            shapes |= {"experts_in": (count, 2 * inner, width), "experts_out": (count, width, inner)}
        if shared := layer_shape.shared:
            shapes |= dict.fromkeys(["shared_gate", "shared_up"], (shared.width, width))
            shapes |= {"shared_router": (1, width), "shared_down": (width, shared.width)}
        return shapes.get(role, (width,))
