"""How a sentence-transformers model makes one vector of a text's states, read from its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# In the order in which several are joined.
_POOLINGS = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean", "lasttoken": "last",
}  # fmt: skip
_ABOUT_LENGTH = ("max_length", "truncation", "padding", "restore_suffix")


@dataclass(frozen=True)
class SentenceConfig:
    poolings: tuple[str, ...]
    # The folder and the config of each dense layer after the pooling.
    dense: tuple[tuple[Path, dict[str, Any]], ...] = ()
    normalize: bool = False
    max_tokens: int | None = None
    lower_case: bool = False
    # Put before every text.
    prefix: str = ""
    # Whether the states of that prefix count in the pooling.
    pools_prefix: bool = True
    # A vector is cut to this length. sentence-transformers does that last, after it has normalised.
    dimensions: int | None = None
    cuts_first: bool = False
    # For a model that sends text through its chat template: that one's variables.
    chat_options: dict[str, Any] | None = None
    # A module that only `embed` would need.
    unsupported: str | None = None

    def rewrite(self, text: str) -> str:
        return (self.prefix + text).lower() if self.lower_case else self.prefix + text


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def read_activation(folder: Path, config: Any) -> str | None:
    """Each version of sentence-transformers has saved it in another place, and only torch's own are loaded."""
    saved = (
        _read(folder / "config_sentence_transformers.json").get("activation_fn"),
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    return next((name.rpartition(".")[2] for name in saved if name and name.startswith("torch.")), None)


def read_sentence_config(folder: Path) -> SentenceConfig | None:
    if not (modules := _read(folder / "modules.json")):
        return None
    own, overall = _read(folder / "sentence_bert_config.json"), _read(folder / "config_sentence_transformers.json")
    prefix = overall.get("prompts", {}).get(overall.get("default_prompt_name")) or ""
    poolings: list[str] = []
    dense, normalize, unsupported, pools_prefix = [], False, None, True
    for module in modules[1:]:
        kind, place = module["type"].rpartition(".")[2], folder / Path(module["path"]).name
        config = _read(place / "config.json")
        pools_prefix &= config.get("include_prompt", True) or not prefix
        if kind == "Pooling" and (pools_prefix or "message" not in own.get("modality_config", ())):
            named = config.get("pooling_mode") or [
                mode for key, mode in _POOLINGS.items() if config.get(f"pooling_mode_{key}")
            ]
            poolings = [_POOLINGS.get(mode, mode) for mode in ([named] if isinstance(named, str) else named)]
        elif kind == "Dense" and not normalize and not config.get("use_residual"):
            dense.append((place, config))
        elif kind == "Normalize":
            normalize = True
        else:
            unsupported = unsupported or kind
    chat_options = None
    if "message" in own.get("modality_config", ()):
        saved = (own.get("processing_kwargs") or {}).get("chat_template", {})
        chat_options = {"add_generation_prompt": False, "continue_final_message": False}
        chat_options |= {name: value for name, value in saved.items() if name not in _ABOUT_LENGTH}
    return SentenceConfig(
        tuple(poolings or ["mean"]),
        tuple(dense),
        normalize,
        own.get("max_seq_length"),
        bool(own.get("do_lower_case")),
        prefix,
        pools_prefix,
        overall.get("truncate_dim"),
        chat_options=chat_options,
        unsupported=unsupported,
    )
