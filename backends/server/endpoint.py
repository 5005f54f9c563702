"""Talks to one server: sends requests, classifies failures, and tracks whether the server is up."""

import asyncio
import json
import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from urllib.parse import urlsplit, urlunsplit

import aiohttp
from loguru import logger

from rowmill.backends.server import ollama, protocol
from rowmill.backends.server.apis import api_of
from rowmill.backends.server.configure import api_key
from rowmill.backends.server.gates import Gate
from rowmill.backends.server.replies import result_of
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import GenerateRequest
from rowmill.backends.types.results import Encoding, Failure, Generation
from rowmill.schemas import retries
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.hardware import Server
from rowmill.schemas.sampling import CHAT_TOKENS
from rowmill.schemas.secrets import hide_uri_secrets

_MAX_BACKOFF, _MAX_RETRY_AFTER = 30.0, 3600.0
_CONNECT_SECONDS = 10.0
_MAX_REPLY_BYTES = 64 << 20
# A gateway has given up on the request, which the provider behind it may still have served and billed.
_MAY_HAVE_BEEN_SERVED = (502, 504, 524)
_NO_CREDIT = re.compile(rb"insufficient_quota|billing_hard_limit|billing_not_active|exceeded_current_quota")


class Fault(Exception):
    """A failure that a retry may cure. `busy` and `unreachable` are the server's, and `broken` may be the request's."""

    def __init__(self, kind: Literal["busy", "unreachable", "broken"], what: str, retry_after: float = 0.0) -> None:
        super().__init__(what)
        self.kind, self.retry_after = kind, retry_after


def backoff(failures: int) -> float:
    return min(retries.FIRST_WAIT * 2 ** min(failures - 1, 16), _MAX_BACKOFF)


class Endpoint:
    """One server's URL, dialect and health."""

    def __init__(self, url: str, settings: Server, session: aiohttp.ClientSession, gate: Gate) -> None:
        self._settings, self._session, self._gate, self._api = settings, session, gate, api_of(settings)
        self._url, self.name, self._key = urlsplit(url), hide_uri_secrets(url), api_key(settings)
        self._dialect: protocol.Dialect | None = None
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
        self, request: protocol.SingleRequest, model: str, execution: ExecutionConfig, sends_stop: bool = False
    ) -> Generation | Encoding | Failure:
        """Send one request. Raises RowError if the server refuses it, and Fault if a retry may help."""
        dialect, path = await self.find_dialect(), protocol.path_of(request)
        if dialect in (protocol.UNKNOWN, protocol.OPENAI) and isinstance(request, GenerateRequest):
            for name in protocol.extensions_of(request.params).keys() - self._warned:
                self._warned.add(name)
                logger.warning("sampling.{} is no part of OpenAI's API. Check that {} honours it", name, self.name)
        body = protocol.body_of(request, model, execution, dialect, sends_stop)
        seconds = self._settings.timeout * max(1, request.max_generated_tokens / CHAT_TOKENS)
        bound = self._api.max_usage(self._api.with_extra(body))
        is_ollama = dialect is protocol.OLLAMA
        target = self._ollama_path(ollama.PATHS[path]) if is_ollama else self._openai_path(path)
        body = self._api.with_extra(ollama.request_of(body) if is_ollama else body)
        async with self._gate.admit(bound) as ticket:
            try:
                status, retry_after, data = await self._send(target, body, seconds)
            except Fault as fault:
                if fault.kind == "unreachable":
                    ticket.refund()
                raise
            if status == 200:
                with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
                    reply = json.loads(data)
                    ticket.settle(self._api.usage(ollama.as_openai(reply) if is_ollama else reply).completed_by(bound))
            elif status not in _MAY_HAVE_BEEN_SERVED:
                ticket.refund()
        self._check_status(status, retry_after, data, is_billable=True)
        if dialect is protocol.UNKNOWN and (revealed := protocol.dialect_shown_by(status, data)):
            self._dialect = revealed
            return await self.ask(request, model, execution, sends_stop)
        if status != 200:
            raise self._refusal(status, path, data, model)
        try:
            result = result_of(request, json.loads(data), dialect, sends_stop)
        except (ValueError, RecursionError) as error:
            raise Fault("broken", f"sent a reply that cannot be read ({describe(error)})") from None
        result = replace(result, usage=ticket.usage)
        self.proven.add(path)
        self.down, self.strikes, self._busy_since = None, 0, None
        return result

    def strike(self, fault: Fault, sent: float) -> None:
        """Count a fault against the server, and pause it. Requests that were in flight together count once."""
        now = time.monotonic()
        if sent >= self._struck:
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
                status, retry_after, data = await self._send(path, None, min(self._settings.timeout, _CONNECT_SECONDS))
                self._check_status(status, retry_after, data, is_billable=False)
                return json.loads(data)
        except Fault as fault:
            if fault.kind != "broken":
                raise
        return None

    async def _send(self, path: str, body: Any, seconds: float) -> tuple[int, str, bytes]:
        """The reply's status, Retry-After header and body.

        It times out only after `seconds` in which the server has answered no request, since this one may be in its
        queue.
        """
        try:
            async with asyncio.timeout(seconds) as deadline:
                self._deadlines[deadline] = seconds
                try:
                    reply, data = await self._exchange(path, body)
                finally:
                    del self._deadlines[deadline]
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Fault("unreachable", f"cannot be reached ({describe(getattr(error, 'os_error', error))})") from None
        except TimeoutError:
            raise Fault("broken", f"gave no reply in {seconds:g} seconds") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Fault("broken", f"cut its reply short ({type(error).__name__})") from None
        for waiting, patience in self._deadlines.items() if body and reply.status == 200 else ():
            if not waiting.expired():
                waiting.reschedule(asyncio.get_running_loop().time() + patience)
        return reply.status, reply.headers.get("Retry-After", ""), data

    def _check_status(self, status: int, retry_after: str, data: bytes, is_billable: bool) -> None:
        """Raise JobError for an account without credit, and Fault for a status that a retry may cure."""
        if is_billable and (status == 402 or (status == 429 and _NO_CREDIT.search(data))):
            raise JobError(
                f"hardware.server: {self.name} {self._describe_reply(status, data)}. The account has no "
                "credit or quota left. Add some, and run the command again: finished work is kept."
            )
        if status in (408, 429) or status >= 500:
            # vLLM, SGLang and Ollama answer 503 when their queue is full, and llama.cpp while it loads.
            kind: Any = "busy" if status in (429, 503) else "broken"
            raise Fault(kind, self._describe_reply(status, data), _seconds(retry_after))

    async def _exchange(self, path: str, body: Any) -> tuple[aiohttp.ClientResponse, bytes]:
        async with self._session.request(
            "POST" if body else "GET",
            urlunsplit(self._url._replace(path=path)),
            json=body,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            # The key and the rows go only where the job says.
            allow_redirects=False,
        ) as reply:
            data = bytearray()
            async for piece in reply.content.iter_any():
                data += piece
                if len(data) > _MAX_REPLY_BYTES:
                    raise Fault("broken", "sent an endless reply")
            return reply, bytes(data)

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
