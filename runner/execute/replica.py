"""A replica: the process that loads the model, and computes the groups that it is given."""

import gc
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from loguru import logger

from rowmill.backends import registry
from rowmill.backends.configure import find_machine
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.execute.child import parent_channel, reporting_failure, send_logs
from rowmill.runner.execute.intake import pulled_ahead
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.stored import Environment

_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Load:
    # Sources, for a replica on another machine, which fetches its own copy.
    model: ModelFiles | ModelSources
    execution: ExecutionConfig
    replica: int
    # Given where its machine may differ from the one that the route was chosen for.
    hardware: Hardware | None = None
    # A replica that has loaded one can take up any other of the same key, as its answer to Idle.
    key: str | None = None


@dataclass(frozen=True)
class Located:
    """Where the replica really computes."""

    environment: Environment


@dataclass(frozen=True)
class Idle:
    """The replica has no work, and waits for a Group."""


@dataclass(frozen=True)
class Pull:
    """The replica has room for another Group. After the answer None, it finishes what it has and becomes idle."""


def serve(send: Callable[[Any], None], receive: Callable[[], Any], load: Load) -> None:
    def ask(question: Idle | Pull) -> Any:
        send(question)
        return receive()

    send_logs(send)
    os.environ["NUMBA_NUM_THREADS"] = str(load.execution.limits.threads)
    with reporting_failure(send):
        kernels, portable = load.execution.kernels, load.execution.environment.portable
        located = load.hardware and Located(find_machine(load.hardware).environment(kernels, portable))
        files = load.model if isinstance(load.model, ModelFiles) else load.model.fetch(tensors=True)
        backend = registry.open_backend(files, load.execution, load.replica)
        logger.debug("Loaded the model in replica {}", load.replica)
        # Steps make many objects and no cycles, and a full collection would walk through every token of every row.
        gc.set_threshold(200_000, *gc.get_threshold()[1:])
        pull = partial(ask, Pull())
        while True:
            if located:
                send(located)
            if isinstance(first := ask(Idle()), Load):
                if first.execution.task.kind != load.execution.task.kind:
                    backend.switch_task(first.execution)
                load = first
                continue
            counters: Counter[str] = Counter()
            reported = 0.0
            later = pulled_ahead(pull) if load.execution.plans_ahead else iter(pull, None)
            for progress in backend.run(chain([first], later)):
                counters.update(progress.counters)
                if progress.results or progress.degraded or time.monotonic() - reported > _REPORT_SECONDS:
                    send(EngineOutput(progress.results, progress.degraded, dict(counters)))
                    counters.clear()
                    reported = time.monotonic()


def main() -> None:
    with parent_channel() as (send, receive, options):
        gc.disable()  # Collections would add about a quarter to the imports' time.
        registry.import_libraries(options["libraries"])  # while the parent is still planning
        gc.freeze()
        gc.enable()
        serve(send, receive, receive())
