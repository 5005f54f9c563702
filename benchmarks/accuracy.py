"""How far each engine's arithmetic is from float32 transformers, on WikiText-2: KL divergence and perplexity."""

import argparse
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.contestants import PEERS
from benchmarks.harness import verdict
from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.model.facts import quiet_transformers
from rowmill.backends.types.weight_format import WeightFormat

_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "openai-community/gpt2",
    "EleutherAI/pythia-160m", "ibm-granite/granite-4.0-350m",
)  # fmt: skip
_TOKENS, _CHARACTERS = 512, 3000
# int16's divergence against that of transformers in bfloat16, and int8's change in perplexity.
_TARGET_SHARE, _TARGET_CHANGE = 0.1, 0.005
FORMATS = {"default": WeightFormat.INT16, "float32": WeightFormat.FLOAT, "int8": WeightFormat.INT8}


class Distance(NamedTuple):
    divergence: float
    # Of the perplexity, as a fraction, and its standard error.
    change: float
    error: float

    def __str__(self) -> str:
        return f"KL {self.divergence:.1e}, perplexity {self.change:+.2%} +/- {self.error:.2%}"


class Passages:
    """Some of a text, spread evenly over it."""

    def __init__(self, model: str, text: str, count: int) -> None:
        quiet_transformers()
        self._model, tokenizer = model, AutoTokenizer.from_pretrained(model)
        starts = (at * max(0, len(text) - _CHARACTERS) // count for at in range(count))
        self.rows = [tokenizer(text[start : start + _CHARACTERS]).input_ids[:_TOKENS] for start in starts]

    def of_transformers(self, dtype: torch.dtype) -> Distance:
        return self._distance(self._transformers(dtype))

    def of_rowmill(self, weights: WeightFormat) -> Distance:
        folder = snapshot_download(self._model, allow_patterns=["*.json", "model*.safetensors"])
        checkpoint = Checkpoint.open(folder, AutoConfig.from_pretrained(folder), "float32", None, weights=weights)
        decoder = PackedDecoder(checkpoint, CpuKernels(weights))
        return self._distance(decoder.forward_single(row, len(row)).logits(slice(None)) for row in self.rows)

    def of_peer(self, name: str) -> Distance:
        return self._distance(PEERS[name].logits(self._model, self.rows))

    def _transformers(self, dtype: torch.dtype) -> Iterator[np.ndarray]:
        model = AutoModelForCausalLM.from_pretrained(self._model, dtype=dtype).requires_grad_(False)
        return (model(torch.tensor([row])).logits[0].float().numpy() for row in self.rows)

    @cached_property
    def _exact(self) -> list[torch.Tensor]:
        return [torch.from_numpy(logits).log_softmax(-1) for logits in self._transformers(torch.float32)]

    def _distance(self, logits: Iterator[np.ndarray]) -> Distance:
        divergences, losses = [], []
        for row, exact, own in zip(self.rows, self._exact, logits, strict=True):
            gaps = exact - torch.from_numpy(own).log_softmax(-1)
            divergences.append((exact.exp() * gaps).sum(-1, dtype=torch.float64))
            losses.append(gaps[:-1].gather(1, torch.tensor(row[1:])[:, None]))
        loss = torch.cat(losses)
        return Distance(
            float(torch.cat(divergences).mean()), float(loss.mean().expm1()), float(loss.std()) / len(loss) ** 0.5
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="wiki.test.raw")
    parser.add_argument("--passages", type=int, default=8, help=f"of {_TOKENS} tokens")
    parser.add_argument("--models", nargs="+", default=_MODELS)
    arguments, results = parser.parse_args(), []
    for model in arguments.models:
        passages = Passages(model, arguments.wikitext.read_text("utf-8"), arguments.passages)
        half, int16, int8 = (
            passages.of_transformers(torch.bfloat16),
            *map(passages.of_rowmill, (WeightFormat.INT16, WeightFormat.INT8)),
        )
        summary = f"transformers in bfloat16 {half}; int16 {int16}; int8 {int8}"
        is_near = int16.divergence < _TARGET_SHARE * half.divergence
        results.append(verdict(model, summary, int8.change <= _TARGET_CHANGE, is_near))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
