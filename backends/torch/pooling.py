"""Turns one text's hidden states into its embedding."""

from pathlib import Path
from typing import Any

import torch

from rowmill.backends.model.facts import load_error
from rowmill.backends.model.sentence_config import SentenceConfig
from rowmill.backends.model.tensors import read_tensors, to_torch
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.execution import ModelFiles


class Pooler:
    """Applies a `SentenceConfig`: pooling, dense layers, truncation and normalisation."""

    def __init__(self, config: SentenceConfig, files: ModelFiles) -> None:
        # How many of a text's first states are left out.
        self.skipped = 0 if config.pools_prefix else _prefix_length(config, Tokenizer(files))
        self._config, self.poolings = config, config.poolings
        self._dense = torch.nn.Sequential(*(_dense_layer(*layer) for layer in config.dense))

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """[tokens, width] in float32 on the host, to [embedding size]."""
        return self.project(self.pool(states))

    def pool(self, states: torch.Tensor) -> torch.Tensor:
        return torch.cat([_pool(states, mode, min(self.skipped, len(states) - 1)) for mode in self.poolings])

    def project(self, pooled: torch.Tensor) -> torch.Tensor:
        """Apply the dense layers, truncation and normalisation that follow the pooling."""
        vector = self._dense(pooled) if len(self._dense) else pooled
        vector = vector[: self._config.dimensions] if self._config.cuts_first else vector
        vector = torch.nn.functional.normalize(vector, dim=0) if self._config.normalize else vector
        return vector[: self._config.dimensions]


def _prefix_length(config: SentenceConfig, tokenizer: Tokenizer) -> int:
    """The prompt prefix's tokens as sentence-transformers counts them: with special tokens, except a final one."""
    tokens = tokenizer.frame(tokenizer.encode(config.rewrite("")))
    return len(tokens) - (tokens[-1] in tokenizer.inner.all_special_ids)


def _pool(states: torch.Tensor, mode: str, skipped: int) -> torch.Tensor:
    states = states[skipped:]
    if mode in ("cls", "last"):
        return states[0 if mode == "cls" else -1]
    if mode == "max":
        return states.amax(0)
    if mode == "weightedmean":
        weights = torch.arange(1.0, len(states) + 1)[:, None] + skipped
        return (states * weights).sum(0) / weights.sum()
    return states.sum(0) / (len(states) if mode == "mean" else len(states) ** 0.5)


def _dense_layer(folder: Path, config: dict[str, Any]) -> torch.nn.Module:
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    try:
        tensors = read_tensors(folder, "model.safetensors", "pytorch_model.bin")
        linear.load_state_dict({name.removeprefix("linear."): to_torch(read()) for name, read in tensors.items()})
    except Exception as error:
        raise load_error(f"its layer {folder.name}", error) from None
    # Only the name is taken from the file: the class is always one of torch's own.
    return torch.nn.Sequential(linear, getattr(torch.nn, config["activation_function"].rpartition(".")[2])())
