"""Answers chat completions as they arrive, without blocking the caller's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from loguru import logger

from rowmill.backends.types.requests import Bundle
from rowmill.backends.types.results import Result
from rowmill.runner.execute import executor_of
from rowmill.runner.inspect_provider.chat_model import ChatModel
from rowmill.runner.inspect_provider.feeder import CLOSED, ReplicaFeeder
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Job

Value = TypeVar("Value")


class ChatEngine:
    """A model's replicas, and one thread that resolves the model, tokenises requests and parses replies."""

    # inspect makes a provider for each role and each config of a model, and all should use one copy of its weights.
    _shared: ClassVar[dict[str, "ChatEngine"]] = {}

    def __init__(self, job: Job) -> None:
        self._job, self.key, self._users = job, job.model_dump_json(), 0
        self._thread = ThreadPoolExecutor(1, "rowmill-chats")
        self.model = self._thread.submit(self._resolve)
        # By replica. Only the thread touches this.
        self._feeders: dict[int, ReplicaFeeder] = {}

    @classmethod
    def acquire(cls, job: Job) -> "ChatEngine":
        """The engine for this job, which stays until each caller has called `release`."""
        engine = cls._shared.get(job.model_dump_json())
        if engine is None or (engine.model.done() and engine.model.exception()):
            engine = cls(job)
            cls._shared[engine.key] = engine
        engine._users += 1
        return engine

    def release(self) -> Future[None]:
        """The last user's call ends the replicas, and its future says when they have gone."""
        self._users -= 1
        if not self._users and self._shared.get(self.key) is self:
            del self._shared[self.key]
        return self._thread.submit(self._close_if_unused)

    async def with_model(self, call: Callable[..., Value], *arguments: Any) -> Value:
        """Run `call(model, *arguments)` in the thread."""
        return await asyncio.wrap_future(self._thread.submit(lambda: call(self.model.result(), *arguments)))

    async def compute(self, request: Bundle, route: int) -> Result:
        """A request's result. Requests with equal `route` go to one replica, whose cache has their common prefix."""
        return await asyncio.wrap_future(await self.with_model(self._submit, request, route))

    def _resolve(self) -> ChatModel:
        model = ChatModel(self._job)
        logger.info("{}: {}", self._job.model.uri, model.execution.summary)
        if model.execution.level != "row":
            logger.warning(
                "Calls run one at a time, since their neighbours in a batch would change their bits: {}. "
                "A model on the packed engine is batched.",
                model.execution.summary,
            )
        return model

    def _submit(self, model: ChatModel, request: Bundle, route: int) -> Future[Result]:
        if not self._users:
            raise RunError(CLOSED)
        if (replica := route % len(model.execution.devices)) not in self._feeders:
            self._feeders[replica] = ReplicaFeeder(executor_of(self._job), model.load, model.execution, replica)
        return self._feeders[replica].submit(request)

    def _close_if_unused(self) -> None:
        while self._feeders and not self._users:
            self._feeders.popitem()[1].close()
