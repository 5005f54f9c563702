"""A config that notes which of its keys are read, so that one which the table passes over can be found."""

import inspect
import re
from functools import cache
from pathlib import Path
from typing import Any

# They shape training, other heads or the precision of transformers' own code, or the runner reads them.
_HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id)|(summary|output|router|mamba|time_step)_.*|initializer_range|use_cache|dtype"
    r"|(num_)?labels|problem_type|return_dict|tie_word_embeddings|max_position_embeddings|n_positions"
    r"|reorder_and_upcast_attn|add_cross_attention|is_decoder"
)
_ROTARY_KEYS = (
    "rope_type", "rope_theta", "factor", "partial_rotary_factor", "original_max_position_embeddings",
    "llama_4_scaling_beta", "mrope_section",
)  # fmt: skip
# Those that the table takes from a layer's own settings.
_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


class NotedConfig:
    def __init__(self, config: Any, read: set[str] | None = None) -> None:
        self._config, self._read = config, set() if read is None else read

    def __getattr__(self, key: str) -> Any:
        self._read |= {key, self._config.attribute_map.get(key, key)}
        return getattr(self._config, key)

    def setting(self, *keys: str) -> Any:
        """The first of these that its model type has. A config may hold other types' keys too, which nothing reads."""
        return next((getattr(self, key) for key in keys if hasattr(type(self._config), key)), None)

    @property
    def _in_code(self) -> frozenset[str]:
        kind: type = type(self._config)
        return _keys_in_code(kind)

    @property
    def head_size(self) -> int:
        own = getattr(self, "head_dim", None) if "head_dim" in self._in_code else None
        return own or self.hidden_size // self.num_attention_heads

    def of_layer(self, layer: int) -> "NotedConfig":
        return NotedConfig(self._config.per_layer_config[layer], self._read) if self._config.is_heterogeneous else self

    def unknown_layer_key(self) -> str | None:
        """One that differs between layers. Ask first: such a key cannot be read from the config as a whole."""
        known = _LAYER_KEYS if "per_layer_config" in self._in_code else set()
        own = set(self._config.per_layer_attributes or ()) - known
        return f"per_layer_config.{min(own)}" if own else None

    def unknown_key(self) -> str | None:
        """One that is not at its default and has not been read, though transformers' code for the model reads it."""
        config, in_code = self._config, self._in_code
        for key, value in vars(config).items():
            spellings = {key, *(alias for alias, name in config.attribute_map.items() if name == key)}
            is_open = not (spellings & self._read or _HARMLESS.fullmatch(key))
            if is_open and spellings & in_code and value != getattr(type(config), key, None):
                return key
        rotary = (key for part in rotary_settings(config) for key in part if key not in _ROTARY_KEYS)
        return next((f"rope_parameters.{key}" for key in rotary if f"rope_parameters.{key}" in in_code), None)


def rotary_settings(config: Any) -> list[dict[str, Any]]:
    """One for all layers, or one for each type of layer."""
    settings = (config.rope_parameters if hasattr(type(config), "rope_parameters") else None) or {}
    return [part for part in settings.values() if isinstance(part, dict)] or [settings]


@cache
def _keys_in_code(config_class: type) -> frozenset[str]:
    """From the source's text, since importing a model's code takes seconds."""
    module = next(each for each in config_class.__mro__ if each.__module__.startswith("transformers."))
    path = Path(inspect.getfile(module))
    source = path.with_name(path.name.replace("configuration", "modeling")).read_text("utf-8")
    keys = re.findall(r"""config(?:\.|, ["'])(\w+)""", source)
    rotary = re.findall(r"""rope_parameters(?:\[|\.get\()["'](\w+)""", source)
    return frozenset([*keys, *(f"rope_parameters.{key}" for key in rotary)])
