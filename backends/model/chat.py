"""Chats to tokens, through the model's chat template."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any

from rowmill.backends.model import long_texts
from rowmill.backends.model.chat_style import ChatStyle
from rowmill.backends.model.chat_template import BoundedChatTemplate
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.prompts import Chat, Messages, is_continued, options_of
from rowmill.schemas.errors import JobError

# Among a chat's options: text that follows all that the template writes. No variable has this name.
ENDING = "\0ending"
_CHAT_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
# transformers lets no function into a chat template, so its `strftime_now` is shadowed by a macro over plain data.
_FROZEN_CLOCK = (
    "{% macro strftime_now(format) %}{% for run in format.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% for piece in run.split('%') %}{% set size = 0 if loop.first else 2 if piece[0] == '-' else 1 %}"
    "{{ frozen_clock[piece[:size]] if size else '' }}{{ piece[size:] }}{% endfor %}{% endfor %}{% endmacro +%}"
)
_AS_TEXT = {"tokenize": False, "sanitize_control_tokens": False}
_CLOCK_CODES = (*"aAbBcdDeFHIjmMpSTuUwWxXyYzZ", *(f"-{code}" for code in "dHIjmMS"))
# A thought's markers belong to a turn's text, though a template may write them too.
_THOUGHT_MARKER = re.compile("think|thought|reason", re.IGNORECASE)
_PLAIN_TURNS = [{"role": role, "content": "Hello"} for role in ("system", "user", "assistant", "user")]
_QUESTION = {"role": "user", "content": "739100000"}


def _ended(rewrite: Callable[[str], str], ending: str, text: str) -> str:
    return rewrite(text) + ending


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any], clock: datetime, vocabulary: int) -> None:
        """`options` are the template's variables, and `clock` is what it takes for the present time."""
        self._tokenizer, self._inner, self._options, self._clock = tokenizer, tokenizer.inner, options, clock
        self._is_plain = tokenizer.plain_compiled() is not None
        self._vocabulary = vocabulary
        self._styles: dict[bool, ChatStyle] = {}
        self._bounded = lru_cache(BoundedChatTemplate)
        # transformers would guard every added token that the template spells anywhere, and has no setting for fewer.
        self._inner._get_control_tokens = lambda _: self._control_tokens

    def fit(self, chat: Chat) -> Chat:
        """Raises RowError if the template would leave out its tools or some of its text."""
        return self._style(chat.options).fit(chat)

    def encode(self, messages: Messages, rewrite: Callable[[str], str] = str) -> list[int]:
        """A chat that ends with the assistant is continued; any other is answered.

        Text that spells a control token stays text, so that a row cannot end its turn and forge another. `rewrite`
        gets the rendered text.
        """
        if self._needs_no_guard([messages, self._options, options_of(messages) | {ENDING: ""}]):
            return self._tokenizer.encode(rewrite(self._text(messages)))
        arguments = self._arguments(is_continued(messages), options_of(messages), rewrite)
        return self._inner.apply_chat_template(messages, **arguments)

    def encode_many(self, chats: list[Messages]) -> dict[int, list[int]]:
        """By position, what `encode` would give for those that can be encoded together."""
        found: dict[int, list[int]] = {}
        plain = [at for at, chat in enumerate(chats) if not options_of(chat) and self._needs_no_guard(chat)]
        for continued in (False, True) if self._needs_no_guard(self._options) else ():
            own = {at: chats[at] for at in plain if is_continued(chats[at]) == continued}
            if texts := self._render(own, self._arguments(continued, {}) | _AS_TEXT):
                found |= zip(texts, self._encode_alike(list(texts.values())), strict=True)
        return found

    def sample(self, messages: Messages, **options: Any) -> str:
        """The text of a chat that only serves to try the template. Empty if the template refuses it."""
        last = {"add_generation_prompt": messages[-1]["role"] != "assistant", "continue_final_message": False}
        try:
            return self._text(self._style(options).convert(Chat.of(messages, last | options)))
        except JobError:
            raise
        except Exception:
            return ""

    def sample_chat(self, reply: dict[str, Any]) -> Messages:
        return [_QUESTION, {"role": "assistant"} | reply]

    def sample_prompt(self, **options: Any) -> str:
        return self.sample([_QUESTION], **options)

    def sample_reply(self, reply: dict[str, Any], **options: Any) -> str:
        """What the template writes for a message of the assistant, beyond what the prompt for it has already."""
        prompt, chat = self.sample_prompt(**options), self.sample_chat(reply)
        # Some refuse a turn without text.
        whole = self.sample(chat, **options) or self.sample([chat[0], chat[1] | {"content": "Yes."}], **options)
        prompt, whole = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, whole))
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        # They may part within a tag.
        return whole[len(shared) if shared == prompt else max(0, shared.rfind("<")) :]

    def _style(self, options: dict[str, Any]) -> ChatStyle:
        # A tokenizer may have a second template for chats with tools.
        if (has_tools := "tools" in options) not in self._styles:
            source = self._inner.get_chat_template(self._options.get("chat_template"), options.get("tools"))
            self._styles[has_tools] = ChatStyle(source, self._text)
        return self._styles[has_tools]

    def _text(self, messages: Messages) -> str:
        arguments = self._arguments(is_continued(messages), options_of(messages))
        return self._inner.apply_chat_template(messages, **arguments | _AS_TEXT)

    def _arguments(self, continued: bool, own: dict[str, Any], rewrite: Callable[[str], str] = str) -> dict[str, Any]:
        defaults = {"add_generation_prompt": not continued, "continue_final_message": continued}
        arguments = defaults | {"sanitize_control_tokens": True} | self._options | own
        arguments |= {"tokenize": True, "return_dict": False}
        if ending := str(arguments.pop(ENDING, "")):
            rewrite = partial(_ended, rewrite, ending)
        source = self._inner.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        if "strftime_now" in source:
            source = _FROZEN_CLOCK + source
            arguments["frozen_clock"] = {code: self._clock.strftime(f"%{code}") for code in _CLOCK_CODES}
        return arguments | {"chat_template": self._bounded(source).for_transformers(rewrite)}

    def _render(self, chats: dict[int, Messages], arguments: dict[str, Any]) -> dict[int, str]:
        """Leaves out those that the template refuses."""
        try:
            texts = self._inner.apply_chat_template(list(chats.values()), **arguments) if chats else []
        except JobError:
            raise
        except Exception:
            items = list(chats.items())
            halves = (items[::2], items[1::2]) if len(items) > 1 else ()
            return {at: text for half in halves for at, text in self._render(dict(half), arguments).items()}
        return dict(zip(chats, texts, strict=True))

    def _encode_alike(self, texts: list[str]) -> list[list[int]]:
        """What they share is encoded once, up to a special token: no token reaches across one."""
        shared = os.path.commonprefix([min(texts), max(texts)])[: long_texts.WINDOW_CHARACTERS]  # noqa: RUF071
        start = self._tokenizer.plain_compiled().encode(shared, add_special_tokens=False)
        count = max((at for at, token in enumerate(start.ids) if token in self._dividers), default=0)
        head, cut = start.ids[:count], start.offsets[count][0] if count else 0
        return [head + ids for ids in self._tokenizer.encode_all([text[cut:] for text in texts])]

    @cached_property
    def _dividers(self) -> frozenset[int]:
        added = self._inner.added_tokens_decoder
        if self._inner.split_special_tokens or any(token.lstrip or token.single_word for token in added.values()):
            return frozenset()
        own = {id_ for id_, token in added.items() if token.special and not token.normalized}
        return frozenset(own - {self._inner.unk_token_id})

    def _needs_no_guard(self, value: Any) -> bool:
        """Whether none of its text spells a control token, so that transformers would encode it as it stands."""
        if isinstance(value, str):
            return not self._guarded.search(value)
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return self._is_plain and all(map(self._needs_no_guard, items))
        return True

    @cached_property
    def _control_tokens(self) -> tuple[str, ...]:
        """The special tokens, and the other added ones that frame the turns of a plain chat.

        One that the model has no embedding for controls nothing: it stays a token, and is that row's error.
        """
        framing = " ".join(self._inner.chat_control_tokens or ())
        for turns in (_PLAIN_TURNS, _PLAIN_TURNS[1:]):
            with suppress(Exception):
                framing += self._text(self._style({}).convert(Chat(turns)))
        return tuple(
            token.content
            for id_, token in self._inner.added_tokens_decoder.items()
            if (token.special or (token.content.strip() and token.content in framing))
            and id_ < self._vocabulary
            and not _THOUGHT_MARKER.search(token.content)
        )

    @cached_property
    def _guarded(self) -> re.Pattern[str]:
        """Also finds the private characters with which transformers marks such text."""
        return re.compile("|".join(map(re.escape, ["\U000f0000", "\U000f0001", *self._control_tokens])))

    def unread(self, names: Iterable[str]) -> list[str]:
        """A chat template silently ignores variables that it does not know."""
        return [name for name in names if name not in self._words]

    @cached_property
    def _words(self) -> set[str]:
        return {*re.findall(r"\w+", str(self._inner.chat_template)), *_CHAT_ARGUMENTS}
