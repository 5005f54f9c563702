"""The back end for models that read each row once, such as encoders."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np

from rowmill.backends.memory import if_it_fits
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.outputs import Pending
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import NOT_A_NUMBER, TOO_LARGE, Encoding, EngineOutput, Failure, Result
from rowmill.schemas.errors import RowError

_DECODING_THREADS = 4
# Launches a batch on the device. The result is each row's `Encoding.values`.
_Encode = Callable[[list[Any]], Pending[list[Any]]]
Item = TypeVar("Item")


class EncoderBackend:
    """Batches requests by length, and halves a batch that runs out of memory."""

    def __init__(
        self, encode: _Encode, execution: ExecutionConfig, prepare: Callable[[Any], Any] | None = None
    ) -> None:
        """`prepare` turns a request into an input of `encode`, in threads, one batch ahead. It may raise RowError."""
        self._encode, self._execution, self._prepare = encode, execution, prepare

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        with ThreadPoolExecutor(_DECODING_THREADS) as threads:

            def begin(group: int, batch: list[Any]) -> tuple[int, list[Any], Iterable[Any]]:
                return group, batch, threads.map(self._prepared, batch) if self._prepare else batch

            begun = (begin(group.id, batch) for group in groups for batch in self._split_into_batches(group.requests))
            launched = (self._launch(*arguments) for arguments in _one_ahead(begun))
            # A GPU is given its next batch before the host waits for the last.
            yield from (
                pending() for pending in (_one_ahead(launched) if self._execution.kernels == "cuda" else launched)
            )

    def _prepared(self, request: Any) -> Any:
        try:
            return self._prepare and self._prepare(request)
        except RowError as error:
            return error

    def _launch(self, group: int, batch: list[Any], inputs: Iterable[Any]) -> Pending[EngineOutput]:
        num_tokens = sum(len(request.prompt) for request in batch)
        output = EngineOutput(counters={"steps": 1, "step_rows": len(batch), "tokens_computed": num_tokens})
        rows = [(request.key, item) for request, item in zip(batch, inputs, strict=True)]
        results: list[Result] = [Failure(key, str(item)) for key, item in rows if isinstance(item, RowError)]
        pieces, launched = [[row for row in rows if not isinstance(row[1], RowError)]], []
        while pieces and (rows := pieces.pop()):
            if pending := if_it_fits(partial(self._encode, [item for _, item in rows])):
                launched.append((rows, pending))
                continue
            output.degraded.add(group)
            if len(rows) == 1:
                results.append(Failure(rows[0][0], TOO_LARGE, retryable=True))
            else:
                pieces += [rows[: len(rows) // 2], rows[len(rows) // 2 :]]

        def collect() -> EngineOutput:
            for rows, pending in launched:
                for (key, _), values in zip(rows, pending(), strict=True):
                    results.append(Encoding(key, values) if np.isfinite(values).all() else Failure(key, NOT_A_NUMBER))
            output.results = [(group, result) for result in results]
            return output

        return collect

    def _split_into_batches(self, requests: list[Any]) -> list[list[Any]]:
        limits = self._execution.limits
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


def _one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Yield each item only after the next one has been produced."""
    return (item for item, _ in pairwise(chain(items, [None])) if item is not None)
