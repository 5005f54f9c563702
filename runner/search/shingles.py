"""Turns texts into sets of hashed word n-grams, a batch at a time and with no Python for each word."""

import sys
import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
import regex

# What a character is to the words: nothing, a gap between them, a part of one, or a word of its own.
_IGNORED, _GAP, _LETTER, _SINGLE = range(4)
# U+0002 is PDFium's mark for a hyphen at the end of a line.
_INVISIBLE = r"[\x02\p{Cf}\p{Default_Ignorable_Code_Point}]+"
# Other signs, such as + - / and emoji, are words, since `5 - 3` and `5 / 3` are no copies.
_GAPS = r"[\s\p{Cc}\p{Terminal_Punctuation}\p{Quotation_Mark}\u00a1\u00bf]+"
# The scripts that put no space between words are left out, so that each of their characters counts as a word.
_LETTERS = r"(?V1)[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]]+"
# An n-gram's hash leaves the other bits to its text's index, so that one sort orders a whole batch.
_HASH_BITS = 52
MAX_TEXTS = 1 << (64 - _HASH_BITS)
_WORDS_AT_ONCE = 1 << 14
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Shingles(NamedTuple):
    """The n-grams of some texts. Each text has at least one, and its own are sorted and distinct."""

    hashes: np.ndarray
    # [texts + 1]: where each text's begin.
    bounds: np.ndarray


def mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, which turns distinct uint64 into distinct ones that look random."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


def tagged(hashes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """The hashes of n-grams, each under the index of its text, which is less than `MAX_TEXTS`."""
    return (owners.astype(np.uint64) << np.uint64(_HASH_BITS)) | hashes


def ranges(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """The ranges with these starts and sizes, one after another."""
    return np.arange(sizes.sum()) + np.repeat(starts - _starts(sizes), sizes)


def shingles_of(texts: list[str], ngram: int) -> Shingles:
    """The n-grams of 1 to `MAX_TEXTS` texts. A text of fewer words is one n-gram."""
    words, counts = _words(texts)
    grams = np.maximum(counts - ngram + 1, 1)
    owners = np.repeat(np.arange(len(texts)), grams)
    first_words = ranges(_starts(counts), grams)
    hashes, lengths = np.zeros(len(owners), np.uint64), counts[owners]
    for offset in range(ngram):
        hashes = mixed(hashes + np.where(offset < lengths, words.take(first_words + offset, mode="clip"), np.uint64(0)))
    keys = np.sort(tagged(hashes >> np.uint64(64 - _HASH_BITS), owners))
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    bounds = np.searchsorted(keys >> np.uint64(_HASH_BITS), np.arange(len(texts) + 1, dtype=np.uint64))
    return Shingles(keys & np.uint64((1 << _HASH_BITS) - 1), bounds)


def _words(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of all words, and how many each text has. A text without any is one word, of all its characters."""
    folded = [unicodedata.normalize("NFKC", text).casefold() + " " for text in texts]
    points = np.frombuffer("".join(folded).encode("utf-32-le", "surrogatepass"), np.uint32)
    sizes = np.fromiter(map(len, folded), np.int64, len(folded))
    kinds, firsts = _kinds().take(points), _starts(sizes)
    is_bare = np.maximum.reduceat(kinds, firsts) <= _GAP
    if is_bare.any():
        kinds[np.repeat(is_bare, sizes)] = _LETTER
    if len(ignored := np.flatnonzero(kinds == _IGNORED)):
        points, kinds, firsts = (
            np.delete(points, ignored),
            np.delete(kinds, ignored),
            firsts - ignored.searchsorted(firsts),
        )
    continues = np.append(False, (kinds[1:] == _LETTER) & (kinds[:-1] == _LETTER))
    continues[firsts] = False
    in_word = kinds != _GAP
    begins = in_word & ~continues
    letters, bounds = points[in_word], np.flatnonzero(np.append(begins[in_word], True))
    pieces = (bounds[at : at + _WORDS_AT_ONCE + 1] for at in range(0, len(bounds) - 1, _WORDS_AT_ONCE))
    hashes = np.concatenate([_word_hashes(letters[piece[0] : piece[-1]], piece - piece[0]) for piece in pieces])
    return hashes, np.diff(np.searchsorted(np.flatnonzero(begins), np.append(firsts, len(points))))


def _word_hashes(letters: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    places = ranges(1, np.diff(bounds)).view(np.uint64)
    return np.add.reduceat(mixed(places * _ODD + letters), bounds[:-1])


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


@cache
def _kinds() -> np.ndarray:
    """The kind of each code point."""
    points = np.arange(sys.maxunicode + 1, dtype="<u4")
    everything, kinds = points.tobytes().decode("utf-32-le", "surrogatepass"), np.full(len(points), _SINGLE, np.uint8)
    for kind, pattern in ((_LETTER, _LETTERS), (_GAP, _GAPS), (_IGNORED, _INVISIBLE)):
        for match in regex.finditer(pattern, everything):
            kinds[slice(*match.span())] = kind
    return kinds
