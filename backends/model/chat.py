"""Turns chats into prompt tokens, through the model's chat template."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from rowmill.backends.model import long_texts
from rowmill.backends.model.chat_style import ChatStyle
from rowmill.backends.model.chat_template import ChatTemplate
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.prompts import Chat, Messages, is_continued, options_of, text_of
from rowmill.schemas.errors import JobError

# A chat option whose text is appended to the rendered chat. No template variable can have this name.
ENDING = "\0ending"
# A chat option: in tools' replies, every tag that the template writes is text too, such as </tool_response>.
PLAIN_REPLIES = "\0plain replies"
_CHAT_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
# Templates get only plain data, so `strftime_now` is a macro over the fields of the job's frozen time.
_FROZEN_CLOCK = (
    "{% macro strftime_now(format) %}{% for run in format.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% for piece in run.split('%') %}{% set size = 0 if loop.first else 2 if piece[0] == '-' else 1 %}"
    "{{ frozen_clock[piece[:size]] if size else '' }}{{ piece[size:] }}{% endfor %}{% endfor %}{% endmacro +%}"
)
# The private-use characters with which transformers marks a control token that is to be encoded as text.
MARK_START = "\U000f0000"
_MARKS = re.compile(f"[{MARK_START}\U000f0001]")
_CLOCK_CODES = (*"aAbBcdDeFHIjmMpSTuUwWxXyYzZ", *(f"-{code}" for code in "dHIjmMS"))
# Reasoning tags are part of a turn's text and not control tokens, though a template may write them too.
_THOUGHT_MARKER = re.compile("think|thought|reason", re.IGNORECASE)
_PLAIN_TURNS = [{"role": role, "content": "Hello"} for role in ("system", "user", "assistant", "user")]
_QUESTION = {"role": "user", "content": "739100000"}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of these texts that stands at a position."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ChatEncoder:
    """Renders and tokenises chats for one model. Its `sample` methods probe what the template does."""

    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any], clock: datetime, vocabulary: int) -> None:
        """`options` are the template's variables, and `clock` is the time that its `strftime_now` reports."""
        self._tokenizer, self._inner, self._options, self._clock = tokenizer, tokenizer.inner, options, clock
        self._special_tokens = self._inner.special_tokens_map
        self._vocabulary = vocabulary
        self._styles: dict[bool, ChatStyle] = {}
        self._compile = lru_cache(ChatTemplate)

    def fit(self, chat: Chat) -> Chat:
        """The chat in the form that the template takes. Raises RowError if its tools or text would be left out."""
        return self._style(chat.options).fit(chat)

    def encode(self, messages: Messages, rewrite: Callable[[str], str] = str) -> list[int]:
        """The prompt's tokens. A chat that ends with the assistant is continued, and any other is answered.

        Text that spells a control token stays text, so that a row cannot end its turn and forge another. `rewrite` is
        applied to the rendered text before it is tokenised.
        """
        text, is_marked = self.render(messages)
        return self.tokenize(rewrite(text), is_marked)

    def render(self, messages: Messages) -> tuple[str, bool]:
        """The prompt's text, and whether control tokens that the chat spells are marked in it, for `tokenize`."""
        options = self._options | options_of(messages)
        inputs = {name: value for name, value in options.items() if name not in (ENDING, "chat_template")}
        replies = [at for at, message in enumerate(messages) if message["role"] == "tool" and PLAIN_REPLIES in options]
        replies = [at for at in replies if self._tags.search(text_of(messages[at]["content"]))]
        is_spelt = replies or self._spells_control_token([messages, inputs])
        if not (options.get("sanitize_control_tokens", True) and is_spelt):
            return self._render(messages, options), False
        from transformers.utils.chat_template_utils import mark_control_tokens

        marked, inputs = mark_control_tokens([messages, inputs], self._control_tokens)
        for at in replies:
            marked[at]["content"] = mark_control_tokens(messages[at]["content"], self._tags)
        return self._render(marked, options | inputs), True

    def tokenize(self, text: str, is_marked: bool) -> list[int]:
        if not is_marked:
            return self._tokenizer.encode(text)
        return self._inner(text, add_special_tokens=False, sanitize_control_tokens=True)["input_ids"]

    def encode_many(self, chats: list[Messages]) -> dict[int, list[int]]:
        """A faster `encode` for a batch, by position. Chats that are left out must go through `encode`."""
        if self._tokenizer.plain_compiled() is None or self._spells_control_token(self._options):
            return {}
        texts: dict[int, str] = {}
        for index, chat in enumerate(chats):
            if not (options_of(chat) or self._spells_control_token(chat)):
                try:
                    texts[index] = self._render(chat, self._options)
                except JobError:
                    raise
                except Exception:
                    continue  # `encode` reports why the template refuses it.
        return dict(zip(texts, self._encode_alike(list(texts.values())), strict=True)) if texts else {}

    def sample(self, messages: Messages, **options: Any) -> str:
        """Render a chat that only serves to probe the template. Empty if the template refuses it."""
        defaults = {"add_generation_prompt": messages[-1]["role"] != "assistant", "continue_final_message": False}
        try:
            return self._text(self._style(options).convert(Chat.of(messages, defaults | options)))
        except JobError:
            raise
        except Exception:
            return ""

    def sample_chat(self, reply: dict[str, Any]) -> Messages:
        return [_QUESTION, {"role": "assistant"} | reply]

    def sample_prompt(self, **options: Any) -> str:
        return self.sample([_QUESTION], **options)

    def sample_reply(self, reply: dict[str, Any], **options: Any) -> str:
        """The text that the template writes for an assistant's message, after the generation prompt."""
        prompt, chat = self.sample_prompt(**options), self.sample_chat(reply)
        # Some templates refuse a turn without text.
        full_text = self.sample(chat, **options) or self.sample([chat[0], chat[1] | {"content": "Yes."}], **options)
        prompt, full_text = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, full_text))
        shared = os.path.commonprefix([prompt, full_text])  # noqa: RUF071
        # If the two texts diverge inside a tag, the reply starts with that tag.
        return full_text[len(shared) if shared == prompt else max(0, shared.rfind("<")) :]

    def _style(self, options: dict[str, Any]) -> ChatStyle:
        # A tokenizer may have a second template for chats with tools.
        if (has_tools := "tools" in options) not in self._styles:
            source = self._inner.get_chat_template(self._options.get("chat_template"), options.get("tools"))
            self._styles[has_tools] = ChatStyle(source, self._text)
        return self._styles[has_tools]

    def _text(self, messages: Messages) -> str:
        return self._render(messages, self._options | options_of(messages))

    def _render(self, messages: Messages, options: dict[str, Any]) -> str:
        continued = is_continued(messages)
        variables = {"add_generation_prompt": not continued} | options
        continued = variables.pop("continue_final_message", continued)
        ending = str(variables.pop(ENDING, ""))
        variables.pop("sanitize_control_tokens", None)
        variables.pop(PLAIN_REPLIES, None)
        source = self._inner.get_chat_template(variables.pop("chat_template", None), variables.get("tools"))
        if "strftime_now" in source:
            source, variables["frozen_clock"] = _FROZEN_CLOCK + source, self._clock_fields
        if self._tokenizer.renders_chats_itself:
            text = self._inner.apply_chat_template(
                messages, chat_template=source, continue_final_message=continued, tokenize=False, **variables
            )
        else:
            text = self._compile(source).render(messages, self._special_tokens | variables, continued)
        return text if continued else text + ending

    @cached_property
    def _clock_fields(self) -> dict[str, str]:
        return {code: self._clock.strftime(f"%{code}") for code in _CLOCK_CODES}

    def _encode_alike(self, texts: list[str]) -> list[list[int]]:
        """Tokenise texts, and their common prefix only once. It is cut at a special token, which no token spans."""
        shared = os.path.commonprefix([min(texts), max(texts)])[: long_texts.WINDOW_CHARACTERS]  # noqa: RUF071
        start = self._tokenizer.plain_compiled().encode(shared, add_special_tokens=False)
        count = max((index for index, token in enumerate(start.ids) if token in self._dividers), default=0)
        prefix_ids, cut = start.ids[:count], start.offsets[count][0] if count else 0
        return [prefix_ids + ids for ids in self._tokenizer.encode_all([text[cut:] for text in texts])]

    @cached_property
    def _dividers(self) -> frozenset[int]:
        """The special tokens at which a text can be split without changing its tokens."""
        added = self._inner.added_tokens_decoder
        if self._inner.split_special_tokens or any(token.lstrip or token.single_word for token in added.values()):
            return frozenset()
        special = {id_ for id_, token in added.items() if token.special and not token.normalized}
        return frozenset(special - {self._inner.unk_token_id})

    def _spells_control_token(self, value: Any) -> bool:
        """Whether any text within `value` has a control token, or a character that would pass for its mark."""
        if isinstance(value, str):
            return bool(self._control_tokens.search(value) or (not value.isascii() and _MARKS.search(value)))
        if isinstance(value, dict | list | tuple):
            return any(map(self._spells_control_token, value.values() if isinstance(value, dict) else value))
        return False

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the special tokens, and the other added tokens that frame the turns of a plain chat.

        transformers' own choice is every added token that the template mentions, which includes the tags of thoughts
        and tool calls. A token without an embedding controls nothing: it stays a token, and fails its row.
        """
        framing = " ".join(self._inner.chat_control_tokens or ())
        for turns in (_PLAIN_TURNS, _PLAIN_TURNS[1:]):
            with suppress(Exception):
                framing += self._text(self._style({}).convert(Chat(turns)))
        tokens = (
            token.content
            for id_, token in self._inner.added_tokens_decoder.items()
            if (token.special or (token.content.strip() and token.content in framing))
            and id_ < self._vocabulary
            and not _THOUGHT_MARKER.search(token.content)
        )
        return any_of(tokens)

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        """Matches the control tokens, and every other added token that the template mentions."""
        source, special = self._tokenizer.template_source, self._tokenizer.special_ids
        return any_of(
            text
            for text, id_ in self._tokenizer.added_ids.items()
            if id_ < self._vocabulary
            and (text in special or (text.strip() and text in source) or self._control_tokens.fullmatch(text))
        )

    def unread(self, names: Iterable[str]) -> list[str]:
        """The `names` that the chat template never mentions. It would ignore such variables in silence."""
        return [name for name in names if name not in self._words]

    @cached_property
    def _words(self) -> set[str]:
        return {*re.findall(r"\w+", str(self._inner.chat_template)), *_CHAT_ARGUMENTS}
