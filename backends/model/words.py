"""Tokenises word by word from a cache, which is several times as fast as the tokenizer on text with spaces."""

import json
import re
from functools import reduce
from itertools import chain
from operator import iadd
from typing import Any

_MAX_WORDS, _LONGEST_WORD = 100_000, 48
# A word begins at a space that follows anything but white space.
_split = re.compile(r" (?<=\S )").split
# In a byte-level vocabulary: a printable ASCII character, and then a space.
_JOINED_WORDS = re.compile("[!-~]Ġ")
_PROBE = "It's 1234567 o'clock ,  I 'll say:\n a\t b \n\nHTTPServer x=1 ... 水車 é 🙂 \u0301a -5 .\r\n end  "


class WordCache:
    """Caches the tokens of words, for a `tokenizers.Tokenizer` for which `splits_into_words` holds."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A text's first word is kept under its own spelling, and any other without the space before it.
        self._first: dict[str, list[int]] = {}
        self._later: dict[str, list[int]] = {}

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        first, later = self._first, self._later
        if len(first) + len(later) > _MAX_WORDS:
            first.clear()
            later.clear()
        split = list(map(_split, texts))
        starts = [words.pop(0) for words in split]
        new = [(first, self._add(first, set(starts), "")), (later, self._add(later, set(chain(*split)), " "))]
        look_up = later.__getitem__
        encoded = [
            reduce(iadd, map(look_up, words), first[start][:]) for start, words in zip(starts, split, strict=True)
        ]
        for cache, words in new:
            for word in words:
                if len(word) > _LONGEST_WORD:
                    del cache[word]
        return encoded

    def _add(self, cache: dict[str, list[int]], words: set[str], before: str) -> list[str]:
        new = list(words.difference(cache))
        encoded = self._tokenizer.encode_batch_fast([before + word for word in new], add_special_tokens=False)
        cache.update(zip(new, [encoding.ids for encoding in encoded], strict=True))
        return new


def splits_into_words(tokenizer: Any) -> bool:
    """Whether a text can be tokenised word by word: true of a byte-level BPE with no token that spans two words."""
    steps = {step["type"]: step for step in _steps(tokenizer.pre_tokenizer, "pretokenizers")}
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        type(tokenizer.model).__name__ == "BPE"
        and not (tokenizer.model.dropout or tokenizer.model.end_of_word_suffix)
        and {step["type"] for step in _steps(tokenizer.normalizer, "normalizers")} <= {"NFC"}
        and steps.keys() <= {"ByteLevel", "Digits", "Split"}
        and not steps.get("ByteLevel", {}).get("add_prefix_space", True)
        and not any(token.rstrip or len(_split(token.content)) > 1 for token in added)
        and not _JOINED_WORDS.search(" ".join(tokenizer.get_vocab(with_added_tokens=False)))
        and WordCache(tokenizer).encode_all([_PROBE]) == [tokenizer.encode(_PROBE, add_special_tokens=False).ids]
    )


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    state = json.loads(component.__getstate__()) if component else {key: []}
    return state.get(key, [state])
