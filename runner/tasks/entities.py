"""From each token's label to a text's entities."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

# IOB, BIOES or BILOU.
_PREFIXED = re.compile(r"([BIESLU])-(.+)")
_OUTSIDE = "O"


class Tagged(NamedTuple):
    start: int
    end: int
    # The tokenizer's word that it belongs to.
    word: int | None
    label: str
    score: float


def by_first_token(text: str, tokens: Sequence[Tagged]) -> list[Tagged]:
    """A word's later tokens join its first."""
    words: list[Tagged] = []
    for token in tokens:
        last = words[-1] if words else None
        if last and (
            token.start < last.end or (token.word == last.word and _is_within_a_word(text, last.end, token.start))
        ):
            words[-1] = last._replace(end=token.end)
        else:
            words.append(token)
    return words


def _is_within_a_word(text: str, end: int, start: int) -> bool:
    """Some tokenizers part words at spaces alone, and some scripts have none."""
    around = text[end - 1 : start + 1]
    letters = all(each.isalnum() or unicodedata.category(each).startswith("M") for each in around)
    return letters and not any(unicodedata.east_asian_width(each) == "W" for each in around)


def entities_of(text: str, tokens: Sequence[Tagged]) -> list[dict[str, Any]]:
    """An entity's score is the mean of its tokens'."""
    runs: list[tuple[str, list[Tagged]]] = []
    is_open = False
    for token in tokens:
        prefix, label = found.groups() if (found := _PREFIXED.fullmatch(token.label)) else ("I", token.label)
        if is_open and label == runs[-1][0] and prefix not in "BSU":
            runs[-1][1].append(token)
        else:
            runs.append((label, [token]))
        is_open = prefix in "BI"
    entities = []
    for label, run in runs:
        # A token may hold the space before its word.
        whole = text[run[0].start : run[-1].end]
        if label != _OUTSIDE and (own := whole.strip()):
            start, score = run[0].start + whole.index(own), math.fsum(token.score for token in run) / len(run)
            entities.append({"label": label, "text": own, "start": start, "end": start + len(own), "score": score})
    return entities
