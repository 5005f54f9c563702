"""A worker: the process that owns shards, from storage to storage, and supervises one replica."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from loguru import logger

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.execute import orders
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.child import Died, Send, parent_channel, reporting_failure, send_logs
from rowmill.runner.execute.events import Published, ShardLease, Tally
from rowmill.runner.execute.flow import Pipeline
from rowmill.runner.execute.keeper import WarmPool
from rowmill.runner.execute.local import ChildProcess, LocalExecutor
from rowmill.runner.execute.replica import Load
from rowmill.schemas.errors import RunError, describe
from rowmill.schemas.job import Job


class Parent:
    """A pipeline's coordinator, at the other end of a connection."""

    def __init__(self, send: Send, receive: Callable[[], Any], stop: Callable[[], None]) -> None:
        self.send, self._receive, self._stop = send, receive, stop
        self._grants: SimpleQueue[ShardLease | None] = SimpleQueue()
        self._orders: SimpleQueue[Any] = SimpleQueue()
        for task in (self._listen, self._beat):
            threading.Thread(target=task, daemon=True).start()

    def assignment(self) -> orders.Assign:
        return self._orders.get()

    def model(self) -> Load:
        self.send(orders.WantModel())
        return self._orders.get()

    def next_shard(self, urgent: bool) -> ShardLease | None:
        self.send(orders.WantShard(urgent))
        return self._grants.get()

    def count(self, tally: Tally) -> None:
        self.send(tally)

    def published(self, part: Published) -> None:
        self.send(part)

    def _listen(self) -> None:
        with suppress(EOFError, OSError), reporting_failure(self.send):
            while not isinstance(message := self._receive(), orders.Stop):
                (self._orders if isinstance(message, orders.Assign | Load) else self._grants).put(message)
            self._stop()

    def _beat(self) -> None:
        with suppress(OSError):
            while not threading.Event().wait(orders.HEARTBEAT_SECONDS):
                self.send(orders.Alive())


def serve(parent: Parent, executor_for: Callable[[Job], Executor]) -> None:
    """One assignment after another. The parent ends it, unless it keeps the model loaded for a later job."""
    with reporting_failure(parent.send), closing(WarmPool()) as warm_pool:
        while order := parent.assignment():
            try:
                assignment = _open(order.payload)
            except Exception as error:
                return parent.send(orders.Unreachable(describe(error)))
            with closing(executor_for(assignment.preparer.binding.job)) as executor:
                executor.warm_pool = warm_pool
                Pipeline(assignment, parent).run(partial(_compute, parent, executor, order.replica))
            parent.send(orders.Finished())
    return None


def _compute(
    parent: Parent, executor: Executor, replica: int, groups: Iterator[RequestGroup]
) -> Iterator[EngineOutput]:
    return executor.supervise(replace(parent.model(), replica=replica), groups, [replica])


def _open(payload: bytes) -> Assignment:
    logger.disable("rowmill.runner.prompts")  # The parent has warned of the job's templates.
    assignment, file = pickle.loads(payload)
    logger.enable("rowmill.runner.prompts")
    if (plan := assignment.folder.plan()) is None or plan.id != assignment.plan.id:
        raise RunError(f"{assignment.folder.name} is another folder there")
    if file.has_changed():
        raise RunError(f"{file.name} is another file there")
    return assignment


def _interrupt(number: int, _: Any) -> None:
    signal.signal(number, signal.SIG_IGN)  # A scheduler's and the parent's must not cut the saving short.
    raise KeyboardInterrupt


def main() -> None:
    with parent_channel() as (send, receive, options):
        try:
            signal.signal(signal.SIGTERM, _interrupt)
            spare = iter([ChildProcess("replica", options)])
            send_logs(send)
            parent = Parent(send, receive, lambda: os.kill(os.getpid(), signal.SIGTERM))
            if not options["remote_code"]:
                # Tokenising needs no torch, which transformers would spend seconds and memory on.
                sys.modules["torch"] = None  # type: ignore[assignment]
                os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
            if options["takes_tokens"]:
                import_module("transformers.models.auto.tokenization_auto")  # while the parent is still planning
            serve(parent, lambda job: LocalExecutor(job, options, spare))
        except KeyboardInterrupt:
            send(Died("was ended by SIGTERM"))


if __name__ == "__main__":
    main()
