"""From a row's values to its prompt: text, messages or token ids. Knows nothing of the model."""

from typing import Any

import pyarrow as pa

from rowmill.backends.model.chat import Messages
from rowmill.runner.inputs.columns import is_text, nested, require_column
from rowmill.runner.prompts.examples import Examples
from rowmill.runner.prompts.templates import Template
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Prompt


class PromptSource:
    def __init__(
        self, settings: Prompt, template: Template | None, examples: Examples | None, schema: pa.Schema
    ) -> None:
        self._template, self._examples = template, examples
        self._places_examples = bool(template and examples and template.mentions("examples"))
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

    def read(self, values: dict[str, Any]) -> Any:
        if not self._examples:
            return self._read_own(values)
        block = self._examples.block({name: values[name] for name in self.columns})
        return self._read_own(values | {"examples": block}) if self._places_examples else block + self._read_own(values)

    def _choose_column(self, settings: Prompt, schema: pa.Schema) -> None:
        given = [(key, getattr(settings, key)) for key in ("column", "messages_column", "tokens_column")]
        self.key, self._column = next((pair for pair in given if pair[1]), None) or _default_source(schema)
        kind = require_column(f"prompt.{self.key}", self._column, schema)
        if not is_text(kind) and (self.key == "column" or not hasattr(kind, "value_type")):
            raise JobError(
                f"prompt.{self.key}: column {self._column!r} holds {kind}. Text goes in prompt.column, chats in "
                "prompt.messages_column, token ids in prompt.tokens_column, and anything else through prompt.template."
            )
        self.columns = {self._column}

    def _read_own(self, values: dict[str, Any]) -> Any:
        if self._template:
            return self._template.render(values)
        value = values[self._column]
        if value is None:
            raise RowError("null_value", f"{self._column} is null.")
        if self.key == "column":
            if not isinstance(value, str):
                raise RowError("bad_value", f"{self._column} is not text. A template would turn it into text.")
            return value
        value = nested(value)
        if self.key == "messages_column":
            return _messages(value, self._column)
        if not isinstance(value, list) or not set(map(type, value)) <= {int}:
            raise RowError("bad_value", f"{self._column} is not a list of whole numbers.")
        return value


def _default_source(schema: pa.Schema) -> tuple[str, str]:
    for key, wanted in (("column", "prompt"), ("messages_column", "messages")):
        if names := [name for name in schema.names if name.strip().casefold() == wanted]:
            return key, wanted if wanted in names else names[0]
    texts = [field.name for field in schema if is_text(field.type)]
    if len(texts) != 1:
        raise JobError(
            f"prompt: the input has no column `prompt` or `messages`, and {len(texts)} text columns. "
            f"Set prompt.column or prompt.template; the columns are {', '.join(map(repr, schema.names[:20]))}."
        )
    return "column", texts[0]


def _messages(value: Any, column: str) -> Messages:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise RowError("bad_messages", f"{column} is not a list of messages, each with a role and a content.")
    messages = []
    for index, item in enumerate(value):
        # Parquet gives every message the fields of all the others, as nulls.
        message = {name: field for name, field in item.items() if field is not None}
        content = message.get("content", "" if message.get("tool_calls") else None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(message.get("role"), str) or not isinstance(content, str):
            raise RowError("bad_messages", f"{column}[{index}] needs a role and a content, both text.")
        messages.append(message | {"content": content})
    return messages
