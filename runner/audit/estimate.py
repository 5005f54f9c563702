"""`rowmill plan --measure`: runs a sample of the rows, and scales its time up to the whole job."""

import math
from collections.abc import Iterator
from datetime import timedelta
from time import monotonic
from typing import Any

import psutil

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.audit.sampling import run_requests, run_sample
from rowmill.runner.execute import executor_of
from rowmill.runner.execute.pool import resident_bytes
from rowmill.runner.graph.graph import JobGraph
from rowmill.runner.plan.planner import PlannedJob
from rowmill.runner.tasks.base import RowWork
from rowmill.schemas.steps import TableJob

# The sample is runs of neighbours, which keep their shared prefixes, from all over the input.
_RUNS = 8
# It fills each replica's batch this many times. With once, the time would be that of the slowest row.
_BATCHES = 2
_POLL_SECONDS = 0.2
# The input rows that go through steps whose own input does not exist yet.
_STEP_SAMPLE_ROWS = 64


class Estimator:
    """Draws a sample from the requests of a dry run, and times it."""

    def __init__(self, planned: PlannedJob) -> None:
        self._planned, execution, plan = planned, planned.execution, planned.plan
        batch_rows = execution.limits.max_batch_rows * len(execution.devices) * execution.mesh[0]
        self._run_length = -(-max(_RUNS, _BATCHES * batch_rows // plan.results_per_row) // _RUNS)
        # The rows to compute are cut into runs, of which every `_stride`-th is kept. That doubles as more come.
        self._runs: list[list[Request]] = []
        self._stride, self._offered = 1, 0
        self._largest: Request | None = None
        self._total_work = 0
        self._started = monotonic()

    def offer(self, rows: list[RowWork], left: list[Request]) -> None:
        """Consider the next prepared rows, of which `left` are the requests that a run would compute."""
        order = {key: position for position, row in enumerate(rows) if row.request for key in row.request.keys}
        for request in sorted(left, key=lambda request: order[request.keys[0]]):
            self._total_work += _work(request)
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
        """The job's duration and memory. None if no row reaches the model."""
        if self._largest is None:
            return None
        preparing, planned = monotonic() - self._started, self._planned
        count = min(_RUNS, len(self._runs))
        sample = [request for at in range(count) for request in self._runs[at * len(self._runs) // count]]
        # The largest row decides the memory.
        requests = list({request.keys[0]: request for request in (*sample, self._largest)}.values())
        size = -(-len(requests) // (len(execution.devices) * execution.mesh[0]))
        shards = {start: requests[start : start + size] for start in range(0, len(requests), size)}
        began, times, polls = monotonic(), [], [(-math.inf, 0)]

        def on_output() -> None:
            times.append(monotonic())
            if times[-1] - polls[-1][0] > _POLL_SECONDS:
                polls.append((times[-1], used_memory()))

        run_requests(executor_of(planned.job), planned.model, execution, shards, on_output)
        ready, ended, peak = times[0], times[-1], max(memory for _, memory in polls)
        computing = (ended - ready) * self._total_work / sum(map(_work, requests))
        return {
            "sample_rows": len(requests),
            "sample_seconds": ended - ready,
            "loading_seconds": ready - began,
            # Rows are prepared while the model computes, so the slower of the two sets the pace.
            "seconds": ready - began + max(computing, preparing / len(execution.devices)),
            "memory_bytes": peak,
        }


def estimate_steps(graph: JobGraph) -> Iterator[tuple[str, dict[str, Any]]]:
    """The duration and memory of each step that a run would change, from the first rows run through them all."""
    for step, result, scale in run_sample(graph, _STEP_SAMPLE_ROWS):
        # On a few rows, the time of a query or a search is that of starting it, and says nothing about more.
        is_per_row = not isinstance(step.job, TableJob) or step.job.python
        computing = result.inference_seconds * (scale if is_per_row else 1)
        loading = result.seconds - result.inference_seconds
        estimate = {"sample_rows": result.rows, "sample_seconds": result.inference_seconds, "loading_seconds": loading}
        yield step.name, estimate | {"seconds": loading + computing, "memory_bytes": used_memory()}


def _work(request: Request) -> int:
    """A number in rough proportion to a request's time. A server's tokens are guessed from the characters."""
    parts = unbundle(request)
    texts = (getattr(part, "content", None) for part in parts)
    tokens = (len(passage.tokens) for part in parts for passage in getattr(part, "passages", ()))
    prompts = sum(tokens) or sum(len(part.prompt) for part in parts)
    return 1 + prompts + sum(len(str(text)) // 4 for text in texts if text) + request.max_generated_tokens


def used_memory() -> int:
    """The resident bytes of this process and of all that it has started."""
    process = psutil.Process()
    return resident_bytes([process, *process.children(recursive=True)])


def describe_estimate(estimate: dict[str, Any] | None) -> list[str]:
    if not estimate:
        return []
    return [
        f"duration  about {timedelta(seconds=round(estimate['seconds']))}, with {estimate['loading_seconds']:.0f} s to "
        f"load; {estimate['sample_rows']:,} rows took {estimate['sample_seconds']:.1f} s",
        f"memory    about {estimate['memory_bytes'] / 2**30:.1f} GiB on this machine, without an accelerator's own",
    ]
