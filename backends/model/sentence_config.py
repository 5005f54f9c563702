"""How a sentence-transformers model makes one vector of a text's states, read from its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowmill.schemas.errors import JobError

# In the order in which several are joined.
_POOLINGS = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean", "lasttoken": "last",
}  # fmt: skip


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


def read_sentence_config(folder: Path) -> SentenceConfig | None:
    def read(path: Path) -> Any:
        return json.loads(path.read_bytes()) if path.exists() else {}

    if not (modules := read(folder / "modules.json")):
        return None
    own, overall = read(folder / "sentence_bert_config.json"), read(folder / "config_sentence_transformers.json")
    prefix = overall.get("prompts", {}).get(overall.get("default_prompt_name")) or ""
    poolings: list[str] = []
    dense, normalize = [], False
    for module in modules[1:]:
        kind, place = module["type"].rpartition(".")[2], folder / Path(module["path"]).name
        config = read(place / "config.json")
        if kind == "Pooling" and (config.get("include_prompt", True) or not prefix):
            named = config.get("pooling_mode") or [
                mode for key, mode in _POOLINGS.items() if config.get(f"pooling_mode_{key}")
            ]
            poolings = [_POOLINGS.get(mode, mode) for mode in ([named] if isinstance(named, str) else named)]
        elif kind == "Dense" and not normalize and not config.get("use_residual"):
            dense.append((place, config))
        elif kind == "Normalize":
            normalize = True
        else:
            raise JobError(
                f"model.uri: its sentence-transformers module {kind} is not supported. Choose another model."
            )
    return SentenceConfig(
        tuple(poolings or ["mean"]),
        tuple(dense),
        normalize,
        own.get("max_seq_length"),
        bool(own.get("do_lower_case")),
        prefix,
    )
