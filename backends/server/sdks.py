"""Makes the providers' own SDK clients, tied to the job's URL and key and to nothing in the environment."""

import base64
import ssl
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit, urlunsplit

from rowmill.backends.server.configure import api_key, missing_sdk
from rowmill.schemas.errors import JobError
from rowmill.schemas.hardware import Server

CONNECT_SECONDS = 10.0
# An SDK takes other headers from the environment: an organisation, a project, and any custom ones.
_HEADERS = (
    "accept", "accept-encoding", "anthropic-version", "connection", "content-length", "content-type",
    "transfer-encoding", "user-agent", "x-stainless-raw-response",
)  # fmt: skip
# The SDK never holds the key, so it cannot log it. The key is added as each request leaves.
_STAND_IN = "unused"


def import_sdk(api: str) -> Any:
    """The module `openai` or `anthropic`."""
    try:
        return import_module(api)
    except ImportError:
        raise missing_sdk(api) from None


def sdk_client(server: Server, url: str, is_async: bool = False) -> Any:
    """The SDK's client for one of the job's URLs. It never retries, and follows no redirect and no proxy.

    A request to any other host, such as one for a link in a reply, is not sent: the call raises, with a JobError as
    the exception or its cause. The SDK's other exceptions quote the server, so redact them before they are shown.
    """
    sdk, parts, key = import_sdk(server.api), urlsplit(url), api_key(server)
    path = parts.path.rstrip("/") or "/v1"
    path = path.removesuffix("/v1") if server.api == "anthropic" else path  # That SDK adds it to each path.
    base_url = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, "", ""))
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    authorization = f"Bearer {key}" if key else f"Basic {login}" if parts.username else None

    def authorize(request: Any) -> None:
        if (request.url.scheme, request.url.netloc) != (client.base_url.scheme, client.base_url.netloc):
            raise JobError(f"hardware.server.urls: the server links to another host, {request.url.host}. Use that.")
        for name in [name for name in request.headers if name.lower() not in _HEADERS]:
            del request.headers[name]
        request.headers["Host"] = request.url.netloc.decode()
        if authorization:
            request.headers["Authorization"] = authorization

    async def authorize_async(request: Any) -> None:
        authorize(request)

    http_client = (sdk.DefaultAsyncHttpxClient if is_async else sdk.DefaultHttpxClient)(
        follow_redirects=False,
        trust_env=False,
        verify=ssl.create_default_context(),
        event_hooks={"request": [authorize_async if is_async else authorize]},
    )
    name, options = ("Anthropic", {"open_telemetry": False}) if server.api == "anthropic" else ("OpenAI", {})
    client = getattr(sdk, "Async" * is_async + name)(
        api_key=_STAND_IN,
        base_url=base_url,
        default_query=dict(parse_qsl(parts.query)),
        max_retries=0,
        timeout=sdk.Timeout(server.timeout, connect=CONNECT_SECONDS),
        http_client=http_client,
        **options,
    )
    return client
