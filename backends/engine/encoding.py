"""The back end for models that read a row once: batches by length, and splits one that runs out of memory."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any

import numpy as np

from rowmill.backends.memory import is_out_of_memory
from rowmill.backends.types.requests import Group
from rowmill.backends.types.results import NOT_A_NUMBER, TOO_LARGE, Encoding, Failure, Progress, Result
from rowmill.backends.types.route import Route
from rowmill.schemas.errors import RowError

_DECODING_THREADS = 4


class Encoder:
    def __init__(
        self, encode: Callable[[list[Any]], list[Any]], route: Route, prepare: Callable[[Any], Any] | None = None
    ) -> None:
        """`prepare` turns a request into what `encode` takes, in threads, one batch ahead. It may raise RowError."""
        self._encode, self._route, self._prepare = encode, route, prepare

    def run(self, groups: Iterable[Group]) -> Iterator[Progress]:
        with ThreadPoolExecutor(_DECODING_THREADS) as threads:

            def begin(group: int, batch: list[Any]) -> tuple[int, list[Any], Iterable[Any]]:
                return group, batch, threads.map(self._prepared, batch) if self._prepare else batch

            begun = (begin(group.id, batch) for group in groups for batch in self._cut(group.requests))
            for current, _ in pairwise(chain(begun, [None])):
                assert current is not None
                yield self._step(*current)

    def _prepared(self, request: Any) -> Any:
        try:
            return self._prepare and self._prepare(request)
        except RowError as error:
            return error

    def _step(self, group: int, batch: list[Any], inputs: Iterable[Any]) -> Progress:
        tokens = sum(len(request.prompt) for request in batch)
        progress = Progress(counters={"steps": 1, "step_rows": len(batch), "tokens_computed": tokens})
        rows = [(request.key, each) for request, each in zip(batch, inputs, strict=True)]
        results: list[Result] = [Failure(key, str(each)) for key, each in rows if isinstance(each, RowError)]
        pending = [[row for row in rows if not isinstance(row[1], RowError)]]
        while pending and (rows := pending.pop()):
            try:
                for (key, _), values in zip(rows, self._encode([each for _, each in rows]), strict=True):
                    results.append(Encoding(key, values) if np.isfinite(values).all() else Failure(key, NOT_A_NUMBER))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                progress.degraded.add(group)
                if len(rows) == 1:
                    results.append(Failure(rows[0][0], TOO_LARGE, retryable=True))
                else:
                    pending += [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        progress.results = [(group, result) for result in results]
        return progress

    def _cut(self, requests: list[Any]) -> list[list[Any]]:
        limits = self._route.limits
        batches: list[list[Any]] = []
        batch: list[Any] = []
        for request in sorted(requests, key=lambda request: -len(request.prompt)):
            if (
                not batch
                or len(batch) == limits.max_batch_rows
                or (len(batch) + 1) * len(batch[0].prompt) > limits.max_batch_tokens
            ):
                batches.append(batch := [])
            batch.append(request)
        return batches
