"""Drafts for speculation: guesses at a sequence's next tokens, from its own text and from its stored output.

A step draws every drafted position as usual, and keeps a guess only if it equals the draw. So a draft, right or wrong,
changes no result, and nothing here needs to repeat between runs.
"""

from dataclasses import dataclass

import numpy as np

from rowmill.backends.types.images import FIRST_VIRTUAL_TOKEN
from rowmill.backends.types.ragged import Ragged, ragged_range
from rowmill.backends.types.sequence import SequenceTable

# A place in the text is looked up by so many tokens before it, and then judged by up to so many.
_KEY_TOKENS, _CONTEXT = 3, 32
_KEY_BITS = 21
_KEY_FACTORS = np.array([0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x369DEA0F31A53F85], np.int64)
# Stands before a text and between its two parts, and equals no token.
_GAP = np.full(_CONTEXT, FIRST_VIRTUAL_TOKEN - 1)
_MAX_BACKOFF = 20


@dataclass(frozen=True)
class Speculation:
    """When drafts pay on a device."""

    # A step of up to so many tokens waits for the weights, and takes little longer than a step of one.
    free_tokens: int
    # A draft has one token for each by which its context matches beyond this.
    min_match: int


def replayed_draft(
    table: SequenceTable, slots: np.ndarray, most: np.ndarray, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rest of each stored output that is being replayed, for as many sequences as fit."""
    starts = table.tokens.lengths[slots] - table.prompt_lengths[slots]
    # The last token is drawn, and never fed back.
    counts = np.clip(table.stored_outputs.lengths[slots] - 1 - starts, 0, most) * table.replaying[slots]
    counts = np.clip(room - (counts.cumsum() - counts), 0, counts)
    return counts, table.stored_outputs.take(slots, starts, starts + counts)


class Drafter:
    """Finds where a sequence's last tokens have stood before, and drafts what followed there.

    A sequence's text is the end of its prompt with its stored output, and then its own tokens. Its cursor is the place
    in that text where its next token is expected. It reads a sequence only while steps have room for drafts.
    """

    def __init__(self, table: SequenceTable, settings: Speculation) -> None:
        self.free_tokens = settings.free_tokens
        self._table, self._min_match, self._texts = table, settings.min_match, Ragged(np.int64, 256)
        # By the hash of a slot and some tokens: the last place in its text that follows them. A clash costs a draft.
        self._places = np.zeros(2**_KEY_BITS, np.int32)

    def draft(self, slots: np.ndarray, most: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
        """How many tokens each sequence is drafted, and those end to end. The likeliest drafts get the room."""
        table, texts = self._table, self._texts
        self._read(slots)
        ends = texts.lengths[slots]
        # [2, slots]: going on from the last place, or from the latest one after the same few tokens.
        places = np.stack([table.draft_cursors[slots], self._places[self._keys(slots, ends)]])
        places[(places < _CONTEXT) | (places >= ends)] = _CONTEXT
        matches = self._matching(slots, places, ends)
        table.draft_cursors[slots] = cursors = np.where(matches[1] > matches[0], places[1], places[0])
        # Tokens whose results are on the way are taken to follow the text too.
        unsettled = table.tokens.lengths[slots] - table.settled[slots]
        credit = matches.max(axis=0) - self._min_match - table.draft_backoffs[slots]
        counts = np.clip(credit, 0, most) * (1 - table.replaying[slots])
        table.draft_backoffs[slots] -= table.draft_backoffs[slots] > 0
        if not counts.any():
            return counts, counts[:0]
        owners, depths = ragged_range(counts)
        # A text that repeats its own end goes round again.
        places = cursors[owners] + (unsettled[owners] + depths) % (ends - cursors)[owners]
        tokens = texts.values[texts.starts[slots][owners] + places]
        np.minimum.at(counts, owners[tokens >= _GAP[0]], depths[tokens >= _GAP[0]])
        usable = np.flatnonzero(depths < counts[owners])
        chosen = np.sort(usable[(depths - credit[owners])[usable].argsort(kind="stable")[:room]])
        counts = np.bincount(owners[chosen], minlength=len(slots))
        return counts, tokens[chosen]

    def back_off(self, slots: np.ndarray) -> None:
        """After a wrong draft, a sequence needs a longer match for its next. Each step lowers that need by one."""
        self._table.draft_backoffs[slots] = np.minimum(2 * self._table.draft_backoffs[slots] + 2, _MAX_BACKOFF)

    def _read(self, slots: np.ndarray) -> None:
        """Bring the texts, the cursors and the index up to the sequences' final tokens."""
        table, texts = self._table, self._texts
        read, settled = table.draft_read[slots], table.settled[slots]
        for slot in slots[read == 0].tolist():
            self._begin_text(slot)
        indexed = np.where(read > 0, texts.lengths[slots], _CONTEXT)
        texts.extend(slots, settled - read, table.tokens.take(slots, read, settled))
        table.draft_read[slots] = settled
        table.draft_cursors[slots] += settled - read
        owners, places = ragged_range(texts.lengths[slots] - indexed)
        places += indexed[owners]
        self._places[self._keys(slots[owners], places)] = places

    def _begin_text(self, slot: int) -> None:
        table = self._table
        prompt = table.tokens[slot][: table.prompt_lengths[slot]]
        stored = table.stored_outputs[slot]
        # Without a stored output, the end of the prompt is left out: it would only match itself.
        context = prompt[-_CONTEXT:] if len(stored) else prompt[:0]
        self._texts[slot] = np.concatenate([_GAP, context, stored, _GAP])
        # It reaches the stored output once the prompt has been read.
        table.draft_cursors[slot] = _CONTEXT + len(context) - len(prompt)

    def _keys(self, slots: np.ndarray, places: np.ndarray) -> np.ndarray:
        at, keys = self._texts.starts[slots] + places, slots * _KEY_FACTORS[0]
        for back in range(1, _KEY_TOKENS + 1):
            keys += self._texts.values[at - back] * _KEY_FACTORS[back]
        return (keys >> (64 - _KEY_BITS)) & (2**_KEY_BITS - 1)

    def _matching(self, slots: np.ndarray, places: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """How many tokens before each place equal those at the end of its text. Each difference halves the earlier.

        So a copy goes on past a word that was replaced.
        """
        before = self._texts.starts[slots][:, None] - np.arange(1, _CONTEXT + 1)
        equal = self._texts.values[before + places[..., None]] == self._texts.values[before + ends[:, None]]
        return (equal * 0.5 ** (~equal).cumsum(axis=-1)).sum(axis=-1).astype(np.int64) * (places > _CONTEXT)
