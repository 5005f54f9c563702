"""Drafts for speculative decoding, by n-gram lookup in a sequence's tokens and in its stored output.

A step samples every drafted position as usual, and accepts a draft token only if it equals the sampled one. A draft
therefore changes no result, and nothing here needs to be reproducible.
"""

from dataclasses import dataclass

import numpy as np

from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN
from rowmill.backends.types.sequence import RaggedArray, SequenceTable, ragged_range

# A position is looked up by the _KEY_TOKENS tokens before it, and then rated by up to _CONTEXT of them.
_KEY_TOKENS, _CONTEXT = 3, 32
_KEY_BITS = 21
_KEY_FACTORS = np.array([0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x369DEA0F31A53F85], np.int64)
# Padding before a history and between its two parts. It equals no token.
_GAP = np.full(_CONTEXT, FIRST_VIRTUAL_TOKEN - 1)
_MAX_BACKOFF = 20


@dataclass(frozen=True)
class Speculation:
    """When drafting pays off on a device."""

    # A step of up to this many tokens is memory-bound, and takes little longer than a step of one.
    free_tokens: int
    # A draft gets one token for each token by which its context match exceeds this length.
    min_match: int


def replayed_draft(
    table: SequenceTable, slots: np.ndarray, max_counts: np.ndarray, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draft the rest of each replayed output, up to `room` tokens in all. Returns the counts and the tokens."""
    starts = table.tokens.lengths[slots] - table.prompt_lengths[slots]
    # The last token is drawn, and never fed back.
    counts = np.clip(table.stored_outputs.lengths[slots] - 1 - starts, 0, max_counts) * table.replaying[slots]
    counts = np.clip(room - (counts.cumsum() - counts), 0, counts)
    return counts, table.stored_outputs.take(slots, starts, starts + counts)


class Drafter:
    """Finds an earlier occurrence of a sequence's last tokens, and drafts what followed it.

    A sequence's history is the end of its prompt with its stored output, followed by its own tokens. Its cursor is the
    position in that history where the next token is expected. Histories are updated only in steps with room for drafts.
    """

    def __init__(self, table: SequenceTable, settings: Speculation) -> None:
        self.free_tokens = settings.free_tokens
        self._table, self._min_match, self._histories = table, settings.min_match, RaggedArray(np.int64, 256)
        # Hash of (slot, n-gram) -> the latest history position after that n-gram. A collision only costs a draft.
        self._index = np.zeros(2**_KEY_BITS, np.int32)

    def draft(self, slots: np.ndarray, max_counts: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the drafts' lengths, and their tokens end to end. The likeliest tokens get the `room` first."""
        table, histories = self._table, self._histories
        self._read(slots)
        ends = histories.lengths[slots]
        # Two candidates, [2, slots]: continue at the cursor, or after the latest occurrence of the last n-gram.
        positions = np.stack([table.draft_cursors[slots], self._index[self._keys(slots, ends)]])
        positions[(positions < _CONTEXT) | (positions >= ends)] = _CONTEXT
        matches = self._match_lengths(slots, positions, ends)
        table.draft_cursors[slots] = cursors = np.where(matches[1] > matches[0], positions[1], positions[0])
        # Assume that pending tokens follow the history too.
        unsettled = table.tokens.lengths[slots] - table.num_final[slots]
        credit = matches.max(axis=0) - self._min_match - table.draft_backoffs[slots]
        counts = np.clip(credit, 0, max_counts) * (1 - table.replaying[slots])
        table.draft_backoffs[slots] -= table.draft_backoffs[slots] > 0
        if not counts.any():
            return counts, counts[:0]
        owners, depths = ragged_range(counts)
        # A draft that reaches the end of the history wraps around to the cursor.
        positions = cursors[owners] + (unsettled[owners] + depths) % (ends - cursors)[owners]
        tokens = histories.values[histories.starts[slots][owners] + positions]
        np.minimum.at(counts, owners[tokens >= _GAP[0]], depths[tokens >= _GAP[0]])
        usable = np.flatnonzero(depths < counts[owners])
        chosen = np.sort(usable[(depths - credit[owners])[usable].argsort(kind="stable")[:room]])
        counts = np.bincount(owners[chosen], minlength=len(slots))
        return counts, tokens[chosen]

    def back_off(self, slots: np.ndarray) -> None:
        """Require a longer match after a rejected draft. Each later step lowers the requirement by one."""
        self._table.draft_backoffs[slots] = np.minimum(2 * self._table.draft_backoffs[slots] + 2, _MAX_BACKOFF)

    def _read(self, slots: np.ndarray) -> None:
        """Update the histories, cursors and index with the sequences' new final tokens."""
        table, histories = self._table, self._histories
        read, num_final = table.draft_read[slots], table.num_final[slots]
        for slot in slots[read == 0].tolist():
            self._begin_history(slot)
        starts = np.where(read > 0, histories.lengths[slots], _CONTEXT)
        histories.extend(slots, num_final - read, table.tokens.take(slots, read, num_final))
        table.draft_read[slots] = num_final
        table.draft_cursors[slots] += num_final - read
        owners, positions = ragged_range(histories.lengths[slots] - starts)
        positions += starts[owners]
        self._index[self._keys(slots[owners], positions)] = positions

    def _begin_history(self, slot: int) -> None:
        table = self._table
        prompt = table.tokens[slot][: table.prompt_lengths[slot]]
        stored = table.stored_outputs[slot]
        # Without a stored output, the end of the prompt is left out: it would only match itself.
        context = prompt[-_CONTEXT:] if len(stored) else prompt[:0]
        self._histories[slot] = np.concatenate([_GAP, context, stored, _GAP])
        # The cursor reaches the stored output once the prompt has been read.
        table.draft_cursors[slot] = _CONTEXT + len(context) - len(prompt)

    def _keys(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        at, keys = self._histories.starts[slots] + positions, slots * _KEY_FACTORS[0]
        for back in range(1, _KEY_TOKENS + 1):
            keys += self._histories.values[at - back] * _KEY_FACTORS[back]
        return (keys >> (64 - _KEY_BITS)) & (2**_KEY_BITS - 1)

    def _match_lengths(self, slots: np.ndarray, positions: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Rate how well the tokens before each position match the end of the history.

        A mismatch halves the weight of earlier matches, so that copying continues past a replaced word.
        """
        before = self._histories.starts[slots][:, None] - np.arange(1, _CONTEXT + 1)
        equal = self._histories.values[before + positions[..., None]] == self._histories.values[before + ends[:, None]]
        return (equal * 0.5 ** (~equal).cumsum(axis=-1)).sum(axis=-1).astype(np.int64) * (positions > _CONTEXT)
