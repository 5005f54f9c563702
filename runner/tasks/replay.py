"""Stands in for an episode's tools and environment, with what they gave when the episode was stored."""

from concurrent.futures import Future
from typing import Any

from rowmill.backends.types.prompts import Chat, text_of
from rowmill.runner.tasks.base import Cells
from rowmill.runner.tools import ToolFailure, ToolReply

_DIVERGED = "diverged: the model has made a call for which the stored episode has no reply."


class StoredSession:
    """A `ToolSession` that runs nothing. A call gets the stored reply only if it is the stored call."""

    def __init__(self, stored: Cells, opening: Chat) -> None:
        self._stored, self._opening = stored, opening
        later = (stored["messages"] or [])[len(opening) - 1 :]
        calls = [call["function"] for message in later for call in message["tool_calls"] or ()]
        replies = [message["content"] for message in later[1:] if message["role"] == "tool"]
        # The chat may end with calls of the row's own, which the episode does not answer.
        calls = calls[len(opening[-1].get("tool_calls", ())) :]
        self._exchanges = list(zip(((call["name"], call["arguments"]) for call in calls), replies, strict=False))
        self._first_message = later[0]["content"] or "" if later else ""
        # Which replies told of an exception is not stored, and changes no token.
        self._errors_left = stored.get("tool_errors") or 0

    def reset(self, row: dict[str, Any]) -> Future[str | None]:
        if not self._stored["turns"] and self._stored["error"] and self._stored.get("reward") is None:
            return self._failure()
        is_continued = self._opening[-1]["role"] == "assistant"
        return _done(None if is_continued else self._first_message.removeprefix(text_of(self._opening[-1]["content"])))

    def call(self, calls: list[tuple[str, str]]) -> Future[list[ToolReply]]:
        exchanges, self._exchanges = self._exchanges[: len(calls)], self._exchanges[len(calls) :]
        if [call for call, _ in exchanges] != calls:
            return self._failure()
        errors, self._errors_left = self._errors_left, max(0, self._errors_left - len(calls))
        return _done([ToolReply(reply, failed=at < errors) for at, (_, reply) in enumerate(exchanges)])

    def reward(self) -> Future[float | None]:
        return _done(self._stored["reward"])

    def close(self) -> None:
        """There is nothing to end."""

    def _failure(self) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_exception(ToolFailure(*(self._stored["error"] or _DIVERGED).split(": ", 1)))
        return future


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
