"""Sorts a model's files into weights, tokenizer and chat template. Other files, such as a README, affect no result."""

import json
from collections.abc import Collection
from fnmatch import fnmatch

_USUAL = {
    "chat template": ("chat_template.*",),
    "tokenizer": (
        "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model", "*.tiktoken",
    ),
    "weights": (
        "*config.json", "*.index.json", "*.py", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin",
        "shard_*/*.npz", "modules.json", "config_sentence_transformers.json",
    ),
}  # fmt: skip
MORE_TEMPLATES = "additional_chat_templates"
# With these, the tokenizers' patterns cover every name that one of transformers' tokenizer classes reads.
_RARE = {
    "chat template": (f"{MORE_TEMPLATES}/*.jinja",),
    "tokenizer": (
        "*.spm", "tekken.json", "bpe.codes", "dict.txt", "*vocab*.json", "*.tokenizer", "word_*.json",
        "normalizer.json", "emoji.json", "byte_maps.json",
    ),
    "weights": ("model.bin", "[0-9]*/pytorch_model.bin"),
}  # fmt: skip
PATTERNS = tuple(pattern for kinds in (_USUAL, _RARE) for group in kinds.values() for pattern in group)
FOLDERS = ("shard_*", "[0-9]*_*", MORE_TEMPLATES)
ADAPTER_CONFIG, ADAPTER_TENSORS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR_FILES = ("*.safetensors", "*.bin", "*.npz")
# These files describe a tokenizer, but hold no vocabulary.
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def kind_of(name: str) -> str | None:
    """One of "chat template", "tokenizer" and "weights", or None for a file that affects no result."""
    matching = (kind for kinds in (_USUAL, _RARE) for kind, group in kinds.items() if matches(name, group))
    return next(matching, None)


def holds_tensors(name: str) -> bool:
    return matches(name, _TENSOR_FILES)


def contents_of(names: Collection[str]) -> tuple[str, ...]:
    """Which of "model", "adapter" and "tokenizer" these files make up, for `Source.holds`."""
    contents = {
        "model": "config.json" in names or any(name.startswith("shard_0/") for name in names),
        "adapter": ADAPTER_CONFIG in names,
        "tokenizer": any(kind_of(name) == "tokenizer" and name not in _TOKENIZER_SETTINGS for name in names),
    }
    return tuple(kind for kind, present in contents.items() if present)


def shards_in(index: bytes) -> list[str]:
    """The shard files that a checkpoint's index names. Empty for a damaged index, which loading reports."""
    try:
        return sorted({str(name) for name in json.loads(index)["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def base_in(adapter_config: bytes) -> tuple[str, str | None] | None:
    """The name and revision of the base model in an adapter's config, if it names one."""
    try:
        config = json.loads(adapter_config)
        name, revision = config["base_model_name_or_path"], config.get("revision")
    except (ValueError, LookupError, TypeError):
        return None
    return (name, revision if isinstance(revision, str) else None) if name and isinstance(name, str) else None
