"""Turns a config into an `Architecture` through the table of models, or says why that cannot be done."""

from dataclasses import replace
from typing import Any

from rowmill.backends.model.decoders.config import TrackedConfig, rotary_settings
from rowmill.backends.model.decoders.entry import Entry
from rowmill.backends.model.decoders.quantized import read_quantization
from rowmill.backends.model.decoders.shapes import Activation, Architecture, AttentionShape, LayerShape
from rowmill.backends.model.decoders.table import TABLE, WRAPPERS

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
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")
_UNKNOWN = "its config sets {}, which the table of models does not know"


def model_types(backend: str) -> list[str]:
    return [name for name, entry in TABLE.items() if backend in entry.backends]


def decoder_config(config: Any) -> Any:
    """The text model's config for a multimodal model in the table, and otherwise `config` itself."""
    return config.text_config if getattr(config, "model_type", None) in WRAPPERS else config


def entry_of(config: Any) -> Entry | None:
    return TABLE.get(getattr(decoder_config(config), "model_type", ""))


def unsupported_reason(config: Any, backend: str) -> str | None:
    """Why the back end's packed decoder cannot run this model. None if it can."""
    entry, text = entry_of(config), decoder_config(config)
    if entry is None or backend not in entry.backends:
        return f"the architecture {getattr(text, 'model_type', 'x-transformers')} is not in its table of models"
    tracked = TrackedConfig(text, entry)
    if key := tracked.unknown_layer_key():
        return _UNKNOWN.format(key)
    if (activation := tracked.setting(*_ACTIVATION_KEYS)) not in ACTIVATIONS:
        return f"the activation {activation} is not built in"
    for settings in rotary_settings(text):
        if (rotary := settings.get("rope_type", "default")) not in ROTARY_TYPES + entry.rotary_types:
            return f"the rotary scaling {rotary} is not built in"
    if other := set(tracked.setting("layer_types") or ()).difference(_LAYER_TYPES):
        return f"layers of the type {min(other)} are not built in"
    both_ways = getattr(tracked, "use_bidirectional_attention", None) in (True, "all")
    if (both_ways and text.model_type.startswith("gemma")) or not getattr(tracked, "is_causal", True):
        return "its tokens attend both ways"
    if cause := read_quantization(config).unsupported_reason or entry.unsupported_reason(tracked):
        return cause
    _read(entry, tracked)
    return (key := tracked.unknown_key()) and _UNKNOWN.format(key)


def read_architecture(config: Any) -> Architecture:
    """The architecture of a model that has no `unsupported_reason`."""
    text, wrapper = decoder_config(config), WRAPPERS.get(config.model_type)
    entry = TABLE[text.model_type]
    return replace(_read(entry, TrackedConfig(text, entry)), **wrapper.model if wrapper else {})


def _read(entry: Entry, config: TrackedConfig) -> Architecture:
    return Architecture(
        roles=tuple(entry.layout.names),
        biases=tuple(entry.biases(config)),
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        layers=tuple(_layer(entry, config.of_layer(index), index) for index in range(config.num_hidden_layers)),
        activation=ACTIVATIONS[config.setting(*_ACTIVATION_KEYS)],
        epsilon=config.setting("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
        **entry.model(config),
    )


def _layer(entry: Entry, config: TrackedConfig, index: int) -> LayerShape:
    heads, size = config.num_attention_heads, config.head_size
    kind = kinds[index] if (kinds := config.setting("layer_types")) else None
    usual = AttentionShape(
        heads, config.setting("num_key_value_heads") or heads, size, size, size**-0.5,
        rotary_kind=kind if kind in (config.setting("rope_parameters") or ()) else None,
    )  # fmt: skip
    mlp_width = config.setting("intermediate_size", "n_inner") or 4 * config.hidden_size
    return replace(
        LayerShape(replace(usual, **entry.attention(config, index)), mlp_width), **entry.layer(config, index)
    )
