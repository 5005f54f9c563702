"""Finds the tools that a job names, by running its files and servers once, in other processes."""

import os
import weakref
from dataclasses import dataclass, replace
from typing import Any

from rowmill.runner.tools.host import Launch
from rowmill.runner.tools.loop import Loop
from rowmill.runner.tools.mcp_tools import McpTools
from rowmill.runner.tools.processes import Ended, ForkServer
from rowmill.runner.tools.programs import CREDENTIAL, mcp_program, python_program
from rowmill.runner.tools.python_tools import PythonTools
from rowmill.runner.tools.replies import SetupError, ToolFailure
from rowmill.runner.user_code.scripts import is_library
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.job import Job, read_once, redactor_of
from rowmill.schemas.secrets import Redactor

# A shorter value of a variable that the job does not name, such as SORT_KEY, may be an ordinary word.
_KEY_LENGTH = 16


@dataclass(frozen=True)
class Toolset:
    """What a job's tools look like from outside, as plain data."""

    # In OpenAI's form: the functions as they are written, the environment's methods by name, then each server's.
    tools: list[dict[str, Any]]
    # A digest of the tools, of the code behind them, and of the user's modules that it imports.
    version: str
    has_reward: bool
    # The names that `reset` takes. None if it takes any.
    reset_columns: list[str] | None
    # Those of them that have no default.
    required_columns: list[str]


@dataclass(frozen=True)
class Inspection:
    """A toolset with the programs that it describes."""

    toolset: Toolset
    # The Python, if there is any, and then the servers.
    programs: list[PythonTools | McpTools]
    # Of each program.
    versions: list[str]
    # By a tool's name: the position of its program.
    owners: dict[str, int]
    # The user's folders that the Python adds to `sys.path`.
    folders: list[str]


# By the id of a job that still exists.
_inspections: dict[int, Inspection] = {}


def inspect_tools(job: Job) -> Toolset:
    """Describe the job's tools. Raises JobError. Runs nothing if it was called for this job, and no file changed."""
    return read_once(job, "episode", lambda: _current(job)).toolset


def inspection_for(job: Job, toolset: Toolset) -> Inspection:
    """The programs as they were when `toolset` was made."""
    inspection = read_once(job, "episode", lambda: _inspections.get(id(job)) or _current(job))
    if inspection.toolset.version != toolset.version:
        raise JobError("episode: its tools have changed since the job was planned. Run the job again.")
    return inspection


class Cleaner:
    """Takes the job's secrets, its servers' variables and the credentials that Python tools inherit out of a text."""

    def __init__(self, job: Job) -> None:
        inherited = [text for name, text in os.environ.items() if CREDENTIAL.search(name) and len(text) >= _KEY_LENGTH]
        variables = Redactor({}, [inherited, *(server.env for server in job.episode.mcp)])
        self._redactors = (redactor_of(job, job._environment), variables)

    def __call__(self, text: str) -> str:
        for redactor in self._redactors:
            text = redactor.clean(text)
        return text


def _current(job: Job) -> Inspection:
    last = _inspections.get(id(job))
    programs, versions = _programs(job, last.folders if last else [])
    if last and last.versions == versions:
        return last
    descriptions = _describe(job, programs)
    # Only running a file tells where its imports come from.
    folders = [folder for one in descriptions for folder in one.get("folders", ()) if not is_library(f"{folder}/_")]
    if folders:
        programs[0], versions[0] = python_program(job, folders)
        descriptions[:1] = _describe(job, programs[:1])
    if last is None:
        weakref.finalize(job, _inspections.pop, id(job), None)
    _inspections[id(job)] = inspection = _combined(programs, versions, descriptions, folders)
    return inspection


def _programs(job: Job, folders: list[str]) -> tuple[list[PythonTools | McpTools], list[str]]:
    pairs: list[tuple[Any, str]] = (
        [python_program(job, folders)] if job.episode.tools or job.episode.environment else []
    )
    pairs += [mcp_program(job, position) for position in range(len(job.episode.mcp))]
    return [program for program, _ in pairs], [version for _, version in pairs]


def _combined(
    programs: list[PythonTools | McpTools], versions: list[str], descriptions: list[dict[str, Any]], folders: list[str]
) -> Inspection:
    owners: dict[str, int] = {}
    for position, (program, description) in enumerate(zip(programs, descriptions, strict=True)):
        functions = [tool["function"] for tool in description["tools"]]
        for name in (function["name"] for function in functions):
            if name in owners:
                raise JobError(f"{program.key}: {programs[owners[name]].key} also has a tool {name}. Rename one.")
            owners[name] = position
        if isinstance(program, McpTools):
            programs[position] = replace(program, schemas={one["name"]: one["parameters"] for one in functions})
    tools, first = [tool for one in descriptions for tool in one["tools"]], next(iter(descriptions), {})
    toolset = Toolset(
        tools=tools,
        # As text, since the order of the keys reaches the prompt.
        version=digest(versions, ascii(tools)),
        has_reward=first.get("has_reward", False),
        reset_columns=first.get("reset_columns", []),
        required_columns=first.get("required_columns", []),
    )
    return Inspection(toolset, programs, versions, owners, folders)


def _describe(job: Job, programs: list[PythonTools | McpTools]) -> list[dict[str, Any]]:
    loop = Loop()
    try:
        described = [loop.submit(_description(one, job.episode.timeout, Cleaner(job))) for one in programs]
        return [description.result() for description in described]
    finally:
        loop.close()


async def _description(program: PythonTools | McpTools, timeout: float, clean: Cleaner) -> dict[str, Any]:
    server = ForkServer(program.key, Launch(program, libraries=[]), timeout, clean, starts=1)
    try:
        fork = await server.fork(seed=0)
        try:
            return await fork.request(server.start_seconds, "describe")
        finally:
            await fork.close()
    except SetupError as error:
        raise JobError(clean(str(error))) from None
    except ToolFailure as failure:
        raise JobError(clean(failure.sentence)) from None
    except Ended as how:
        raise JobError(f"{program.key}: its process {how} while loading. Run it by itself to see why.") from None
    except TimeoutError:
        raise JobError(server.too_slow) from None
    except OSError as error:
        raise RunError(f"{program.key}: no process could be started: {error}. Run the command again.") from None
    finally:
        await server.close()
