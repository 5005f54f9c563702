"""Reads how a sentence-transformers model turns a text's hidden states into one embedding."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The pooling modes, in the order in which several are concatenated.
_POOLINGS = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean", "lasttoken": "last",
}  # fmt: skip
_ABOUT_LENGTH = ("max_length", "truncation", "padding", "restore_suffix")


@dataclass(frozen=True)
class SentenceConfig:
    """The pooling, dense layers, normalisation and text settings of an embedding model."""

    poolings: tuple[str, ...]
    # The folder and the config of each dense layer after the pooling.
    dense: tuple[tuple[Path, dict[str, Any]], ...] = ()
    normalize: bool = False
    max_tokens: int | None = None
    lower_case: bool = False
    # The default prompt, which is put before every text.
    prefix: str = ""
    # Whether the states of that prefix count in the pooling.
    pools_prefix: bool = True
    # Embeddings are truncated to this size: after normalising, as in sentence-transformers, unless `cuts_first`.
    dimensions: int | None = None
    cuts_first: bool = False
    # The chat template's variables, for a model that sends its text through one.
    chat_options: dict[str, Any] | None = None
    # The first module that rowmill does not support. Only `embed` is refused for it.
    unsupported: str | None = None

    def rewrite(self, text: str) -> str:
        return (self.prefix + text).lower() if self.lower_case else self.prefix + text


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def read_activation(folder: Path, config: Any) -> str | None:
    """The class name of a CrossEncoder's activation, if it is one of torch's.

    Each version of sentence-transformers has saved it somewhere else.
    """
    saved = (
        _read(folder / "config_sentence_transformers.json").get("activation_fn"),
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    return next((name.rpartition(".")[2] for name in saved if name and name.startswith("torch.")), None)


def read_sentence_config(folder: Path) -> SentenceConfig | None:
    if not (modules := _read(folder / "modules.json")):
        return None
    transformer, overall = (
        _read(folder / "sentence_bert_config.json"),
        _read(folder / "config_sentence_transformers.json"),
    )
    prefix = overall.get("prompts", {}).get(overall.get("default_prompt_name")) or ""
    poolings: list[str] = []
    dense, normalize, unsupported, pools_prefix = [], False, None, True
    for module in modules[1:]:
        kind, module_folder = module["type"].rpartition(".")[2], folder / Path(module["path"]).name
        config = _read(module_folder / "config.json")
        pools_prefix &= config.get("include_prompt", True) or not prefix
        if kind == "Pooling" and (pools_prefix or "message" not in transformer.get("modality_config", ())):
            named = config.get("pooling_mode") or [
                mode for key, mode in _POOLINGS.items() if config.get(f"pooling_mode_{key}")
            ]
            poolings = [_POOLINGS.get(mode, mode) for mode in ([named] if isinstance(named, str) else named)]
        elif kind == "Dense" and not normalize and not config.get("use_residual"):
            dense.append((module_folder, config))
        elif kind == "Normalize":
            normalize = True
        else:
            unsupported = unsupported or kind
    chat_options = None
    if "message" in transformer.get("modality_config", ()):
        saved = (transformer.get("processing_kwargs") or {}).get("chat_template", {})
        chat_options = {"add_generation_prompt": False, "continue_final_message": False}
        chat_options |= {name: value for name, value in saved.items() if name not in _ABOUT_LENGTH}
    return SentenceConfig(
        tuple(poolings or ["mean"]),
        tuple(dense),
        normalize,
        transformer.get("max_seq_length"),
        bool(transformer.get("do_lower_case")),
        prefix,
        pools_prefix,
        overall.get("truncate_dim"),
        chat_options=chat_options,
        unsupported=unsupported,
    )
