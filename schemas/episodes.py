"""The `episode` section: tools, an environment and a user that make `generate` take several turns."""

import json
import shlex
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from rowmill.schemas.fields import Count, Function, Name, NonNegative, Section, as_list, names_a_function, wrong

# The keys that make an episode. The others only limit one.
EPISODE_SOURCES = ("tools", "environment", "mcp", "user_turns_column", "user")


def _names_tools(text: str) -> str:
    if not (text.endswith(".py") or names_a_function(text)):
        raise ValueError("it should name a Python file or a function in one, as in tools.py or tools.py:search")
    return text


def _as_words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _spelt_out(value: Any) -> Any:
    """YAML reads a bare `true` as a boolean, but a process takes only text."""
    return json.dumps(value) if isinstance(value, bool) else value


Word = Annotated[str, BeforeValidator(_spelt_out, json_schema_input_type=str | float | bool)]
ToolReferences = Annotated[
    tuple[Annotated[str, AfterValidator(_names_tools)], ...],
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
]


class McpServer(Section):
    """A Model Context Protocol server that speaks over its standard input and output."""

    command: Annotated[
        tuple[Word, ...], Field(min_length=1), BeforeValidator(_as_words, json_schema_input_type=str | list[Word])
    ]
    """The program and its arguments, as in `[python, server.py]`. `python` is the one that runs rowmill."""
    cwd: Name | None = None
    """The folder in which the server starts. By default that of the job file."""
    env: dict[Name, Word] = Field(default_factory=dict, repr=False)
    """Environment variables for the server, beside a few such as `PATH`. They are not stored with the job."""
    shared: bool = False
    """One server for all episodes of a worker, in place of one for each. Only for a server that keeps no state."""

    @property
    def reference(self) -> str:
        """The text that stands for the server where FILE:NAME stands for a function."""
        return shlex.join(self.command)


class SimulatedUser(Section):
    """A user whom the job's own model plays."""

    system: Name
    """The user's system message, as sandboxed Jinja over the row: `You are a customer who wants {{ goal }}`."""
    turns: Count = 1
    """The number of messages that the user writes after the row's own."""


class Episode(Section):
    """Tools, an environment or a user. With any of them, `generate` takes several turns."""

    tools: ToolReferences = ()
    """A Python file, whose public functions become tools, or `FILE:NAME` of one function, or a list of such."""
    environment: Function | None = None
    """`FILE:NAME` of a class in TRL's form: `reset(**row)`, public methods as tools, and `get_reward()`."""
    mcp: tuple[McpServer, ...] = ()
    """MCP servers whose tools the model may call. Needs the `mcp` extra."""
    user_turns_column: Name | None = None
    """A column with a list of the user's later messages, as in MT-Bench."""
    user: SimulatedUser | None = None
    """A user whom the job's own model plays."""
    max_turns: Count = 8
    """The most turns that the assistant takes in one episode."""
    timeout: Annotated[NonNegative, Field(gt=0, le=1_000_000)] = 60.0
    """Seconds for one call of a tool, of `reset` or of `get_reward`."""

    @property
    def is_set(self) -> bool:
        return any(getattr(self, key) for key in EPISODE_SOURCES)

    @property
    def has_tools(self) -> bool:
        """Whether the episode runs any of the user's Python or commands."""
        return bool(self.tools or self.environment or self.mcp)

    @field_validator("mcp", mode="before")
    @classmethod
    def _check_list(cls, servers: Any) -> Any:
        if not isinstance(servers, list | tuple):
            raise ValueError("it should be a list, as in mcp: [{command: [python, server.py]}]")
        return servers

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.user and self.user_turns_column:
            raise wrong("user", "the user's turns already come from episode.user_turns_column. Keep one of them")
        if not self.is_set and (limits := list(self.departures())):
            raise wrong(limits[0], f"it limits an episode. Give one of {', '.join(EPISODE_SOURCES)}, or remove it")
        return self
