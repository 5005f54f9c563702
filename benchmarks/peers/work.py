"""What a generating peer is given, and how it is timed. Peers have venvs of their own, so this imports no library."""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

Tokens = list[int]


@dataclass(frozen=True)
class Work:
    model: str
    prompts: list[Tokens]
    # The most new tokens of each prompt.
    lengths: list[int]
    # None: every row runs to its length.
    eos: int | None
    n: int
    temperature: float
    top_p: float
    # The peer's own, from the list of those to try.
    settings: dict[str, Any]
    # It gives up after this many seconds.
    patience: float | None = None

    @classmethod
    def from_arguments(cls) -> "Work":
        return cls(**json.loads(Path(sys.argv[1]).read_text()))

    def families(self, least: int) -> list[tuple[Tokens, list[int]]]:
        """The rows, grouped by a common prefix of `least` tokens or more, each group with its longest such prefix."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(self.prompts):
            groups.setdefault(tuple(prompt[:least]), []).append(row)
        return [(_common_prefix([self.prompts[row][:-1] for row in rows]), rows) for rows in groups.values()]

    def time(self, generate: Callable[[], list[Tokens]]) -> None:
        """Prints the seconds and the tokens. `generate` gives `n` outputs for each prompt in turn; they may run on."""
        if self.patience:
            threading.Timer(self.patience, _finish, [math.inf, []]).start()
        started = time.perf_counter()
        outputs = generate()
        seconds = time.perf_counter() - started
        outputs = [tokens[: self.lengths[index // self.n]] for index, tokens in enumerate(outputs)]
        _finish(seconds, [tokens[: tokens.index(self.eos) + 1] if self.eos in tokens else tokens for tokens in outputs])


def _common_prefix(prompts: list[Tokens]) -> Tokens:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))]


def _finish(seconds: float, tokens: list[Tokens]) -> None:
    print(json.dumps({"inference_seconds": seconds, "tokens": tokens}), flush=True)
    os._exit(0)
