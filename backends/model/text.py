"""Text to tokens and back, through the one `AutoTokenizer` path."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from rowmill.backends.model.facts import load_error, quiet_transformers
from rowmill.backends.types.conditions import FIRST_VIRTUAL_TOKEN
from rowmill.backends.types.route import ModelFiles
from rowmill.schemas.errors import JobError

Messages = list[dict[str, Any]]
# What a character that is cut short decodes to.
UNFINISHED = "\ufffd"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_CHAT_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
# transformers lets no function into a chat template, so its `strftime_now` is shadowed by a macro over plain data.
_FROZEN_CLOCK = (
    "{% macro strftime_now(format) %}{% for run in format.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% for piece in run.split('%') %}{% set size = 0 if loop.first else 2 if piece[0] == '-' else 1 %}"
    "{{ frozen_clock[piece[:size]] if size else '' }}{{ piece[size:] }}{% endfor %}{% endfor %}{% endmacro +%}"
)
_CLOCK_CODES = (*"aAbBcdDeFHIjmMpSTuUwWxXyYzZ", *(f"-{code}" for code in "dHIjmMS"))


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        from transformers import AutoTokenizer

        quiet_transformers()
        try:
            self._inner = AutoTokenizer.from_pretrained(files.tokenizer, trust_remote_code=files.trust_remote_code)
        except Exception as error:
            raise load_error("its tokenizer", error) from None
        self.bos_id: int | None = self._inner.bos_token_id
        self.eos_id: int | None = self._inner.eos_token_id
        self.mask_id: int | None = self._inner.mask_token_id
        # Without a limit of its own, it reports an enormous one.
        self.longest: int | None = self._inner.model_max_length if self._inner.model_max_length < 10**9 else None
        self.has_chat_template = bool(self._inner.chat_template)
        added = self._inner.added_tokens_decoder.items()
        self.special_ids: dict[str, int] = {token.content: id_ for id_, token in added if token.special}
        self._hidden = frozenset(self.special_ids.values())

    @cached_property
    def vocabulary(self) -> int:
        """Ids from here up exist only as padding of the model's embedding."""
        return max(self._inner.get_vocab().values()) + 1

    @cached_property
    def _compiled(self) -> Any:
        """The compiled tokenizer within, unless the class does something to a text on the way there."""
        from transformers import PreTrainedTokenizerFast as Base

        kind = type(self._inner)
        plain = all(getattr(kind, name, None) is getattr(Base, name, None) for name in ("encode", "_encode_plus"))
        return self._inner.backend_tokenizer if plain and isinstance(self._inner, Base) else None

    @cached_property
    def _added_around(self) -> tuple[list[int], list[int]]:
        bare, framed = self.encode("a"), self._inner.encode("a", add_special_tokens=True)
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    @property
    def is_compiled(self) -> bool:
        return hasattr(self._inner, "backend_tokenizer")

    def to_json(self) -> str:
        self.encode("")  # Turns the compiled tokenizer's padding and truncation off.
        return self._inner.backend_tokenizer.to_str()

    def encode(self, text: str) -> list[int]:
        """The tokens of the text alone."""
        return self._inner.encode(text, add_special_tokens=False)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        if self._compiled is None:
            return list(map(self.encode, texts))
        # The first goes the usual way, which also turns the compiled tokenizer's padding and truncation off.
        first = self.encode(texts[0])
        return [first, *(each.ids for each in self._compiled.encode_batch_fast(texts[1:], add_special_tokens=False))]

    def encode_pair(
        self, first: str, second: str, room: int | None = None, left: bool = False
    ) -> tuple[list[int], list[int]]:
        """The ids, and which text each belongs to if the model is told. The longer text is cut to fit `room`."""
        self._inner.truncation_side = "left" if left else "right"
        found = self._inner([first], [second], truncation=room is not None, max_length=room)
        return found["input_ids"][0], found.get("token_type_ids", [[]])[0]

    def frame(self, tokens: list[int], ending: bool = True) -> list[int]:
        """Add the tokenizer's own special tokens, but no BOS to tokens that already start with one."""
        before, after = self._added_around
        if before and tokens[:1] == before[:1]:
            before = []
        return before + tokens + (after if ending else [])

    def encode_chat(self, messages: Messages, options: dict[str, Any], clock: datetime) -> list[int]:
        """A chat that ends with the assistant is continued; any other is answered.

        Text that spells a control token stays text, so that a row cannot end its turn and forge another.
        """
        continued = messages[-1]["role"] == "assistant"
        defaults = {"add_generation_prompt": not continued, "continue_final_message": continued}
        arguments = defaults | {"sanitize_control_tokens": True} | options | {"tokenize": True, "return_dict": False}
        template = self._inner.get_chat_template(tools=options.get("tools"))
        if "strftime_now" in template:
            fields = {code: clock.strftime(f"%{code}") for code in _CLOCK_CODES}
            arguments |= {"chat_template": _FROZEN_CLOCK + template, "frozen_clock": fields}
        return self._inner.apply_chat_template(messages, **arguments)

    def check_chat_options(self, options: dict[str, Any]) -> None:
        """A chat template silently ignores variables that it does not know."""
        known = {*re.findall(r"\w+", str(self._inner.chat_template)), *_CHAT_ARGUMENTS}
        for name in options:
            if name not in known:
                raise JobError(
                    f"prompt.chat_options.{name}: the model's chat template has no such variable. Remove it."
                )

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(
            [token for token in tokens if token < FIRST_VIRTUAL_TOKEN],
            skip_special_tokens=False,
            clean_up_tokenization_spaces=False,
        )

    def visible(self, tokens: Sequence[int]) -> list[int]:
        """Without the special tokens, which are no part of an output's text."""
        return [token for token in tokens if token not in self._hidden and token < FIRST_VIRTUAL_TOKEN]


class Continuation:
    """The text that new tokens add to a prompt.

    Tokens are decoded after a few earlier ones: alone, a SentencePiece token would lose its leading space. Tokens
    that end inside a character wait for the rest of it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # The text that no later token can change, in pieces, and its length.
        self._pieces: list[str] = []
        self.settled = 0
        self._waiting: list[int] = []
        self._waiting_text = ""
        self._set_context(tokenizer.visible(prompt[-8 * _LONGEST_CHARACTER :]))

    @property
    def text(self) -> str:
        """A character that is cut short shows as U+FFFD."""
        return self.text_from(0)

    def text_from(self, start: int) -> str:
        """Takes as long as the text that it returns."""
        first, before = len(self._pieces), self.settled
        while before > start:
            first -= 1
            before -= len(self._pieces[first])
        return "".join([*self._pieces[first:], self._waiting_text])[start - before :]

    def extend(self, tokens: Sequence[int]) -> None:
        tokens = self._tokenizer.visible(tokens)
        # Some decoders give up on a whole run of byte tokens if one is bad, so trouble is taken token by token.
        if len(tokens) > 1 and UNFINISHED in self._decode(self._waiting + tokens):
            for token in tokens:
                self.extend([token])
            return
        self._waiting += tokens
        self._waiting_text = self._decode(self._waiting)
        if not self._waiting_text.endswith(UNFINISHED):
            self._pieces.append(self._waiting_text)
            self.settled += len(self._waiting_text)
            self._set_context(self._context + self._waiting)
            self._waiting, self._waiting_text = [], ""

    def _decode(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._tokenizer.decode(tokens)

    def _set_context(self, tokens: list[int]) -> None:
        """The fewest last tokens that are whole characters."""
        for length in range(1, 2 * _LONGEST_CHARACTER + 1):
            self._context = tokens[-length:]
            self._context_text = self._tokenizer.decode(self._context)
            if UNFINISHED not in self._context_text:
                return
        self._context, self._context_text = [], ""
