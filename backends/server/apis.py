"""Each provider's API as plain functions of requests and replies, with no I/O. Live requests and batches share them."""

import json
from dataclasses import replace
from typing import Any

from rowmill.backends.server import anthropic_messages, protocol, replies
from rowmill.backends.server.protocol import SingleRequest
from rowmill.backends.server.provider_checks import TOKEN_LIMITS
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.results import Encoding, Failure, Generation, Usage
from rowmill.schemas.errors import RowError
from rowmill.schemas.hardware import Server

Body = dict[str, Any]
# Tokens that a provider adds to a prompt: a template's preamble, and its instructions for tools or a schema.
# A message's own framing has fewer tokens than its JSON has bytes.
_FRAMING_TOKENS, _INSTRUCTION_TOKENS = 128, 1024
_INSTRUCTED = ("tools", "response_format", "output_config")
_MULTIPLIERS = ("n", "best_of")


class Api:
    """OpenAI's API, as OpenAI itself speaks it."""

    def __init__(self, server: Server) -> None:
        self._extra_body = server.extra_body

    def path(self, request: SingleRequest) -> str:
        """Where the request goes, after `/v1/`."""
        return protocol.path_of(request)

    def body(self, request: SingleRequest, model: str, execution: ExecutionConfig | None) -> Body:
        """The body of a request that is sent only once. Raises RowError for a setting that the API lacks."""
        sends_stop = protocol.sends_stop_first(request)
        return self.with_extra(self.own_body(request, model, execution, protocol.OPENAI, sends_stop))

    def result(self, request: SingleRequest, reply: Any) -> Generation | Encoding | Failure:
        """The result in the decoded reply to `body(request)`. Raises ValueError if the reply is malformed.

        The result always has a usage, in which a count that the reply lacks is billed at its upper bound.
        """
        result = self.read(request, reply, protocol.OPENAI, protocol.sends_stop_first(request))
        usage = self.usage(reply)
        if usage.prompt_tokens is None or usage.new_tokens is None:
            usage = usage.completed_by(self.max_usage(self.body(request, "", None)))
        return replace(result, usage=usage)

    def usage(self, reply: Any) -> Usage:
        """The counts in a decoded reply, even in a malformed one."""
        return replies.usage_of(reply)

    def max_usage(self, body: Body) -> Usage:
        """An upper bound on what a request uses, in tokens and at any price. No token is shorter than a byte."""
        prompt = len(json.dumps(body, ensure_ascii=False, default=str).encode(errors="replace"))
        if "input" in body:
            return Usage(prompt, 0)
        prompt += _FRAMING_TOKENS + _INSTRUCTION_TOKENS * any(name in body for name in _INSTRUCTED)
        limit = max(replies.count_in(body, name) or 1 for name in TOKEN_LIMITS)
        times = max(replies.count_in(body, name) or 1 for name in _MULTIPLIERS)
        return Usage(prompt, limit * times, cache_write_tokens=prompt if self._may_write_cache(body) else 0)

    def with_extra(self, body: Body) -> Body:
        """A body with the job's `extra_body`. Raises RowError if that would change what the body has."""
        return _merged(body, self._extra_body) if self._extra_body else body

    def own_body(
        self, request: SingleRequest, model: str, execution: ExecutionConfig | None, dialect: protocol.Dialect,
        sends_stop: bool,
    ) -> Body:  # fmt: skip
        """The body for a server whose dialect is known, without `extra_body`."""
        return protocol.body_of(request, model, execution, dialect, sends_stop)

    def read(
        self, request: SingleRequest, reply: Any, dialect: protocol.Dialect, sent_stop: bool
    ) -> Generation | Encoding | Failure:
        """The result in the decoded reply to `own_body`. Raises ValueError if the reply is malformed."""
        return replies.result_of(request, reply, dialect, sent_stop)

    def _may_write_cache(self, body: Body) -> bool:
        return True


class AnthropicApi(Api):
    """Anthropic's Messages API."""

    def path(self, request: SingleRequest) -> str:
        return "messages"

    def usage(self, reply: Any) -> Usage:
        return anthropic_messages.usage_of(reply)

    def own_body(
        self, request: SingleRequest, model: str, execution: ExecutionConfig | None, dialect: protocol.Dialect,
        sends_stop: bool,
    ) -> Body:  # fmt: skip
        return anthropic_messages.body_of(request, model, execution.chat_options if execution else {}, sends_stop)

    def read(
        self, request: SingleRequest, reply: Any, dialect: protocol.Dialect, sent_stop: bool
    ) -> Generation | Encoding | Failure:
        return anthropic_messages.result_of(request, reply)

    def _may_write_cache(self, body: Body) -> bool:
        return "cache_control" in body


def api_of(server: Server) -> Api:
    return (AnthropicApi if server.api == "anthropic" else Api)(server)


def _merged(body: Body, extra: Body) -> Body:
    merged = body | extra
    for name in body.keys() & extra.keys():
        if isinstance(body[name], dict) and isinstance(extra[name], dict):
            merged[name] = _merged(body[name], extra[name])
        elif body[name] != extra[name]:
            raise RowError("server_refused", f"hardware.server.extra_body would replace the request's own {name}.")
    return merged
