"""The tools that a chat offers, from the job or from a cell."""

from functools import partial
from typing import Any

from rowmill.runner.prompts.messages import decoded
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.layers import parse_data, read_text

Tools = list[dict[str, Any]]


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
    """They reach the template as they are given: in OpenAI's form, or as bare functions."""
    value = decoded(value) or []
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
