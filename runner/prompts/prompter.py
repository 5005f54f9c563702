"""Tokenises prompts: applies the chat template, adds special tokens, and truncates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.calls.detection import call_format
from rowmill.backends.model.calls.formats import CallFormat
from rowmill.backends.model.chat import ChatEncoder
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.outputs import end_tokens
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.model.thought_markers import confirmed_markers, options_for_answering
from rowmill.backends.model.turns import TurnEncoder
from rowmill.backends.server.protocol import chat_for_server
from rowmill.backends.types.prompts import Chat, Messages, image_parts, is_continued, options_of, text_of, with_text
from rowmill.backends.types.requests import Content, Thinking, packed_ids
from rowmill.runner.notices import Note
from rowmill.runner.prompts.conditioning import Condition
from rowmill.runner.prompts.images import PromptImages
from rowmill.runner.prompts.messages import in_openais_form, job_tools
from rowmill.runner.prompts.source import PromptSource
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.job import Job, Prompt

# A key among a row's values, which no column has: the row's chat is to offer no tools.
WITHOUT_TOOLS = "\0without tools"


def is_chat(job: Job, source: str, has_template: bool, model_wants_chat: bool = False) -> bool:
    """Whether prompts go through the chat template. `source` is the key of `prompt` that they come from."""
    if job.prompt.chat != "auto":
        return bool(job.prompt.chat)
    converses = job.task.kind == "generate" or job.prompt.image_column or job.task.continuation_tokens_column
    answers = job.task.kind == "choose" and job.hardware.server
    prefers_chat = has_template and bool(converses or answers or model_wants_chat)
    return source == "messages_column" or (prefers_chat and source != "tokens_column")


class Prompter:
    """Turns a row's values into the token ids that one model sees, or into the text or chat that a server gets.

    With `ending=False`, methods leave off the special tokens that end a text, because more text will follow.
    """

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
        # False for a server, which takes text and is assumed to have a chat template.
        self.tokenises = capabilities_of(job).takes_tokens
        self.source, self.tokenizer, self._facts, self._clock = source, tokenizer, facts, clock
        has_template = not self.tokenises or (tokenizer is not None and tokenizer.has_chat_template)
        # A processor may have a template of its own, which knows of images.
        self.images, self._image_template = images, images and images.processor.chat_template
        self._only_image_template, has_template = not has_template, has_template or bool(self._image_template)
        # sentence-transformers says how its own models are prompted.
        sentence = facts.sentence if job.task.kind in ("classify", "embed") else None
        model_options = sentence.chat_options if sentence else None
        self.chat = is_chat(job, source.key, has_template, model_options is not None)
        self.is_plain_text = not self.chat and source.key in ("column", "template")
        self._add_special = not self.chat if settings.add_special_tokens == "auto" else settings.add_special_tokens
        cuts = settings.overflow == "auto" and job.task.kind in ("classify", "embed")
        self.overflow = "truncate_right" if cuts else settings.overflow
        self._rewrite: Callable[[str], str] = sentence.rewrite if sentence and job.task.kind == "embed" else str
        self._system, self._chat_options = settings.system, (model_options or {}) | settings.chat_options
        if sentence and model_options is not None and settings.system is None:
            self._system = sentence.prefix or None
        # A placeholder is a control token that the row must be able to write.
        if job.conditioning and job.conditioning.placeholder is not None:
            self._chat_options = {"sanitize_control_tokens": False} | settings.chat_options
        self._tools = {"tools": tools} if (tools := job_tools(job)) else {}
        # Filled by `encode_ahead`: each row and its prompt by the row's `id`, and tokens by text or by a chat's `id`.
        self._read: dict[int, tuple[dict[str, Any], Any]] = {}
        self._encoded: dict[str | int, list[int]] = {}
        self._turn_encoder = cache(TurnEncoder)
        self._check(has_template)

    def for_cells(self, key: str) -> "Prompter":
        """A prompter for the same model that reads the value `cell`, as `prompt.<key>: cell` would."""
        chats, embeds = key == "messages_column", key == "column" and self._job.task.kind == "embed"
        applicable = {"messages_column": ("system", "chat_options", "tools"), "column": ("add_special_tokens",)}
        kept = self._settings.model_dump(include={"overflow", "max_tokens", *applicable.get(key, ())})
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
        """The row's prompt: text, token ids, or a chat in the form that the template takes."""
        if cached := self._read.get(id(values)):
            return cached[1]
        return self.fit(self.chat_of(values, WITHOUT_TOOLS not in values)) if self.chat else self.source.read(values)

    def chat_of(self, values: dict[str, Any], offers_tools: bool) -> Chat:
        """The row's chat in OpenAI's form, with the job's system message and tools."""
        return self._conversation(self.source.read(values), values, offers_tools)

    @cached_property
    def markers(self) -> Thinking | None:
        """How the model marks a thought, if its chat template confirms that it thinks."""
        return confirmed_markers(self.tokenizer, self._chat_encoder) if self.tokenizer else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        return call_format(self.tokenizer, self._chat_encoder) if self.tokenizer else None

    def before_answer(self, content: Any, answers: list[str]) -> Any:
        """The prompt with thinking switched off, so that an answer can follow directly, unless one has a thought."""
        if not (self.chat and self.markers) or is_continued(content) or any(self.markers.end in a for a in answers):
            return content
        return Chat.of(content, self._answering_options | content.options) if self._answering_options else content

    @cached_property
    def _answering_options(self) -> dict[str, Any]:
        assert self.markers is not None
        return options_for_answering(self.markers, self._chat_encoder, self._chat_options)

    def within_limit(self, room: int | None) -> int | None:
        """The smaller of `room` and `prompt.max_tokens`. None means no limit."""
        return min((limit for limit in (room, self._settings.max_tokens) if limit is not None), default=None)

    def image_condition(self, values: dict[str, Any]) -> Condition:
        """The row's images, and for a plain prompt their tokens. A chat's tokens include those already."""
        assert self.images is not None
        if self.chat:
            return Condition(values=self.images.conditions(image_parts(self.read(values))))
        parts, tokenizer = self.images.parts_in_column(values), self.text_tokenizer
        tokens = tokenizer.encode(self.images.expand(parts, self.images.processor.placeholders(len(parts))))
        virtual = self.images.with_virtual_tokens(parts, tokens)
        return Condition(values=self.images.conditions(parts), images=virtual, bos=tokenizer.bos_id)

    def notes(self, values: dict[str, Any]) -> tuple[Note, ...]:
        return self.read(values).notes if self.chat and self.tokenises else ()

    def unread_options(self, names: list[str]) -> list[str]:
        return self._chat_encoder.unread(names) if names and self.tokenises else []

    def encode_ahead(self, rows: list[dict[str, Any]]) -> None:
        """Tokenise the next rows in one call, which is several times as fast as one by one."""
        self._read, self._encoded = {}, {}
        if self.images:
            self.images.look_ahead(rows)
        for values in rows if self.tokenises and self.source.key != "tokens_column" else ():
            with suppress(RowError):
                self._read[id(values)] = values, self.read(values)
        contents = [content for _, content in self._read.values()]
        if contents and self.chat:
            contents = [chat for chat in contents if not image_parts(chat)] if self.images else contents
            self._encoded = {id(contents[at]): ids for at, ids in self._chat_encoder.encode_many(contents).items()}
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
        ahead = self._encoded.get(id(content))
        return self._frame(ahead) if ahead else self.encode_chat(content)

    def shorten(self, content: Any, room: int, ending: bool = True) -> list[int]:
        """Truncate a prompt that is longer than `room`, keeping its special tokens, or raise RowError."""
        cut, truncates, left = None, self.overflow.startswith("truncate"), self.overflow == "truncate_left"
        if truncates and self.chat:
            cut = self._shorten_chat(content, room, left)
        elif truncates and (keep := room - len(self._frame([], ending))) > 0:
            cut = self._frame(self._body(content)[-keep:] if left else self._body(content)[:keep], ending)
        if not cut:
            fix = "Shorten what must follow it" if truncates else "Set prompt.overflow to truncate it"
            length = len(self.encode(content, ending))
            raise RowError(
                "prompt_too_long", f"the prompt has {length} tokens, and there is room for {max(0, room)}. {fix}."
            )
        return cut

    def _shorten_chat(self, chat: Chat, room: int, left: bool) -> list[int] | None:
        """Keep the system message and as many characters of the turns as fit. None if not one does."""
        system = chat[:1] if chat[0]["role"] in ("system", "developer") else []
        turns = chat[len(system) :]
        # Bisecting on the rendered chat works with any template, whatever it does to a turn.
        fits, too_many, best = 0, sum(len(text_of(turn["content"])) for turn in turns), None
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            tokens = self.encode_chat(self.fit(Chat.of(system + _cut_turns(turns, middle, left), chat.options)))
            if len(tokens) <= room:
                fits, best = middle, tokens
            else:
                too_many = middle
        return best

    @property
    def text_tokenizer(self) -> Tokenizer:
        """The tokenizer, for callers that have checked that there is one."""
        assert self.tokenizer is not None
        return self.tokenizer

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        if self._only_image_template:
            return self._image_encoder
        return ChatEncoder(self.text_tokenizer, self._chat_options, self._clock, self._facts.vocabulary)

    @cached_property
    def _image_encoder(self) -> ChatEncoder:
        template = {"chat_template": self._image_template} if isinstance(self._image_template, str) else {}
        return ChatEncoder(self.text_tokenizer, template | self._chat_options, self._clock, self._facts.vocabulary)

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

    def _conversation(self, prompt: str | Messages, values: dict[str, Any], offers_tools: bool) -> Chat:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.images:
            messages = self.images.attach(messages, values)
        elif messages is prompt and image_parts(messages):
            whose = "this model takes none" if self.tokenises else "none is sent to a server"
            raise RowError("bad_messages", f"the chat has an image part, and {whose}. Remove it.")
        if self._system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self._system}, *messages]
        options = self._tools | options_of(prompt)
        if not offers_tools:
            options.pop("tools", None)
        elif "tools" in options:
            options["tools"] = list(map(in_openais_form, options["tools"]))
        return Chat.of(messages, options)

    def fit(self, chat: Chat) -> Chat:
        """The chat in the form that the template or a server takes."""
        if self.images and image_parts(chat):
            return self._image_encoder.fit(chat)
        return self._chat_encoder.fit(chat) if self.tokenises else chat_for_server(chat)

    def encode_chat(self, messages: Messages) -> list[int]:
        """The tokens of a chat that has been fitted."""
        with self.template_errors():
            if (images := self.images) and (parts := image_parts(messages)):
                expanded = self._image_encoder.encode(messages, partial(images.expand, parts))
                return self._frame(images.with_virtual_tokens(parts, expanded))
            return self._frame(self._chat_encoder.encode(messages))

    @contextmanager
    def template_errors(self) -> Iterator[None]:
        """Make an exception in the chat template the row's error."""
        try:
            yield
        except (JobError, RowError):
            raise
        except Exception as error:
            raise RowError("bad_messages", f"the model's chat template refused them: {describe(error)}.") from None

    def turn_encoder(self, chat: Chat, stop_ids: tuple[int, ...], markers: Thinking | None) -> TurnEncoder:
        """What adds turns to this chat, where replies also end at `stop_ids` and their thoughts have `markers`."""
        encoder = self._image_encoder if self.images and image_parts(chat) else self._chat_encoder
        end_ids = end_tokens(self._facts, self.tokenizer).union(stop_ids)
        return self._turn_encoder(encoder, self.text_tokenizer, end_ids, markers)

    def _check(self, has_template: bool) -> None:
        settings, source = self._settings, self.source.key
        if source == "tokens_column":
            if settings.chat is True or settings.add_special_tokens is True:
                key = "chat" if settings.chat is True else "add_special_tokens"
                raise JobError(f"prompt.{key}: the ids of prompt.tokens_column are used as they are. Remove the key.")
        elif self.tokenizer is None and self.tokenises:
            raise JobError("model.uri: it has no tokenizer. Set model.tokenizer, or give ids in prompt.tokens_column.")
        if source == "messages_column" and not self.chat:
            raise JobError("prompt.chat: messages need the chat template. Remove the key, or use prompt.template.")
        if self.chat and not has_template:
            key = "chat" if settings.chat is True else "messages_column"
            raise JobError(f"prompt.{key}: the model has no chat template. Use a chat model, or prompt.template.")
        keys = [key for key in ("chat_options", "tools", "tools_column") if getattr(settings, key)]
        if not self.chat and (keys := keys + (["system"] if settings.system is not None else [])):
            raise JobError(
                f"prompt.{keys[0]}: it needs a chat, and this job's prompts are plain. "
                "Put the text into prompt.template, or use a chat model with prompt.chat: true."
            )
        if not self.tokenises:
            if self.chat and self._job.task.kind == "embed":
                raise JobError("prompt: a server embeds plain text, not chats. Use prompt.column or prompt.template.")
            return
        if self.chat and (source != "messages_column" or self._tools):
            self._try_chat_template(encode=source != "messages_column")
        for name in self._chat_encoder.unread(settings.chat_options) if settings.chat_options else ():
            raise JobError(f"prompt.chat_options.{name}: the model's chat template has no such variable. Remove it.")

    def _try_chat_template(self, encode: bool) -> None:
        """Refuse a template that drops part of a simple chat, or with `encode`, one that fails on it."""
        try:
            chat = self.fit(self._conversation("Hello", {}, offers_tools=True))
        except RowError as error:
            if error.args[0] == "bad_tools" and self._job.episode.has_tools:
                raise JobError(
                    "episode: the model's chat template leaves out tools. Use a model that calls them."
                ) from None
            raise JobError(f"prompt{'.tools' * (error.args[0] == 'bad_tools')}: {error.args[1]}") from None
        try:
            if encode:
                self.encode_chat(chat)
        except RowError as error:
            fix = "Check prompt.system, prompt.tools and prompt.chat_options."
            raise JobError(f"prompt: {error.args[1]} {fix}") from None


def _cut_turns(turns: Messages, characters: int, left: bool) -> Messages:
    """The first characters of the turns, or with `left` the last ones. A turn that is kept keeps its images."""
    # Templates want a chat to start with the user, and its last role decides between answering and continuing.
    kept, edge_role = [], "user" if left else turns[-1]["role"]
    for turn in reversed(turns) if left else turns:
        text = text_of(turn["content"])
        text = text[max(0, len(text) - characters) :] if left else text[:characters]
        kept.append(with_text(turn, text))
        characters -= len(text)
        if not characters and turn["role"] == edge_role:
            break
    return kept[::-1] if left else kept
