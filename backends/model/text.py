"""Converts between text and tokens, with the tokenizer that `AutoTokenizer` loads."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rowmill.backends.model import long_texts
from rowmill.backends.model.facts import load_error, quiet_transformers
from rowmill.backends.model.words import WordCache, splits_into_words
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN

# What an incomplete UTF-8 character decodes to.
UNFINISHED = "\ufffd"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
# Finding out whether words can be cached takes a pass over the vocabulary.
_MIN_TEXTS_FOR_WORDS = 100
_ENCODING_METHODS = ("encode", "_encode_plus", "apply_chat_template")


class Tokenizer:
    """Wraps the transformers tokenizer `inner`, with faster paths for batches and long texts that give the same ids."""

    def __init__(self, files: ModelFiles) -> None:
        from transformers import AutoTokenizer

        quiet_transformers()
        try:
            # Whether mistral-common happens to be installed must not decide which tokenizer a folder gets.
            self.inner = AutoTokenizer.from_pretrained(
                files.tokenizer, trust_remote_code=files.trust_remote_code, mistral_format=False
            )
        except Exception as error:
            raise load_error("its tokenizer", error) from None
        self.bos_id: int | None = self.inner.bos_token_id
        self.eos_id: int | None = self.inner.eos_token_id
        self.mask_id: int | None = self.inner.mask_token_id
        # A tokenizer without a limit reports an enormous one.
        self.longest: int | None = self.inner.model_max_length if self.inner.model_max_length < 10**9 else None
        templates = self.inner.chat_template
        self.has_chat_template = bool(templates.get("default") if isinstance(templates, dict) else templates)
        added = self.inner.added_tokens_decoder.items()
        self.special_ids: dict[str, int] = {token.content: id_ for id_, token in added if token.special}
        self._hidden = frozenset(self.special_ids.values())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_compiled", "_words")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        quiet_transformers()
        vars(self).update(state)

    @property
    def is_self_contained(self) -> bool:
        """Whether a pickled copy works on a machine that has neither the model's files nor its code."""
        return self._compiled is not None and type(self.inner).__module__.startswith("transformers.")

    @cached_property
    def vocabulary(self) -> int:
        """One more than the highest token id. Rows of the model's embedding from here up are only padding."""
        return max(self.inner.get_vocab().values()) + 1

    @cached_property
    def _compiled(self) -> Any:
        """The underlying `tokenizers.Tokenizer`. None if there is none, or if the class preprocesses text itself."""
        from transformers import PreTrainedTokenizerFast as Base

        kind = type(self.inner)
        plain = all(getattr(kind, name, None) is getattr(Base, name, None) for name in _ENCODING_METHODS)
        return self.inner.backend_tokenizer if plain and isinstance(self.inner, Base) else None

    @cached_property
    def renders_chats_itself(self) -> bool:
        """Whether the tokenizer's class has its own `apply_chat_template`, as some that come with a model do."""
        from transformers import PreTrainedTokenizerBase

        return type(self.inner).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template

    @cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer adds before and after a text."""
        bare, framed = self.encode("a"), self.inner.encode("a", add_special_tokens=True)
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    @property
    def is_compiled(self) -> bool:
        return hasattr(self.inner, "backend_tokenizer")

    def to_json(self) -> str:
        self.encode("")  # Turns the compiled tokenizer's padding and truncation off.
        return self.inner.backend_tokenizer.to_str()

    def encode(self, text: str) -> list[int]:
        """The text's tokens, without added special tokens."""
        if len(text) <= long_texts.WINDOW_CHARACTERS or self._compiled is None:
            return self.inner.encode(text, add_special_tokens=False)
        return long_texts.encode_in_windows(self.plain_compiled(), text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int, int | None]]]:
        """The tokens as from `encode`, and for each its (start, end, word index) in the text."""
        encoding = self.inner(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoding["input_ids"], [
            (*span, word) for span, word in zip(encoding["offset_mapping"], encoding.word_ids(), strict=True)
        ]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        if self._compiled is None or max(map(len, texts)) > long_texts.WINDOW_CHARACTERS:
            return list(map(self.encode, texts))
        compiled = self.plain_compiled()
        if len(texts) >= _MIN_TEXTS_FOR_WORDS and self._words:
            return self._words.encode_all(texts)
        return [encoding.ids for encoding in compiled.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _words(self) -> WordCache | None:
        return WordCache(self._compiled) if splits_into_words(self._compiled) else None

    def plain_compiled(self) -> Any:
        """The underlying `tokenizers.Tokenizer` with padding and truncation off, or None if it must not be used."""
        self.encode("")
        return self._compiled

    def encode_pair(
        self, first: str, second: str, max_tokens: int | None = None, left: bool = False
    ) -> tuple[list[int], list[int]]:
        """The ids of a pair of texts, and their token types if the model takes any.

        The longer text is truncated until the pair has at most `max_tokens`, on the left if `left`.
        """
        self.inner.truncation_side = "left" if left else "right"
        encoding = self.inner([first], [second], truncation=max_tokens is not None, max_length=max_tokens)
        return encoding["input_ids"][0], encoding.get("token_type_ids", [[]])[0]

    def frame(self, tokens: list[int], ending: bool = True) -> list[int]:
        """Add the tokenizer's own special tokens, but no BOS to tokens that already start with one."""
        before, after = self.added_around
        if before and tokens[:1] == before[:1]:
            before = []
        return before + tokens + (after if ending else [])

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(
            [token for token in tokens if token < FIRST_VIRTUAL_TOKEN],
            skip_special_tokens=False,
            clean_up_tokenization_spaces=False,
        )

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The ids of the added tokens, special or not, by their text."""
        return {token.content: id_ for id_, token in self.inner.added_tokens_decoder.items()}

    @cached_property
    def template_source(self) -> str:
        """The sources of all the tokenizer's chat templates, joined."""
        templates = self.inner.chat_template or ""
        return "\n".join(templates.values()) if isinstance(templates, dict) else templates

    @cached_property
    def response_fields(self) -> dict[str, Any]:
        """The fields that the tokenizer's response template parses from a reply. Empty without one."""
        return (getattr(self.inner, "response_template", None) or {}).get("fields", {})

    def visible(self, tokens: Sequence[int]) -> list[int]:
        """The tokens without special and virtual ones, which are no part of an output's text."""
        return [token for token in tokens if token not in self._hidden and token < FIRST_VIRTUAL_TOKEN]


def load_tokenizer(files: ModelFiles) -> Tokenizer | None:
    return Tokenizer(files) if files.tokenizer else None


class Continuation:
    """An incremental detokeniser: the text that new tokens add to a prompt.

    Tokens are decoded after a few earlier ones, since alone a SentencePiece token would lose its leading space. Tokens
    that end inside a character wait for the rest of it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], with_special: bool = False) -> None:
        self._tokenizer, self._shown = tokenizer, list if with_special else tokenizer.visible
        # The text that no later token can change, in pieces, and its length.
        self._pieces: list[str] = []
        self.settled = 0
        self._waiting: list[int] = []
        self._waiting_text = ""
        self._set_context(tokenizer.visible(prompt[-8 * _LONGEST_CHARACTER :]))

    def __copy__(self) -> "Continuation":
        other = object.__new__(Continuation)
        vars(other).update(vars(self), _pieces=self._pieces.copy(), _waiting=self._waiting.copy())
        return other

    @property
    def text(self) -> str:
        """All the new text. An incomplete last character shows as U+FFFD."""
        return self.text_from(0)

    def text_from(self, start: int) -> str:
        """`text[start:]`, in time proportional to the length of the result."""
        first, before = len(self._pieces), self.settled
        while before > start:
            first -= 1
            before -= len(self._pieces[first])
        return "".join([*self._pieces[first:], self._waiting_text])[start - before :]

    def extend(self, tokens: Sequence[int]) -> None:
        tokens = self._shown(tokens)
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
        """Keep the fewest last tokens that decode to complete characters."""
        for length in range(1, 2 * _LONGEST_CHARACTER + 1):
            self._context = tokens[-length:]
            self._context_text = self._tokenizer.decode(self._context)
            if UNFINISHED not in self._context_text:
                return
        self._context, self._context_text = [], ""
