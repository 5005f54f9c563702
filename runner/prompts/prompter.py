"""From a row's values to the tokens that the model sees."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.calls.detection import call_format
from rowmill.backends.model.calls.formats import CallFormat
from rowmill.backends.model.chat import ChatEncoder
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.model.thought_markers import confirmed_markers, options_for_answering
from rowmill.backends.server.protocol import chat_for_server
from rowmill.backends.types.prompts import Chat, Messages, image_parts, is_continued, options_of
from rowmill.backends.types.requests import Content, Thinking, packed_ids
from rowmill.runner.notices import Note
from rowmill.runner.prompts.conditioning import Condition
from rowmill.runner.prompts.prompt_images import PromptImages
from rowmill.runner.prompts.source import PromptSource
from rowmill.runner.prompts.tools import in_openais_form, job_tools
from rowmill.runner.prompts.truncation import cut_chat, cut_tokens
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.job import Job, Prompt

# Among a row's values: that its chat offers no tools.
WITHOUT_TOOLS = "\0without tools"


def _handle(content: Any) -> str | int:
    return content if isinstance(content, str) else id(content)


def is_chat(job: Job, source: str, has_template: bool, model_wants_chat: bool = False) -> bool:
    """Whether prompts go through the chat template. `source` is the key of `prompt` that they come from."""
    if job.prompt.chat != "auto":
        return bool(job.prompt.chat)
    converses = job.task.kind == "generate" or job.prompt.image_column or job.task.continuation_tokens_column
    return source == "messages_column" or bool(
        has_template and source != "tokens_column" and (converses or model_wants_chat)
    )


class Prompter:
    """Without `ending`, what a tokenizer appends to a whole text is left off, because more text follows."""

    def __init__(
        self,
        job: Job,
        source: PromptSource,
        tokenizer: Tokenizer | None,
        facts: ModelFacts,
        clock: datetime,
        images: PromptImages | None = None,
    ) -> None:
        self._job, self._settings, settings = job, job.prompt, job.prompt
        # A back end that takes text is taken to have a chat template.
        self.tokenises = capabilities_of(job).takes_tokens
        self.source, self.tokenizer, self._facts, self._clock = source, tokenizer, facts, clock
        templated = not self.tokenises or (tokenizer is not None and tokenizer.has_chat_template)
        # A processor may have a template of its own, which knows of images.
        self.images, self._image_template = images, images and images.processor.chat_template
        self._only_image_template, templated = not templated, templated or bool(self._image_template)
        # sentence-transformers says how its own models are prompted.
        sentence = facts.sentence if job.task.kind in ("classify", "embed") else None
        own_options = sentence.chat_options if sentence else None
        self.chat = is_chat(job, source.key, templated, own_options is not None)
        self._add_special = not self.chat if settings.add_special_tokens == "auto" else settings.add_special_tokens
        cuts = settings.overflow == "auto" and job.task.kind in ("classify", "embed")
        self.overflow = "truncate_right" if cuts else settings.overflow
        self._rewrite: Callable[[str], str] = sentence.rewrite if sentence and job.task.kind == "embed" else str
        self._system, self._chat_options = settings.system, (own_options or {}) | settings.chat_options
        if sentence and own_options is not None and settings.system is None:
            self._system = sentence.prefix or None
        # A placeholder is a control token that the row must be able to write.
        if job.conditioning and job.conditioning.placeholder is not None:
            self._chat_options = {"sanitize_control_tokens": False} | settings.chat_options
        self._tools = {"tools": tools} if (tools := job_tools(job)) else {}
        # Of the rows that were seen ahead: each with its prompt, by its id; the prompts' tokens, by text or by id.
        self._read: dict[int, tuple[dict[str, Any], Any]] = {}
        self._encoded: dict[str | int, list[int]] = {}
        self._check(templated)

    def for_cells(self, key: str) -> "Prompter":
        """One that reads the value `cell` as `prompt.<key>` would read a column."""
        chats, embeds = key == "messages_column", key == "column" and self._job.task.kind == "embed"
        own = {"system", "chat_options", "tools"} if chats else set()
        kept = self._settings.model_dump(
            include={"overflow", "max_tokens", *own, *(["add_special_tokens"] if key == "column" else [])}
        )
        prompt = Prompt.model_validate(kept | {key: "cell", "chat": chats or (embeds and self.chat)})
        source = PromptSource(prompt, None, None, pa.schema({"cell": pa.string()}))
        job = self._job.model_copy(update={"prompt": prompt})
        return Prompter(job, source, self.tokenizer, self._facts, self._clock, self.images)

    def content(self, values: dict[str, Any]) -> Content:
        """The row's prompt as a server takes it."""
        if not (content := self.read(values)):
            raise RowError("empty_prompt", "the prompt is empty, so there is nothing to continue.")
        return content

    def read(self, values: dict[str, Any]) -> Any:
        """Text, token ids, or a chat that is fitted to its template."""
        if found := self._read.get(id(values)):
            return found[1]
        return self._conversation(self.source.read(values), values) if self.chat else self.source.read(values)

    @cached_property
    def markers(self) -> Thinking | None:
        """Those of a thought, where the model's template confirms them."""
        return confirmed_markers(self.tokenizer, self._chat_encoder) if self.tokenizer else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        return call_format(self.tokenizer, self._chat_encoder) if self.tokenizer else None

    def before_answer(self, content: Any, answers: list[str]) -> Any:
        """A prompt that ends where one of these answers can begin, and not where the model would think."""
        if not (self.chat and self.markers) or is_continued(content):
            return content
        if any(self.markers.end in answer for answer in answers):
            return content  # It brings its own thought.
        return Chat.of(content, self._answering_options | content.options) if self._answering_options else content

    @cached_property
    def _answering_options(self) -> dict[str, Any]:
        assert self.markers is not None
        return options_for_answering(self.markers, self._chat_encoder, self._chat_options)

    def within_limit(self, room: int | None) -> int | None:
        """The room that a prompt has in the model, or `prompt.max_tokens` if that is less. None: any."""
        return min((each for each in (room, self._settings.max_tokens) if each is not None), default=None)

    def image_condition(self, values: dict[str, Any]) -> Condition:
        """The row's images. A chat has their tokens within it already."""
        assert self.images is not None
        if self.chat:
            return Condition(values=self.images.conditions(image_parts(self.read(values))))
        parts, tokenizer = self.images.parts_in_column(values), self.text_tokenizer
        tokens = tokenizer.encode(self.images.expand(parts, self.images.processor.placeholders(len(parts))))
        virtual = self.images.made_virtual(parts, tokens)
        return Condition(values=self.images.conditions(parts), images=virtual, bos=tokenizer.bos_id)

    def notes(self, values: dict[str, Any]) -> tuple[Note, ...]:
        return self.read(values).notes if self.chat and self.tokenises else ()

    def unread_options(self, names: list[str]) -> list[str]:
        return self._chat_encoder.unread(names) if names and self.tokenises else []

    def encode_ahead(self, rows: list[dict[str, Any]]) -> None:
        """The tokenizer is several times as fast on many texts at once."""
        self._read, self._encoded = {}, {}
        if self.images:
            self.images.look_ahead(rows)
        for values in rows if self.tokenises and self.source.key != "tokens_column" else ():
            with suppress(RowError):
                self._read[id(values)] = values, self.read(values)
        contents = [content for _, content in self._read.values()]
        if contents and self.chat:
            contents = [chat for chat in contents if not image_parts(chat)] if self.images else contents
            found = self._chat_encoder.encode_many(contents)
            self._encoded = {_handle(contents[at]): ids for at, ids in found.items()}
        elif contents:
            encoded = self.text_tokenizer.encode_all(list(map(self._rewrite, contents)))
            self._encoded = dict(zip(contents, encoded, strict=True))

    def tokens(self, values: dict[str, Any], room: int | None) -> tuple[list[int], int]:
        """The row's prompt in at most `room` tokens, and how many were cut off."""
        content, room = self.read(values), self.within_limit(room)
        if not (ids := self.encode(content)):
            raise RowError("empty_prompt", "the prompt has no tokens, so there is nothing to continue.")
        kept = ids if room is None or len(ids) <= room else self.shorten(content, room)
        return kept, len(ids) - len(kept)

    def encode(self, content: Any, ending: bool = True) -> list[int]:
        if not self.chat:
            return self._frame(self._body(content), ending)
        ahead = self._encoded.get(_handle(content))
        return self._frame(ahead) if ahead else self._encode_chat(content)

    def shorten(self, content: Any, room: int, ending: bool = True) -> list[int]:
        """For a prompt that is longer than `room`."""
        cut, truncates, left = None, self.overflow.startswith("truncate"), self.overflow == "truncate_left"
        if truncates and self.chat:
            cut = cut_chat(
                content, room, left, lambda turns: self._encode_chat(self._fit(Chat.of(turns, content.options)))
            )
        elif truncates:
            cut = cut_tokens(self._body(content), room, left, lambda tokens: self._frame(tokens, ending))
        if not cut:
            fix = "Shorten what must follow it" if truncates else "Set prompt.overflow to truncate it"
            length = len(self.encode(content, ending))
            raise RowError(
                "prompt_too_long", f"the prompt has {length} tokens, and there is room for {max(0, room)}. {fix}."
            )
        return cut

    @property
    def text_tokenizer(self) -> Tokenizer:
        """Where a check has shown that there is one."""
        assert self.tokenizer is not None
        return self.tokenizer

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        if self._only_image_template:
            return self._image_encoder
        return ChatEncoder(self.text_tokenizer, self._chat_options, self._clock, self._facts.vocabulary)

    @cached_property
    def _image_encoder(self) -> ChatEncoder:
        own = {"chat_template": self._image_template} if isinstance(self._image_template, str) else {}
        return ChatEncoder(self.text_tokenizer, own | self._chat_options, self._clock, self._facts.vocabulary)

    def _body(self, content: Any) -> list[int]:
        if self.source.key != "tokens_column":
            return self._encoded.get(content) or self.text_tokenizer.encode(self._rewrite(content))
        with suppress(OverflowError):
            if np.asarray(packed_ids(content)).max(initial=0) < self._facts.vocabulary:
                return content
        outside = next(token for token in content if not 0 <= token < self._facts.vocabulary)
        problem = "is negative" if outside < 0 else f"is not below the vocabulary's {self._facts.vocabulary}"
        raise RowError("bad_value", f"token id {outside} {problem}.")

    def _frame(self, tokens: list[int], ending: bool = True) -> list[int]:
        framed = self._add_special and self.source.key != "tokens_column"
        return self.text_tokenizer.frame(tokens, ending) if framed else tokens

    def _conversation(self, prompt: str | Messages, values: dict[str, Any]) -> Chat:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.images:
            messages = self.images.attach(messages, values)
        elif messages is prompt and image_parts(messages):
            whose = "this model takes none" if self.tokenises else "none is sent to a server"
            raise RowError("bad_messages", f"the chat has an image part, and {whose}. Remove it.")
        if self._system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self._system}, *messages]
        options = self._tools | options_of(prompt)
        if WITHOUT_TOOLS in values:
            options.pop("tools", None)
        elif "tools" in options:
            options["tools"] = list(map(in_openais_form, options["tools"]))
        return self._fit(Chat.of(messages, options))

    def _fit(self, chat: Chat) -> Chat:
        if self.images and image_parts(chat):
            return self._image_encoder.fit(chat)
        return self._chat_encoder.fit(chat) if self.tokenises else chat_for_server(chat)

    def _encode_chat(self, messages: Messages) -> list[int]:
        try:
            if (images := self.images) and (parts := image_parts(messages)):
                tokens = images.made_virtual(parts, self._image_encoder.encode(messages, partial(images.expand, parts)))
            else:
                tokens = self._chat_encoder.encode(messages)
        except (JobError, RowError):
            raise
        except Exception as error:
            raise RowError("bad_messages", f"the model's chat template refused them: {describe(error)}.") from None
        return self._frame(tokens)

    def _check(self, templated: bool) -> None:
        settings, source = self._settings, self.source.key
        if source == "tokens_column":
            if settings.chat is True or settings.add_special_tokens is True:
                key = "chat" if settings.chat is True else "add_special_tokens"
                raise JobError(f"prompt.{key}: the ids of prompt.tokens_column are used as they are. Remove the key.")
        elif self.tokenizer is None and self.tokenises:
            raise JobError("model.uri: it has no tokenizer. Set model.tokenizer, or give ids in prompt.tokens_column.")
        if source == "messages_column" and not self.chat:
            raise JobError("prompt.chat: messages need the chat template. Remove the key, or use prompt.template.")
        if self.chat and not templated:
            key = "chat" if settings.chat is True else "messages_column"
            raise JobError(f"prompt.{key}: the model has no chat template. Use a chat model, or prompt.template.")
        given = [key for key in ("chat_options", "tools", "tools_column") if getattr(settings, key)]
        if not self.chat and (given := given + (["system"] if settings.system is not None else [])):
            raise JobError(
                f"prompt.{given[0]}: it needs a chat, and this job's prompts are plain. "
                "Put the text into prompt.template, or use a chat model with prompt.chat: true."
            )
        if not self.tokenises:
            if self.chat and self._job.task.kind == "embed":
                raise JobError("prompt: a server embeds plain text, not chats. Use prompt.column or prompt.template.")
            return
        if self.chat and source != "messages_column":
            self._check_chat_template()
        elif self.chat and self._tools:
            self._check_nothing_is_dropped()
        for name in self._chat_encoder.unread(settings.chat_options) if settings.chat_options else ():
            raise JobError(f"prompt.chat_options.{name}: the model's chat template has no such variable. Remove it.")

    def _check_chat_template(self) -> None:
        chat = self._check_nothing_is_dropped()
        try:
            self._encode_chat(chat)
        except RowError as error:
            raise JobError(
                f"prompt: {error.args[1]} Check prompt.system, prompt.tools and prompt.chat_options."
            ) from None

    def _check_nothing_is_dropped(self) -> Chat:
        """Returns the chat that it tried."""
        try:
            return self._conversation("Hello", {})
        except RowError as error:
            raise JobError(f"prompt{'.tools' * (error.args[0] == 'bad_tools')}: {error.args[1]}") from None
