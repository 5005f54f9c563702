"""The tools that a chat offers, from the job or from a cell."""

import re
from functools import partial
from typing import Any

from rowmill.runner.prompts.messages import decoded
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.layers import parse_data, read_text

Tools = list[dict[str, Any]]
_ABOUT_RESULTS = re.compile("output|return|result|response", re.IGNORECASE)


def job_tools(job: Job) -> Tools:
    given: Any = job.prompt.tools or []
    try:
        if isinstance(given, str):
            given = read_once(job, "prompt.tools", partial(_read_file, given))
        return read_tools(list(given) if isinstance(given, tuple) else given, "it")
    except JobError as error:
        raise JobError(f"prompt.tools: {error}") from None
    except RowError as error:
        raise JobError(f"prompt.tools: {error.args[1]}") from None


def _read_file(uri: str) -> Any:
    return parse_data(read_text(uri), uri)


def read_tools(value: Any, where: str, other_fix: str = "") -> Tools:
    """As they are given: in OpenAI's form or another API's, or as bare functions."""
    value = decoded(value) or []
    if isinstance(value, dict) and "name" not in value:
        value = value.get("tools", value)  # As an MCP server lists them.
    tools = list(map(decoded, value if isinstance(value, list) else [value]))
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RowError(
                "bad_tools",
                f"{where} is not a list of tools. Write each as "
                f'{{"type": "function", "function": {{"name": ..., "parameters": ...}}}}{other_fix}.',
            )
    return tools


def in_openais_form(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool whose schema is not under `parameters`, where templates look, gets OpenAI's form. Others stay as given.

    MCP has it under `inputSchema`, Anthropic under `input_schema`, and LangChain under `args_schema`.
    """
    function = tool.get("function", tool)
    if isinstance(parameters := function.get("parameters"), dict):
        return tool
    inputs = (value for key, value in function.items() if not _ABOUT_RESULTS.search(key))
    schemas = [each for each in map(decoded, (parameters, *inputs)) if _is_schema(each)]
    if not schemas:
        return tool
    named = {key: function[key] for key in ("name", "description") if key in function}
    return {"type": "function", "function": named | {"parameters": schemas[0]}}


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and ("properties" in value or value.get("type") == "object")
