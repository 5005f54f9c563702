"""Tokenises a long text a window at a time, since a tokenizer takes over 100 bytes of memory for each character."""

from bisect import bisect_left
from typing import Any

WINDOW_CHARACTERS, OVERLAP_CHARACTERS = 1 << 18, 1 << 12
# A run of one character may need a window that begins a little later, to be cut into the same tokens.
_STARTS_TRIED = 16


class _Window:
    """The tokens of a stretch of the text, and the character at which each starts."""

    def __init__(self, tokenizer: Any, text: str, start: int, size: int) -> None:
        encoding = tokenizer.encode(text[start : start + size], add_special_tokens=False)
        self.start, self.stop, self.ids = start, start + size, encoding.ids
        self.starts: list[int] = [start + first for first, _ in encoding.offsets]

    def between(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        span = slice(bisect_left(self.starts, start), bisect_left(self.starts, stop))
        return self.ids[span], self.starts[span]


def encode_in_windows(tokenizer: Any, text: str) -> list[int]:
    """The text's tokens, from a `tokenizers.Tokenizer`.

    Two windows are joined only where both give the same tokens. Otherwise the first window is doubled.
    """
    ids: list[int] = []
    # Equal ids share one Python object.
    shared: dict[int, int] = {}
    window, done = _Window(tokenizer, text, 0, WINDOW_CHARACTERS), 0
    while True:
        seam = window.stop - OVERLAP_CHARACTERS // 2 if window.stop < len(text) else len(text) + 1
        following = _following(tokenizer, text, window, seam) if seam <= len(text) else None
        if seam <= len(text) and following is None:
            window = _Window(tokenizer, text, window.start, 2 * (window.stop - window.start))
            continue
        new_ids = window.between(done, seam)[0]
        ids += map(shared.setdefault, new_ids, new_ids)
        if following is None:
            return ids
        window, done = following, seam


def _following(tokenizer: Any, text: str, window: _Window, seam: int) -> _Window | None:
    """The next window, if one can be found that agrees with `window` around the character `seam`."""
    around = seam - OVERLAP_CHARACTERS // 4, seam + OVERLAP_CHARACTERS // 4
    expected = window.between(*around)
    starts = window.between(window.stop - OVERLAP_CHARACTERS, around[0])[1]
    for start in range(starts[0], starts[0] + _STARTS_TRIED) if starts and expected[0] else ():
        if _Window(tokenizer, text, start, OVERLAP_CHARACTERS).between(*around) == expected:
            following = _Window(tokenizer, text, start, WINDOW_CHARACTERS)
            return following if following.between(*around) == expected else None
    return None
