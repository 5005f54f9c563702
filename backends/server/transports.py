"""Carries one request to a server and its reply back: over plain HTTP, or through Anthropic's SDK."""

from collections.abc import AsyncIterable
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit, urlunsplit

import aiohttp

from rowmill.backends.server.configure import api_key
from rowmill.backends.server.sdks import CONNECT_SECONDS, import_sdk, sdk_client
from rowmill.schemas.errors import describe
from rowmill.schemas.hardware import Server

_MAX_REPLY_BYTES = 64 << 20


class Fault(Exception):
    """A failure that a retry may cure. `busy` and `unreachable` are the server's, and `broken` may be the request's.

    `paused` means that the request was not sent, because another one's fault has paused the server.
    """

    def __init__(
        self, kind: Literal["busy", "unreachable", "broken", "paused"], what: str, retry_after: float = 0.0
    ) -> None:
        super().__init__(what)
        self.kind, self.retry_after = kind, retry_after
        # When the request left, if it had to pass the gates first.
        self.sent: float | None = None


class HttpReply(NamedTuple):
    status: int
    # The header, or "".
    retry_after: str
    data: bytes


class HttpTransport:
    """Reaches an OpenAI-compatible server, or Ollama, with no SDK."""

    def __init__(self, url: str, settings: Server, session: aiohttp.ClientSession) -> None:
        self._url, self._key, self._session = urlsplit(url), api_key(settings), session

    async def exchange(self, path: str, body: Any) -> HttpReply:
        """POST `body` to `path`, or without one GET it. Raises Fault if no whole reply comes."""
        try:
            async with self._session.request(
                "POST" if body else "GET",
                urlunsplit(self._url._replace(path=path)),
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
                # The key and the rows go only where the job says.
                allow_redirects=False,
            ) as reply:
                return HttpReply(
                    reply.status, reply.headers.get("Retry-After", ""), await _read(reply.content.iter_any())
                )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Fault("unreachable", f"cannot be reached ({describe(getattr(error, 'os_error', error))})") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Fault("broken", f"cut its reply short ({type(error).__name__})") from None

    async def close(self) -> None:
        """The session belongs to the caller."""


class AnthropicTransport:
    """Reaches Anthropic's Messages API through its SDK. Retries and timeouts stay with the caller."""

    def __init__(self, url: str, settings: Server) -> None:
        self._sdk, self._client = import_sdk("anthropic"), sdk_client(settings, url, is_async=True)

    async def exchange(self, path: str, body: Any) -> HttpReply:
        """Create a message. The SDK knows the path. Raises Fault if no whole reply comes."""
        import httpx2  # It comes with the SDK.

        named = {name: body[name] for name in ("model", "max_tokens", "messages")}
        others = {name: value for name, value in body.items() if name not in named}
        timeout = self._sdk.Timeout(None, connect=CONNECT_SECONDS)
        try:
            create = self._client.messages.with_streaming_response.create
            async with create(**named, extra_body=others, timeout=timeout) as reply:
                return HttpReply(reply.status_code, "", await _read(reply.iter_bytes()))
        except self._sdk.APIStatusError as error:
            return HttpReply(error.status_code, error.response.headers.get("Retry-After", ""), error.response.content)
        except (self._sdk.APIConnectionError, httpx2.HTTPError) as error:
            cause = error.__cause__ if isinstance(error, self._sdk.APIConnectionError) else error
            if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise Fault("unreachable", f"cannot be reached ({describe(cause)})") from None
            raise Fault("broken", f"cut its reply short ({type(cause).__name__})") from None

    async def close(self) -> None:
        await self._client.close()


async def _read(pieces: AsyncIterable[bytes]) -> bytes:
    data = bytearray()
    async for piece in pieces:
        data += piece
        if len(data) > _MAX_REPLY_BYTES:
            raise Fault("broken", "sent an endless reply")
    return bytes(data)
