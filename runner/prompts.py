"""From a row's values to the tokens that the model sees."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow as pa

from rowmill.backends.text import Messages, Tokenizer
from rowmill.runner.columns import is_text, nested, require_column
from rowmill.runner.templates import Template
from rowmill.runner.truncation import cut_chat, cut_tokens
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.job import Job, Prompt
from rowmill.schemas.layers import read_text


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    truncated: int = 0


def load_template(job: Job) -> Template | None:
    if job.prompt.template_file:
        return Template("prompt.template_file", read_text(job.prompt.template_file).removesuffix("\n"), job.params)
    return Template("prompt.template", job.prompt.template, job.params) if job.prompt.template else None


class PromptSource:
    """Where a row's prompt comes from. Knows nothing of the model."""

    def __init__(self, settings: Prompt, template: Template | None, schema: pa.Schema) -> None:
        self._template = template
        if template:
            self.key, self._column, self.columns = "template", "", template.columns(schema)
            return
        given = [(key, getattr(settings, key)) for key in ("column", "messages_column", "tokens_column")]
        self.key, self._column = next((pair for pair in given if pair[1]), None) or _default_source(schema)
        kind = require_column(f"prompt.{self.key}", self._column, schema)
        if not is_text(kind) and (self.key == "column" or not hasattr(kind, "value_type")):
            raise JobError(
                f"prompt.{self.key}: column {self._column!r} holds {kind}. Text goes in prompt.column, chats in "
                "prompt.messages_column, token ids in prompt.tokens_column, and anything else through prompt.template."
            )
        self.columns = {self._column}

    def read(self, values: dict[str, Any]) -> Any:
        """Text, messages or token ids."""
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
        if not isinstance(value, list) or not all(type(token) is int for token in value):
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


class Prompter:
    def __init__(
        self, settings: Prompt, source: PromptSource, tokenizer: Tokenizer | None, vocabulary: int, clock: datetime
    ) -> None:
        self._settings, self.source, self._vocabulary, self._clock = settings, source, vocabulary, clock
        self.tokenizer = tokenizer
        templated = tokenizer is not None and tokenizer.has_chat_template
        automatic = source.key == "messages_column" or (templated and source.key != "tokens_column")
        self.chat = automatic if settings.chat == "auto" else settings.chat
        self._add_special = not self.chat if settings.add_special_tokens == "auto" else settings.add_special_tokens
        self._check(templated)

    def tokens(self, values: dict[str, Any], room: int | None) -> Tokens:
        """The row's prompt, in at most `room` tokens."""
        prompt = self.source.read(values)
        if self.source.key == "tokens_column":
            if outside := [token for token in prompt if not 0 <= token < self._vocabulary]:
                raise RowError("bad_value", f"token id {outside[0]} is not below the vocabulary's {self._vocabulary}.")
            body = ids = prompt
        elif self.chat:
            prompt = self._conversation(prompt)
            body = ids = self._encode_chat(prompt)
        else:
            body = self._tokenizer.encode(prompt)
            ids = self._frame(body)
        if not ids:
            raise RowError("empty_prompt", "the prompt has no tokens, so there is nothing to continue.")
        if room is None or len(ids) <= room:
            return Tokens(ids)
        overflow, cut = self._settings.overflow, None
        if overflow.startswith("truncate"):
            left = overflow == "truncate_left"
            cut = (
                cut_chat(prompt, room, left, self._encode_chat)
                if self.chat
                else cut_tokens(body, room, left, self._frame)
            )
        if not cut:
            fix = "Lower max_new_tokens" if overflow.startswith("truncate") else "Set prompt.overflow to truncate it"
            raise RowError("prompt_too_long", f"the prompt has {len(ids)} tokens, and there is room for {room}. {fix}.")
        return Tokens(cut, len(ids) - len(cut))

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self.tokenizer is not None
        return self.tokenizer

    def _frame(self, tokens: list[int]) -> list[int]:
        return self._tokenizer.frame(tokens) if self._add_special and self.source.key != "tokens_column" else tokens

    def _conversation(self, prompt: str | Messages) -> Messages:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._settings.system is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._settings.system}, *messages]
        return messages

    def _encode_chat(self, messages: Messages) -> list[int]:
        try:
            tokens = self._tokenizer.encode_chat(messages, self._settings.chat_options, self._clock)
        except Exception as error:
            raise RowError("bad_messages", f"the model's chat template refused them: {describe(error)}.") from None
        return self._frame(tokens)

    def _check(self, templated: bool) -> None:
        settings, source = self._settings, self.source.key
        if source == "tokens_column":
            if settings.chat is True or settings.add_special_tokens is True:
                key = "chat" if settings.chat is True else "add_special_tokens"
                raise JobError(f"prompt.{key}: the ids of prompt.tokens_column are used as they are. Remove the key.")
        elif self.tokenizer is None:
            raise JobError("model.uri: it has no tokenizer. Set model.tokenizer, or give ids in prompt.tokens_column.")
        if source == "messages_column" and not self.chat:
            raise JobError("prompt.chat: messages need the chat template. Remove the key, or use prompt.template.")
        if self.chat and not templated:
            key = "chat" if settings.chat is True else "messages_column"
            raise JobError(f"prompt.{key}: the model has no chat template. Use a chat model, or prompt.template.")
        if not self.chat and (settings.system is not None or settings.chat_options):
            raise JobError(
                f"prompt.{'chat_options' if settings.chat_options else 'system'}: it needs a chat, and this job's "
                "prompts are plain. Put the text into prompt.template, or use a chat model with prompt.chat: true."
            )
        if self.chat and source != "messages_column":
            self._check_chat_template()
        if settings.chat_options:
            self._tokenizer.check_chat_options(settings.chat_options)

    def _check_chat_template(self) -> None:
        try:
            self._encode_chat(self._conversation("Hello"))
        except RowError as error:
            raise JobError(f"prompt: {error.args[1]} Check prompt.system and prompt.chat_options.") from None
