"""`rowmill plan --measure`: runs a sample of the rows, and scales its time up to the whole job."""

from contextlib import closing, suppress
from datetime import timedelta
from time import monotonic
from typing import Any

import psutil
from loguru import logger

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request, RequestGroup
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.execute import executor_of
from rowmill.runner.execute.groups import cut_groups
from rowmill.runner.plan.planner import Preparation
from rowmill.runner.tasks.base import RowWork

# The sample is runs of neighbours, which keep their shared prefixes, from all over the input.
_RUNS = 8
# It fills each replica's batch this many times. With once, the time would be that of the slowest row.
_BATCHES = 2
_POLL_SECONDS = 0.2


class Trial:
    def __init__(self, preparation: Preparation) -> None:
        self._preparation, execution, plan = preparation, preparation.execution, preparation.plan
        batch_rows = execution.limits.max_batch_rows * len(execution.devices) * execution.mesh[0]
        self._run_length = -(-max(_RUNS, _BATCHES * batch_rows // plan.results_per_row) // _RUNS)
        # The rows to compute are cut into runs, of which every `_stride`-th is kept. That doubles as more come.
        self._runs: list[list[Request]] = []
        self._stride, self._offered = 1, 0
        self._largest: Request | None = None
        self._whole_work = 0
        self._started = monotonic()

    def offer(self, rows: list[RowWork], left: list[Request]) -> None:
        """Of these rows, `left` is what a run would compute."""
        order = {key: position for position, row in enumerate(rows) if row.request for key in row.request.keys}
        for request in sorted(left, key=lambda each: order[each.keys[0]]):
            self._whole_work += _work(request)
            run, within = divmod(self._offered, self._run_length)
            self._offered += 1
            if not within and len(self._runs) >= 2 * _RUNS:
                self._runs, self._stride = self._runs[::2], 2 * self._stride
            if run % self._stride == 0:
                self._runs += [] if within else [[]]
                self._runs[-1].append(request)
            if self._largest is None or _work(request) > _work(self._largest):
                self._largest = request

    def estimate(self, execution: ExecutionConfig) -> dict[str, Any] | None:
        """None if no row reaches the model."""
        if self._largest is None:
            return None
        preparing, preparation = monotonic() - self._started, self._preparation
        count = min(_RUNS, len(self._runs))
        sample = [request for at in range(count) for request in self._runs[at * len(self._runs) // count]]
        # The largest row decides the memory.
        requests = list({request.keys[0]: request for request in (*sample, self._largest)}.values())
        size = -(-len(requests) // (len(execution.devices) * execution.mesh[0]))
        shares = (requests[start : start + size] for start in range(0, len(requests), size))
        groups = (RequestGroup(0, each) for share in shares for each in cut_groups(execution, share))
        logger.info("Timing {:,} rows: {}", len(requests), execution.summary)
        began, ready, peak, polled = monotonic(), None, 0, 0.0
        with closing(executor_of(preparation.job)) as executor:
            for _ in executor.run(preparation.setup.sources, execution, groups):
                ready = ready or monotonic()
                if monotonic() - polled > _POLL_SECONDS:
                    peak, polled = max(peak, _resident_bytes()), monotonic()
            ended, peak = monotonic(), max(peak, _resident_bytes())
        assert ready is not None
        computing = (ended - ready) * self._whole_work / sum(map(_work, requests))
        return {
            "sample_rows": len(requests),
            "sample_seconds": ended - ready,
            "loading_seconds": ready - began,
            # Rows are prepared while the model computes, so the slower of the two sets the pace.
            "seconds": ready - began + max(computing, preparing / len(execution.devices)),
            "memory_bytes": peak,
        }


def _work(request: Request) -> int:
    """In proportion to the time that it takes, roughly. A server's tokens are guessed from the characters."""
    texts = (getattr(each, "content", None) for each in unbundle(request))
    tokens = (len(p.tokens) for each in unbundle(request) for p in getattr(each, "passages", ()))
    prompts = sum(tokens) or sum(len(each.prompt) for each in unbundle(request))
    return 1 + prompts + sum(len(str(text)) // 4 for text in texts if text) + request.max_generated_tokens


def _resident_bytes() -> int:
    own, total = psutil.Process(), 0
    for process in [own, *own.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def describe_estimate(found: dict[str, Any]) -> list[str]:
    return [
        f"duration  about {timedelta(seconds=round(found['seconds']))}, with {found['loading_seconds']:.0f} s to load; "
        f"{found['sample_rows']:,} rows took {found['sample_seconds']:.1f} s",
        f"memory    about {found['memory_bytes'] / 2**30:.1f} GiB on this machine, without an accelerator's own",
    ]
