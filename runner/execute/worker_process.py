"""A Worker in a process of its own, which the parent leases shards to."""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from rowmill.backends.types.funds import Statement
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutputs
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.local import LocalExecutor
from rowmill.runner.execute.messages import (
    Assign,
    Died,
    Finished,
    Heartbeat,
    Load,
    ShardLease,
    Stop,
    Unreachable,
    WantModel,
    WantShard,
)
from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.execute.processes import ChildProcess, Send, parent_channel, reporting_failure, send_logs
from rowmill.runner.execute.worker import Worker
from rowmill.schemas.errors import RunError, describe
from rowmill.schemas.job import Job

HEARTBEAT_SECONDS = 5.0


class ParentConnection:
    """A worker's end of the connection to its parent. `stop` is called when the parent says Stop."""

    def __init__(self, send: Send, receive: Callable[[], Any], stop: Callable[[], None]) -> None:
        self.send, self._receive, self._stop = send, receive, stop
        # Two threads wait for answers: one for leases, and the other for assignments, the model and money.
        self.leases: SimpleQueue[ShardLease | None] = SimpleQueue()
        self.orders: SimpleQueue[Any] = SimpleQueue()
        for task in (self._listen, self._beat):
            threading.Thread(target=task, daemon=True).start()

    def model(self) -> Load:
        self.send(WantModel())
        return self.orders.get()

    def funds(self, statement: Statement) -> float:
        self.send(statement)
        return self.orders.get()

    def next_shard(self, urgent: bool) -> ShardLease | None:
        self.send(WantShard(urgent))
        return self.leases.get()

    def _listen(self) -> None:
        with suppress(EOFError, OSError), reporting_failure(self.send):
            while not isinstance(message := self._receive(), Stop):
                (self.orders if isinstance(message, Assign | Load | float) else self.leases).put(message)
            self._stop()

    def _beat(self) -> None:
        with suppress(OSError):
            while not threading.Event().wait(HEARTBEAT_SECONDS):
                self.send(Heartbeat())


def serve(parent: ParentConnection, executor_for: Callable[[Job, WarmPool], Executor]) -> None:
    """Work on one assignment after another. The parent ends the process, unless it keeps it for a later job."""
    with reporting_failure(parent.send), closing(WarmPool()) as warm_pool:
        while order := parent.orders.get():
            try:
                assignment = _open(order.payload)
            except Exception as error:
                return parent.send(Unreachable(describe(error)))
            with closing(executor_for(assignment.builder.binding.job, warm_pool)) as executor:
                executor.funds = parent.funds if assignment.is_paid else executor.funds
                Worker(assignment, parent.next_shard, parent.send).run(
                    partial(_compute, parent, executor, order.replica)
                )
            parent.send(Finished())
    return None


def _compute(
    parent: ParentConnection, executor: Executor, replica: int, groups: Iterator[RequestGroup]
) -> EngineOutputs:
    return executor.run(replace(parent.model(), replica=replica), groups, [replica])


def _open(payload: bytes) -> Assignment:
    """Unpickle an assignment, and check that this process sees the same input and output as the parent."""
    assignment, file = pickle.loads(payload)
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
            spares = iter([ChildProcess("replica", options)])
            send_logs(send)
            parent = ParentConnection(send, receive, lambda: os.kill(os.getpid(), signal.SIGTERM))
            if options["takes_tokens"]:
                import_module("transformers.tokenization_utils_tokenizers")  # while the parent is still planning
            serve(parent, partial(LocalExecutor, options=options, spares=spares))
        except KeyboardInterrupt:
            send(Died("was ended by SIGTERM"))


if __name__ == "__main__":
    main()
