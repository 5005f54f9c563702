"""The pipes to an MCP server, for the `mcp` package's client.

That package's own transport puts the server into a process group that nobody ends after kill -9, and reads a message
of any size.
"""

import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from rowmill.runner.tools.replies import MAX_REPLY_BYTES

# The code of the error that stands in for an answer that was too long to read.
TOO_LONG = -31_999
# A result may be there twice, as text and as data, and JSON takes up to six bytes for one.
_MAX_MESSAGE_BYTES = 16 * MAX_REPLY_BYTES
_ID_FIRST = re.compile(rb'^\s*\{\s*(?:"jsonrpc":\s*"2.0",\s*)?"id":\s*(\d+)')
_ID_LAST = re.compile(rb'"id":\s*(\d+)(?:,\s*"jsonrpc":\s*"2.0")?\s*\}\s*$')
_KEPT_BYTES = 500
_EXIT_SECONDS, _POLL_SECONDS = 1.0, 0.25


class ServerProcess:
    """A running server."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        # The last line of its stderr, which usually says why it ended.
        self.last_words = ""
        self._copying = asyncio.create_task(self._copy_errors())

    @classmethod
    async def start(cls, command: list[str], cwd: str | None, env: dict[str, str]) -> "ServerProcess":
        pipe = asyncio.subprocess.PIPE
        return cls(
            await asyncio.create_subprocess_exec(*command, cwd=cwd, env=env, stdin=pipe, stdout=pipe, stderr=pipe)
        )

    async def stop(self) -> int | None:
        """Ask the server to end, by closing its input. Returns its exit status, or None if it goes on."""
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._process.wait()
                await asyncio.shield(self._copying)
        return self._process.returncode

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        deliver, received = anyio.create_memory_object_stream[SessionMessage](0)
        send, sent = anyio.create_memory_object_stream[SessionMessage](0)
        tasks = [asyncio.create_task(work) for work in (self._read(deliver), self._write(sent), self._watch(deliver))]
        try:
            yield received, send
        finally:
            for task in tasks:
                task.cancel()

    async def exited(self) -> None:
        """Unlike asyncio's `wait`, this also returns if a process that the server started still holds its pipes."""
        while self._process.returncode is None:
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch(self, deliver: Any) -> None:
        await self.exited()
        await asyncio.sleep(_POLL_SECONDS)
        deliver.close()

    async def _write(self, sent: Any) -> None:
        assert self._process.stdin
        async for item in sent:
            self._process.stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def _read(self, deliver: Any) -> None:
        with deliver, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            async for line, is_cut in _lines(self._process.stdout, _MAX_MESSAGE_BYTES):
                try:
                    data = _stand_in(line) if is_cut else json.loads(line.decode(errors="replace"))
                    message = jsonrpc_message_adapter.validate_python(data, by_name=False)
                except (ValueError, RecursionError):  # The server printed something.
                    print(line[:_KEPT_BYTES].decode(errors="replace"), file=sys.stderr)
                else:
                    await deliver.send(SessionMessage(message))

    async def _copy_errors(self) -> None:
        async for line, _ in _lines(self._process.stderr, 10 * _KEPT_BYTES):
            if text := line.decode(errors="replace").rstrip():
                self.last_words = text.strip()
                print(text, file=sys.stderr)


async def _lines(stream: Any, limit: int) -> AsyncIterator[tuple[bytes, bool]]:
    """Each line, and whether it was longer than `limit`. Of such a line only the two ends are kept."""
    line, is_cut = bytearray(), False
    while chunk := await stream.read(1 << 16):
        for at, piece in enumerate(chunk.split(b"\n")):
            if at:
                yield bytes(line), is_cut
                line, is_cut = bytearray(), False
            line += piece
            if is_cut or len(line) > limit:
                is_cut = True
                del line[_KEPT_BYTES:-_KEPT_BYTES]
    if line:
        yield bytes(line), is_cut


def _stand_in(ends: bytes) -> dict[str, Any]:
    """The error for the request that a cut line answers."""
    if not (found := _ID_FIRST.search(ends) or _ID_LAST.search(ends)):
        raise ValueError("it answers no request")
    return {"jsonrpc": "2.0", "id": int(found[1]), "error": {"code": TOO_LONG, "message": "too long"}}
