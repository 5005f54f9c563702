"""Reads a row's prompt, before any model is involved."""

import re
from contextlib import suppress
from typing import Any

import pyarrow as pa

from rowmill.backends.types.prompts import Chat
from rowmill.runner.inputs.columns import header_hint, is_text, nested, require_column
from rowmill.runner.inputs.readers.base import TypedRow
from rowmill.runner.prompts.examples import Examples
from rowmill.runner.prompts.messages import (
    holds_chats,
    read_messages,
    read_tools,
    user_turns,
    with_json_decoded,
    without_padding,
)
from rowmill.runner.prompts.templates import Template
from rowmill.schemas.episodes import Episode
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Prompt

# A key among a row's values, which no column has: the template variables that a line of a batch file sets.
OPTIONS = "\0options"
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
# As in MT-Bench's files, a list of the user's messages under these names begins with the first one.
_WHOLE_TURNS_COLUMNS = ("turns", "prompt")
_ID_COLUMN = re.compile(r"(^|[_ ])(uu|u)?id$|^idx$", re.IGNORECASE)


class PromptSource:
    """Gives a row's text, messages or token ids. `key` is the key of `prompt` in use, and `columns` what it reads."""

    def __init__(
        self, settings: Prompt, template: Template | None, examples: Examples | None, schema: pa.Schema,
        episode: Episode | None = None,
    ) -> None:  # fmt: skip
        self._template, self._examples = template, examples
        # It has lists of the user's messages. As the prompt's column, it gives the first of each.
        self._turns_column = episode.user_turns_column if episode else None
        self._places_examples = bool(template and examples and template.mentions("examples"))
        has_text = any(is_text(field.type) or hasattr(field.type, "value_type") for field in schema)
        if (
            episode
            and episode.environment
            and not (template or has_text or settings.column or settings.messages_column)
        ):
            self._template = template = Template("prompt.template", "", {})  # `reset` gives the whole prompt.
        if template:
            known = schema.append(pa.field("examples", pa.string())) if self._places_examples else schema
            self.key, self._column, self.columns = "template", "", template.columns(known) & set(schema.names)
        else:
            self._choose_column(settings, schema)
        if examples and self.key not in ("template", "column"):
            raise JobError(f"prompt.examples: they are text, and cannot go before prompt.{self.key}. Use a template.")
        if examples and examples.match_column:
            require_column("prompt.examples.match_column", examples.match_column, schema)
            self.columns.add(examples.match_column)
        self._with_json = {field.name: field.type for field in schema if "arrow.json" in str(field.type)}
        self.tools_column = settings.tools_column or None
        if settings.tools_column is None and self.key == "messages_column" and "tools" in schema.names:
            self.tools_column = "tools"
        if self.tools_column:
            require_column("prompt.tools_column", self.tools_column, schema)
            self.columns.add(self.tools_column)

    def read(self, values: dict[str, Any]) -> Any:
        if self._turns_column in self.columns:
            turns = user_turns(values[self._turns_column], self._turns_column)
            values = values | {self._turns_column: turns if self._template else next(iter(turns), "")}
        block = self._examples.block({name: values[name] for name in self.columns}) if self._examples else ""
        prompt = self._read_prompt(values | {"examples": block} if self._places_examples else values)
        prompt = block + prompt if block and not self._places_examples else prompt
        if not (column := self.tools_column):
            return prompt
        tools = read_tools(self._cell(values, column), column, ", or set prompt.tools_column: false")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return Chat.of(messages, {"tools": tools} if tools else {})

    def _cell(self, values: dict[str, Any], column: str) -> Any:
        """A cell with a chat or tools, without what Arrow added to store it."""
        if not isinstance(values, TypedRow):
            return values[column]
        value = without_padding(values[column])
        return with_json_decoded(value, self._with_json[column]) if column in self._with_json else value

    def _choose_column(self, settings: Prompt, schema: pa.Schema) -> None:
        named = [(key, getattr(settings, key)) for key in ("column", "messages_column", "tokens_column")]
        others = pa.schema(field for field in schema if field.name not in (settings.image_column, self._turns_column))
        if self._turns_column in _WHOLE_TURNS_COLUMNS and not {"prompt", *_CHAT_COLUMNS} & set(others.names):
            named.append(("column", self._turns_column))
        self.key, self._column = next((pair for pair in named if pair[1]), None) or _default_source(others)
        kind = require_column(f"prompt.{self.key}", self._column, schema)
        kind = pa.string() if (self.key, self._column) == ("column", self._turns_column) else kind
        if not is_text(kind) and (self.key == "column" or not hasattr(kind, "value_type")):
            raise JobError(
                f"prompt.{self.key}: column {self._column!r} holds {kind}. Text goes in prompt.column, chats in "
                "prompt.messages_column, token ids in prompt.tokens_column, and anything else through prompt.template."
            )
        self.columns = {self._column}
        self._has_integer_type = hasattr(kind, "value_type") and pa.types.is_integer(kind.value_type)

    def _read_prompt(self, values: dict[str, Any]) -> Any:
        if self._template:
            return self._template.render(values)
        value = values[self._column]
        if value is None:
            raise RowError("null_value", f"{self._column} is null.")
        if self.key == "column":
            if not isinstance(value, str):
                raise RowError("bad_value", f"{self._column} is not text. A template would turn it into text.")
            return value
        if self.key == "messages_column":
            messages = read_messages(nested(self._cell(values, self._column)), self._column)
            return Chat.of(messages, values.get(OPTIONS, {}))
        value = nested(value)
        if not (isinstance(value, list) and self._holds_whole_numbers(value, isinstance(values, TypedRow))):
            raise RowError("bad_value", f"{self._column} is not a list of whole numbers.")
        return value

    def _holds_whole_numbers(self, values: list[Any], is_typed: bool) -> bool:
        if not (is_typed and self._has_integer_type):
            return set(map(type, values)) <= {int}
        # Such a column can still hold nulls. Adding up finds them in a sixth of the time.
        with suppress(TypeError):
            return isinstance(sum(values), int)
        return False


def _default_source(schema: pa.Schema) -> tuple[str, str]:
    """The key of `prompt` and the column, for a job that names neither a column nor a template."""
    chats = [field.name for field in schema if holds_chats(field.type)]
    texts = [field.name for field in schema if is_text(field.type)]
    for wanted in ("prompt", *_CHAT_COLUMNS):
        if names := [name for name in schema.names if name.strip().casefold() == wanted]:
            name = wanted if wanted in names else names[0]
            if name in chats or wanted == "messages" or (wanted != "prompt" and (name not in texts or len(texts) > 1)):
                return "messages_column", name
            if wanted == "prompt":
                return "column", name
    if len(chats) == 1 and all(map(_ID_COLUMN.search, texts)):
        return "messages_column", chats[0]
    if set(texts) == {"path", "text"}:  # As a folder of documents gives them.
        return "column", "text"
    if len(texts) != 1:
        raise JobError(
            f"prompt: the input has no column `prompt` or `messages`, and {len(texts)} text columns. Set prompt.column "
            f"or prompt.template; the columns are {', '.join(map(repr, schema.names[:20]))}.{header_hint(schema)}"
        )
    return "column", texts[0]
