"""Kinds of batch job, as seeded token ids. Every row runs to its length, so that all engines do the same work."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Between = tuple[int, int]


class _Recipe(NamedTuple):
    # So many prefixes, each with so many rows. The lengths are in tokens, drawn evenly.
    prefixes: int
    rows_each: int
    prefix: Between
    ending: Between
    new: Between
    temperature: float = 0.0
    n: int = 1
    top_p: float = 1.0


_RECIPES = {
    "chat": _Recipe(1024, 1, (0, 0), (64, 512), (64, 512)),
    "long": _Recipe(256, 1, (0, 0), (100, 1024), (100, 1024), temperature=0.6),
    "fewshot": _Recipe(1, 2048, (2000, 2000), (32, 96), (64, 192)),
    "documents": _Recipe(128, 8, (3000, 5000), (16, 48), (32, 32)),
    "samples": _Recipe(128, 1, (400, 800), (0, 0), (128, 128), temperature=0.8, n=16),
    "top_p": _Recipe(128, 1, (400, 800), (0, 0), (128, 128), temperature=0.8, n=16, top_p=0.95),
    # A few very long rows, as at the end of a reasoning model's job.
    "tail": _Recipe(4, 1, (0, 0), (14_000, 18_000), (256, 256), temperature=0.6),
    # For an encoder, which generates nothing.
    "passages": _Recipe(8192, 1, (0, 0), (64, 512), (0, 0)),
}
NAMES = tuple(_RECIPES)


class Row(NamedTuple):
    # What other rows, or its own other samples, begin with too.
    prefix: tuple[int, ...]
    ending: tuple[int, ...]
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    rows: list[Row]
    temperature: float = 0.0
    n: int = 1
    top_p: float = 1.0

    @classmethod
    def named(cls, name: str, vocabulary: int, miniature: bool = False) -> "Workload":
        recipe, random = _RECIPES[name], np.random.default_rng(NAMES.index(name))
        counts = [min(2, each) if miniature else each for each in (recipe.prefixes, recipe.rows_each, recipe.n)]

        def lengths(between: Between, count: int) -> list[int]:
            # Evenly spaced and shuffled, so that their sum is what the recipe says and no matter of luck.
            spaced = random.permutation(np.linspace(*between, count))
            return np.ceil(np.minimum(spaced / 50, 80) if miniature else spaced - 0.5).astype(int).tolist()

        def texts(between: Between, count: int) -> list[tuple[int, ...]]:
            return [tuple(random.integers(vocabulary, size=size).tolist()) for size in lengths(between, count)]

        prefixes = texts(recipe.prefix, counts[0]) * counts[1]
        rows = list(map(Row, prefixes, texts(recipe.ending, len(prefixes)), lengths(recipe.new, len(prefixes))))
        return cls(
            [rows[index] for index in random.permutation(len(rows))], recipe.temperature, counts[2], recipe.top_p
        )

    @property
    def prompts(self) -> list[list[int]]:
        return [[*row.prefix, *row.ending] for row in self.rows]

    @property
    def lengths(self) -> list[int]:
        """Of each sample of each row."""
        return [row.new_tokens for row in self.rows for _ in range(self.n)]

    @property
    def generates(self) -> bool:
        return any(row.new_tokens for row in self.rows)

    def write_input(self, folder: Path) -> dict[str, Any]:
        """Returns the job that reads it, without a model or hardware."""
        columns = {"ids": pa.array(self.prompts, pa.list_(pa.int32())), "length": self.lengths[:: self.n]}
        pq.write_table(pa.table(columns), folder / "rows.parquet")
        job = {
            "input": {"uri": str(folder / "rows.parquet")},
            "prompt": {"tokens_column": "ids"},
            "output": {"uri": str(folder / "out")},
        }
        if not self.generates:
            return job | {"task": {"kind": "embed", "pooling": "mean", "normalize": True}}
        sampling = {"ignore_eos": True, "temperature": self.temperature, "n": self.n, "top_p": self.top_p}
        return job | {"sampling": sampling | {"columns": {"max_new_tokens": "length"}}}
