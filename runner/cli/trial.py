"""`rowmill plan --measure`: runs a sample of the rows, and scales its time up to the whole job."""

from contextlib import closing, suppress
from datetime import timedelta
from time import monotonic
from typing import Any

import psutil
from loguru import logger

from rowmill.backends.types.requests import Group, Request
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.executors import executor_of
from rowmill.runner.pipeline.groups import cut_groups
from rowmill.runner.planning.plan import Preparation
from rowmill.runner.tasks.base import RowWork

# The sample is runs of neighbours, which keep their shared prefixes, from all over the input.
_RUNS = 8
# It fills each replica's batch this many times. With once, the time would be that of the slowest row.
_BATCHES = 2
_POLL_SECONDS = 0.2


class Trial:
    def __init__(self, preparation: Preparation) -> None:
        self._preparation, route, plan = preparation, preparation.route, preparation.plan
        self._replicas = len(route.devices) * route.mesh[0]
        size = max(_RUNS, _BATCHES * route.limits.max_batch_rows * self._replicas // plan.results_per_row)
        self._stride, self._run_length = max(1, -(-plan.input_rows // _RUNS)), -(-size // _RUNS)
        self._sample: dict[str, Request] = {}
        self._largest: Request | None = None
        self._whole_work = 0
        self._started = monotonic()

    def offer(self, rows: list[tuple[int, RowWork]]) -> None:
        """One shard. As in a run, its equal rows count once."""
        requests = {row.request.keys[0]: (position, row.request) for position, row in rows if row.request}
        for key, (position, request) in requests.items():
            self._whole_work += _work(request)
            if position % self._stride < self._run_length or not self._sample:
                self._sample[key] = request
            if self._largest is None or _work(request) > _work(self._largest):
                self._largest = request

    def estimate(self) -> dict[str, Any] | None:
        """None if no row reaches the model."""
        if self._largest is None:
            return None
        preparing, preparation = monotonic() - self._started, self._preparation
        # The largest row decides the memory.
        requests = list((self._sample | {self._largest.keys[0]: self._largest}).values())
        size = -(-len(requests) // self._replicas)
        shares = (requests[start : start + size] for start in range(0, len(requests), size))
        groups = (Group(0, each) for share in shares for each in cut_groups(preparation.route, share))
        logger.info("Timing {:,} rows: {}", len(requests), preparation.route.summary)
        began, ready, peak, polled = monotonic(), None, 0, 0.0
        with closing(executor_of(preparation.job)) as executor:
            for _ in executor.run(preparation.setup.sources, preparation.route, groups):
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
            "seconds": ready - began + max(computing, preparing),
            "memory_bytes": peak,
        }


def _work(request: Request) -> int:
    """In proportion to the time that it takes, roughly. A server's tokens are guessed from the characters."""
    texts = (getattr(each, "content", None) for each in unbundle(request))
    tokens = (len(p.tokens) for each in unbundle(request) for p in getattr(each, "passages", ()))
    prompts = sum(tokens) or sum(len(each.prompt) for each in unbundle(request))
    return 1 + prompts + sum(len(str(text)) // 4 for text in texts if text) + request.most_new_tokens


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
