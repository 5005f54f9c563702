"""An event loop in a thread of its own, for callers that have none or must not block theirs."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from rowmill.runner.tools.replies import ToolFailure

Value = TypeVar("Value")


class Loop:
    """Starts coroutines in the order in which they are submitted."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="rowmill-tools", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            self._loop.close()

    def submit(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        """The future cannot be cancelled, and fails with a ToolFailure if the loop is closed first."""
        future: Future[Value] = Future()
        future.set_running_or_notify_cancel()

        def finish(task: asyncio.Task[Value]) -> None:
            self._tasks.discard(task)
            if task.cancelled():
                future.set_exception(closed())
            elif error := task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())

        def start() -> None:
            self._tasks.add(task := self._loop.create_task(work))
            task.add_done_callback(finish)

        self._loop.call_soon_threadsafe(start)
        return future

    def close(self, tidy: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Run `tidy`, cancel what is left, and wait for the thread, unless a future's callback is the caller."""

        async def finish() -> None:
            try:
                if tidy:
                    await tidy()
            finally:
                others = asyncio.all_tasks() - {asyncio.current_task()}
                for task in others:
                    task.cancel()
                await asyncio.gather(*others, return_exceptions=True)
                self._loop.call_soon(self._loop.stop)

        asyncio.run_coroutine_threadsafe(finish(), self._loop)
        if threading.current_thread() is not self._thread:
            self._thread.join()


def closed() -> ToolFailure:
    return ToolFailure("tool_crashed", "the episode's tools were closed while in use. Run the job again.", True)
