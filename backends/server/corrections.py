"""The requests that the first release put to llama.cpp in a way that gave other results."""

import asyncio
from functools import cache

import aiohttp

from rowmill.backends.server import protocol
from rowmill.backends.server.endpoint import Endpoint, Fault
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import GenerateRequest, Request
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.schemas.errors import RunError
from rowmill.schemas.hardware import Server


def was_asked_wrongly(request: Request, execution: ExecutionConfig) -> bool:
    """Stored results do not say which kind of server gave them, so today's servers stand for those."""
    assert execution.server is not None
    return any(map(_depends_on_dialect, unbundle(request))) and _has_llama_cpp(execution.server)


def _depends_on_dialect(request: Request) -> bool:
    if not isinstance(request, GenerateRequest):
        return False
    decoding = request.params
    filters = decoding.top_p < 1 or decoding.min_p > 0
    return (
        protocol.is_continued(request)
        or decoding.repetition_penalty != 1
        or (filters and any(sample.temperature not in (0, 1) for sample in request.samples))
    )


@cache
def _has_llama_cpp(server: Server) -> bool:
    async def dialects() -> list[protocol.Dialect]:
        async with aiohttp.ClientSession() as session:
            return [await Endpoint(url, server, session).find_dialect() for url in server.urls]

    try:
        with asyncio.Runner() as loop:
            return protocol.LLAMA_CPP in loop.run(dialects())
    except Fault as fault:
        raise RunError(
            f"hardware.server.urls: a server {fault}. Rows that an earlier release got from llama.cpp must be asked "
            "again, so its kind must be known. Start it, and run the command again."
        ) from None
