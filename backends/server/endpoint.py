"""Talks to one server: sends requests, classifies failures, and tracks whether the server is up."""

import asyncio
import json
import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from loguru import logger

from rowmill.backends.server import ollama, protocol
from rowmill.backends.server.apis import api_of
from rowmill.backends.server.configure import api_key
from rowmill.backends.server.gates import Gate
from rowmill.backends.server.sdks import CONNECT_SECONDS
from rowmill.backends.server.transports import AnthropicTransport, Fault, HttpReply, HttpTransport
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import GenerateRequest
from rowmill.backends.types.results import Encoding, Failure, Generation, Usage
from rowmill.schemas import retries
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.hardware import Server
from rowmill.schemas.sampling import CHAT_TOKENS
from rowmill.schemas.secrets import hide_uri_secrets

_MAX_BACKOFF, _MAX_RETRY_AFTER = 30.0, 3600.0
# A gateway has given up on the request, which the provider behind it may still have served and billed.
_MAY_HAVE_BEEN_SERVED = (502, 504, 524)
# vLLM, SGLang and Ollama answer 503 when their queue is full, llama.cpp while it loads, and Anthropic 529.
_BUSY = (429, 503, 529)
_NO_CREDIT = re.compile(
    "credit balance is too low|reached your specified (workspace )?API usage limits|insufficient_quota|"
    "billing_hard_limit|billing_not_active|exceeded_current_quota|spend_limit_reached"
)


def lacks_credit(status: int, said: str) -> bool:
    """Whether an error's status and text say that the account can pay for no more."""
    return status == 402 or (400 <= status < 500 and bool(_NO_CREDIT.search(said)))


def backoff(failures: int) -> float:
    return min(retries.FIRST_WAIT * 2 ** min(failures - 1, 16), _MAX_BACKOFF)


class Endpoint:
    """One server's URL, dialect and health."""

    def __init__(self, url: str, settings: Server, session: aiohttp.ClientSession, gate: Gate) -> None:
        self._settings, self._gate, self._api = settings, gate, api_of(settings)
        is_anthropic = settings.api == "anthropic"
        self._transport = AnthropicTransport(url, settings) if is_anthropic else HttpTransport(url, settings, session)
        self._url, self.name, self._key = urlsplit(url), hide_uri_secrets(url), api_key(settings)
        self._dialect: protocol.Dialect | None = protocol.ANTHROPIC if is_anthropic else None
        self._asking = asyncio.Lock()
        self._contexts: dict[str, int] = {}
        # The timeouts of the requests in flight, each with its length in seconds.
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._warned: set[str] = set()
        # The API paths at which the server has given a result.
        self.proven: set[str] = set()
        self.paused_until = 0.0
        # Why the server counts as down. None while it is up.
        self.down: str | None = None
        self.strikes, self._struck = 0, 0.0
        self._busy_since: float | None = None

    async def ask(
        self, request: protocol.SingleRequest, model: str, execution: ExecutionConfig, sends_stop: bool,
        billed: list[Usage],
    ) -> Generation | Encoding | Failure:  # fmt: skip
        """Send one request. Raises RowError if the server refuses it, and Fault if a retry may help.

        Whatever it costs is added to `billed`, also if this raises.
        """
        dialect, path = await self.find_dialect(), protocol.path_of(request)
        if dialect in (protocol.UNKNOWN, protocol.OPENAI) and isinstance(request, GenerateRequest):
            for name in protocol.extensions_of(request.params).keys() - self._warned:
                self._warned.add(name)
                logger.warning("sampling.{} is no part of OpenAI's API. Check that {} honours it", name, self.name)
        own_body = self._api.own_body(request, model, execution, dialect, sends_stop)
        body, target = self._api.with_extra(own_body), self._openai_path(self._api.path(request))
        bound = self._api.max_usage(body)
        if dialect is protocol.OLLAMA:
            body, target = self._api.with_extra(ollama.request_of(own_body)), self._ollama_path(ollama.PATHS[path])
        seconds = self._settings.timeout * max(1, request.max_generated_tokens / CHAT_TOKENS)
        status, _, data = await self._post(target, body, seconds, bound, billed)
        if dialect is protocol.UNKNOWN and (revealed := protocol.dialect_shown_by(status, data)):
            self._dialect = revealed
            return await self.ask(request, model, execution, sends_stop, billed)
        if status != 200:
            raise self._refusal(status, self._api.path(request), data, model)
        try:
            result = self._api.read(request, json.loads(data), dialect, sends_stop)
        except (ValueError, RecursionError) as error:
            raise Fault("broken", f"sent a reply that cannot be read ({describe(error)})") from None
        self.proven.add(path)
        self.down, self.strikes, self._busy_since = None, 0, None
        return replace(result, usage=billed[-1])

    async def _post(self, path: str, body: Any, seconds: float, bound: Usage, billed: list[Usage]) -> HttpReply:
        """Send a billable request. All of them come through here, and so through the gate."""
        paused_until = self.paused_until
        async with self._gate.admit(bound) as ticket:
            if self.paused_until > max(paused_until, sent := time.monotonic()):
                ticket.refund()
                raise Fault("paused", "was paused while the request waited for its turn")
            try:
                reply = await self._send(path, body, seconds)
                if reply.status == 200:
                    ticket.settle(self._usage_in(reply.data).completed_by(bound))
                elif reply.status not in _MAY_HAVE_BEEN_SERVED:
                    ticket.refund()
                self._check_status(reply, is_billable=True)
            except Fault as fault:
                fault.sent = sent
                if fault.kind == "unreachable":
                    ticket.refund()
                raise
            finally:
                billed += filter(None, [ticket.usage])
        return reply

    def _usage_in(self, data: bytes) -> Usage:
        try:
            reply = json.loads(data)
            return self._api.usage(ollama.as_openai(reply) if self._dialect is protocol.OLLAMA else reply)
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            return Usage(None, None)

    async def close(self) -> None:
        await self._transport.close()

    def strike(self, fault: Fault, sent: float) -> None:
        """Count a fault against the server, and pause it. Requests that were in flight together count once."""
        if fault.kind == "paused":
            return
        now = time.monotonic()
        if (fault.sent or sent) >= self._struck:
            self.strikes, self._struck = self.strikes + 1, now
            wait = fault.retry_after or backoff(self.strikes)
            logger.warning("{} {}; it gets no requests for {:.1f} s", self.name, fault, wait)
            self.pause(wait)
        self.pause(fault.retry_after)
        if fault.kind == "busy":
            self._busy_since = self._busy_since or now
        patient = fault.kind == "busy" and now - (self._busy_since or now) < self._settings.timeout
        # A `broken` fault gets here only from a control request, after a row has spent its retries.
        if fault.kind == "broken" or (self.strikes > self._settings.retries and not patient):
            self.down = str(fault)

    def pause(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, time.monotonic() + seconds)

    async def find_dialect(self) -> protocol.Dialect:
        """Which kind of server this is. The first call asks it."""
        async with self._asking:
            if self._dialect is None:
                models = await self._look_up(self._openai_path("models"))
                dialect, self._contexts = protocol.dialect_of(models), protocol.contexts_of(models)
                # Ollama lists a model under its namespace, which may be anyone's.
                about = await self._look_up(self._ollama_path("version")) if dialect is protocol.UNKNOWN else None
                self._dialect = protocol.OLLAMA if isinstance(about, dict) and list(about) == ["version"] else dialect
            return self._dialect

    def context_of(self, model: str) -> int | None:
        """The model's context length as the server lists it, after `find_dialect`. A lone model matches any name."""
        return self._contexts.get(model) or (min(self._contexts.values()) if len(self._contexts) == 1 else None)

    def _openai_path(self, name: str) -> str:
        return f"{self._url.path.rstrip('/') or '/v1'}/{name}"

    def _ollama_path(self, name: str) -> str:
        return f"{self._url.path.rstrip('/').removesuffix('/v1')}/api/{name}"

    async def _look_up(self, path: str) -> Any:
        """GET the JSON at `path`. None if the server has none there."""
        try:
            with suppress(ValueError):
                reply = await self._send(path, None, min(self._settings.timeout, CONNECT_SECONDS))
                self._check_status(reply, is_billable=False)
                return json.loads(reply.data)
        except Fault as fault:
            if fault.kind != "broken":
                raise
        return None

    async def _send(self, path: str, body: Any, seconds: float) -> HttpReply:
        """The reply, whatever its status.

        It times out only after `seconds` in which the server has answered no request, since this one may be in its
        queue.
        """
        try:
            async with asyncio.timeout(seconds) as deadline:
                self._deadlines[deadline] = seconds
                try:
                    reply = await self._transport.exchange(path, body)
                finally:
                    del self._deadlines[deadline]
        except TimeoutError:
            raise Fault("broken", f"gave no reply in {seconds:g} seconds") from None
        for waiting, patience in self._deadlines.items() if body and reply.status == 200 else ():
            if not waiting.expired():
                waiting.reschedule(asyncio.get_running_loop().time() + patience)
        return reply

    def _check_status(self, reply: HttpReply, is_billable: bool) -> None:
        """Raise JobError for an account without credit, and Fault for a status that a retry may cure."""
        status, retry_after, data = reply
        if is_billable and status != 200 and lacks_credit(status, data.decode(errors="replace")):
            raise JobError(
                f"hardware.server: {self.name} {self._describe_reply(status, data)}. The account has no "
                "credit or quota left. Add some, and run the command again: finished work is kept."
            )
        if status in (408, 429) or status >= 500:
            kind: Any = "busy" if status in _BUSY else "broken"
            raise Fault(kind, self._describe_reply(status, data), _seconds(retry_after))

    def _refusal(self, status: int, path: str, data: bytes, model: str) -> Exception:
        answer = self._describe_reply(status, data)
        if status in (401, 403):
            return JobError(
                f"hardware.server.api_key_env: {self.name} {answer}. Name the variable that holds a valid key."
            )
        if status in (404, 405) or status < 400:
            return JobError(
                f"hardware.server.urls: at /{path}, {self.name} {answer}. "
                f"Check the URL, and that it serves the model {model!r}; hardware.server.model names another."
            )
        return RowError("server_refused", f"the server {answer}.")

    def _describe_reply(self, status: int, data: bytes | bytearray) -> str:
        said: Any = data[: 1 << 16].decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        for name in ("error", "detail", "message"):
            said = said.get(name, said) if isinstance(said, dict) else said
        text = str(said).replace(self._key, "***") if self._key else str(said)
        text = " ".join(text.encode(errors="replace").decode().split())[:300].rstrip(".")
        return f"answered {status}{f': {text}' if text else ''}"


def _seconds(retry_after: str) -> float:
    """The seconds to wait, from a Retry-After header that holds seconds or a date."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            when = parsedate_to_datetime(retry_after)
        except ValueError:
            return 0.0
        seconds = (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(seconds, _MAX_RETRY_AFTER) if seconds > 0 else 0.0
