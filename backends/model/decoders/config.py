"""Tracks which keys of a config the table of models reads, so that a key which it would ignore can be reported."""

import dataclasses
import re
from functools import cache
from typing import Any

from rowmill.backends.model.decoders.entry import Entry

# Keys that change no result of the decoder's body. They concern training, other heads or transformers' own precision,
# or the runner reads them, or the config has already turned them into `layer_types` and other keys.
_HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id)|(summary|output|router|mamba|time_step)_.*|initializer_range|use_cache|dtype"
    r"|(num_)?labels|problem_type|return_dict|tie_word_embeddings|max_position_embeddings|n_positions"
    r"|reorder_and_upcast_attn|add_cross_attention|is_decoder|pretraining_tp"
    r"|max_window_layers|use_sliding_window|no_rope_layer_interval"
)


class TrackedConfig:
    """Wraps a transformers config, and records each key that is read through it."""

    def __init__(self, config: Any, entry: Entry, read_keys: set[str] | None = None) -> None:
        self._config, self._entry, self._read_keys = config, entry, set() if read_keys is None else read_keys

    def __getattr__(self, key: str) -> Any:
        self._read_keys |= {key, self._config.attribute_map.get(key, key)}
        return getattr(self._config, key)

    def setting(self, *keys: str) -> Any:
        """The value of the first key that this model type declares. A config may hold other types' keys too."""
        return next((getattr(self, key) for key in keys if hasattr(type(self._config), key)), None)

    @property
    def head_size(self) -> int:
        head_dim = getattr(self, "head_dim", None) if self._entry.reads_head_dim else None
        return head_dim or self.hidden_size // self.num_attention_heads

    def of_layer(self, layer: int) -> "TrackedConfig":
        if not self._config.is_heterogeneous:
            return self
        return TrackedConfig(self._config.per_layer_config[layer], self._entry, self._read_keys)

    def unknown_layer_key(self) -> str | None:
        """A key that differs between layers where the table expects one value. Call this before reading any key."""
        unknown = set(self._config.per_layer_attributes or ()).difference(self._entry.per_layer_keys)
        return f"per_layer_config.{min(unknown)}" if unknown else None

    def unknown_key(self) -> str | None:
        """A key that the model type declares, that is not at its default, and that has not been read."""
        config = self._config
        for key in declared_keys(config.model_type):
            is_unread = key not in self._read_keys and not _HARMLESS.fullmatch(key)
            if is_unread and key in vars(config) and vars(config)[key] != getattr(type(config), key, None):
                return key
        return None


@cache
def declared_keys(model_type: str) -> tuple[str, ...]:
    """The fields of transformers' config class for a model type, without those that all configs have."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return tuple(field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type]) if field.name not in common)


def rotary_settings(config: Any) -> list[dict[str, Any]]:
    """The config's `rope_parameters`: one dict for all layers, or one for each type of layer."""
    settings = (config.rope_parameters if hasattr(type(config), "rope_parameters") else None) or {}
    return [part for part in settings.values() if isinstance(part, dict)] or [settings]
