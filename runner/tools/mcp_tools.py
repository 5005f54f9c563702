"""The program that starts one MCP server and is its client. The server shares the process group of that client."""

import asyncio
import hashlib
import json
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from rowmill.runner.tools.arguments import ArgumentChecker, InvalidCall
from rowmill.runner.tools.host import Channel, Request
from rowmill.runner.tools.replies import (
    SetupError,
    ToolFailure,
    ToolReply,
    checked_text,
    ending,
    error_reply,
    not_text,
    too_long,
)

_MAX_PAGES = 1000


@dataclass
class McpTools:
    """All that it takes to start one server."""

    # Such as `episode.mcp.0`, for messages.
    key: str
    command: list[str]
    cwd: str | None
    env: dict[str, str] = field(repr=False)
    # Whether one server is for all episodes.
    shared: bool
    # Values of `env` that are taken out of replies.
    credentials: list[str] = field(repr=False)
    # The digests of the server's source files by path, as they were versioned.
    files: dict[str, str]
    # The schemas of the arguments by tool, once they are known.
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)

    def load(self) -> None:
        import_module("rowmill.runner.tools.mcp_transport")

    def serve(self, channel: Channel) -> None:
        asyncio.run(_Client(self, channel).serve())


def digest_of_file(path: str) -> str | None:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


class _Client:
    """`describe` and `call` are the requests that the worker may make, any number at once."""

    def __init__(self, program: McpTools, channel: Channel) -> None:
        self._program, self._channel = program, channel
        self._answering: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        async with AsyncExitStack() as stack:
            while request := await asyncio.to_thread(self._channel.receive):
                if request.method == "start":
                    with self._channel.answering(request) as values:
                        await self._start(stack)  # The client must be left in the task that entered it.
                        values.append(None)
                else:
                    self._answering.add(task := asyncio.create_task(self._answer(request)))
                    task.add_done_callback(self._answering.discard)

    async def _answer(self, request: Request) -> None:
        with self._channel.answering(request) as values:
            values.append(await getattr(self, request.method)(*request.arguments))

    async def _start(self, stack: AsyncExitStack) -> None:
        from mcp import Client
        from mcp.client.stdio import get_default_environment

        from rowmill.runner.tools.mcp_transport import ServerProcess

        program = self._program
        for file, versioned in program.files.items():
            if digest_of_file(file) != versioned:
                raise SetupError(f"{program.key}: {file} was edited, or is not on this machine. Run the job again.")
        # As if the virtual environment that runs rowmill were activated.
        name, *arguments = program.command
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        env = get_default_environment() | {"PATH": path, "PYTHONHASHSEED": "0"} | program.env
        try:
            command = [sys.executable if name in ("python", "python3") else name, *arguments]
            self._server = await ServerProcess.start(command, program.cwd, env)
        except (FileNotFoundError, PermissionError, NotADirectoryError, ValueError) as error:
            raise SetupError(f"{program.key}: cannot start {name}: {error}. Check command and cwd.") from None
        except OSError as error:
            raise ToolFailure("tool_crashed", f"{program.key}: cannot start {name}: {error}. Check it.", True) from None
        stack.push_async_callback(self._server.stop)
        try:
            client = Client(self._server.transport(), cache=None, validate_tool_results=False)
            self._client = await stack.enter_async_context(client)
        except Exception:  # A task group wraps whatever went wrong.
            raise await self._crash("at its start") from None
        if program.shared:
            self._watching = asyncio.create_task(self._end_with_server())
            stack.callback(self._watching.cancel)

    async def _end_with_server(self) -> None:
        """End if the server does so between calls. The worker then starts another, and no episode pays for it."""
        await self._server.exited()
        if not self._answering:
            os._exit(1)

    async def _crash(self, when: str) -> ToolFailure:
        status, words = await self._server.stop(), self._server.last_words[:300].rstrip(".")
        how = "stopped answering" if status is None else ending(status)
        sentence = f"{self._program.key}: the server {how} {when}{f': {words}' if words else ''}"
        fix = (
            "Run its command by itself to see why" if words or status else "It must keep serving, as with server.run()"
        )
        return ToolFailure("tool_crashed", f"{sentence}. {fix}.", retryable=True)

    async def describe(self) -> dict[str, Any]:
        tools, cursor = [], None
        try:
            for _ in range(_MAX_PAGES):
                page = await self._client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    break
        except Exception as error:
            raise SetupError(f"{self._program.key}: its tools cannot be listed: {error}. Mend the server.") from None
        if cursor or not tools:
            problem = "its list of tools has no end" if cursor else "it has no tools"
            raise SetupError(f"{self._program.key}: {problem}. Mend the server, or remove it.")
        # A server may list them in any order, and the order is part of the prompt.
        return {"tools": [self._described(tool) for tool in sorted(tools, key=lambda tool: tool.name)]}

    def _described(self, tool: Any) -> dict[str, Any]:
        schema = tool.input_schema
        try:
            validator_for(schema, Draft202012Validator).check_schema(schema)
        except SchemaError as error:
            raise SetupError(f"{self._program.key}: {tool.name} has a bad schema: {error.message}. Mend it.") from None
        # Chat templates take `properties` for granted.
        parameters = schema | {"properties": schema.get("properties", {})}
        function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
        return {"type": "function", "function": function}

    async def call(self, name: str, text: str) -> ToolReply:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError

        from rowmill.runner.tools.mcp_transport import TOO_LONG

        try:
            result = await self._client.call_tool(name, ArgumentChecker(self._program.schemas[name]).read(text))
        except InvalidCall as refusal:
            reply = error_reply(str(refusal))
        except ConnectionClosedError:
            raise await self._crash(f"in {name}") from None
        except MCPError as error:
            if error.code == TOO_LONG:
                raise too_long(name) from None
            reply = error_reply(error.message)
        except Exception as error:  # Such as a result that is not in the protocol's form.
            sentence = f"{self._program.key}: {name} failed with {type(error).__name__}. Mend the server."
            raise ToolFailure("tool_crashed", sentence, retryable=True) from None
        else:
            reply = ToolReply(_text_of(result, name), bool(result.is_error))
        text = reply.text
        for credential in self._program.credentials:
            text = text.replace(credential, "***")
        return reply._replace(text=checked_text(text, name))


def _text_of(result: Any, name: str) -> str:
    """The result's texts, a line apart. Its structured content usually repeats them, so it counts only without them."""
    texts = []
    for block in result.content:
        if block.type == "resource_link":
            texts.append(str(block.uri))
        elif (text := getattr(getattr(block, "resource", block), "text", None)) is not None:
            texts.append(text)
        else:
            raise not_text(name, block.type)
    if not texts and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(texts)
