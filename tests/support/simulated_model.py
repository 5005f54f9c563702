"""A model runner without a model. Its cache holds token ids, and an output is the tokens that its position sees."""

import zlib
from types import SimpleNamespace

import numpy as np

from rowmill.backends.types.batch import ForwardBatch
from rowmill.backends.types.outputs import SampledTokens, ScoredTokens
from rowmill.backends.types.sequence import slots_of

EOS = 9


def next_token(text, seed):
    """Mostly 1 or 2, so that samples often agree."""
    number = zlib.crc32(repr((text, seed)).encode())
    return EOS if number % 23 == 0 else 1 + number % 2


def logprob(text, token):
    return -float(zlib.crc32(repr((text, token)).encode()) % 4096)


class SimulatedModel:
    """Every group of pages must hold the row's tokens, or in a sliding group those of its window. So must a state."""

    def __init__(self, config, fails=lambda place, batch: False, max_blocks=9999):
        """`fails` says when memory runs out, in "forward" or in "logits"."""
        self._config, self._fails, self._states, self._drawn = config, fails, {}, {}
        # By slot: its group of pages, whether its row is a long one, and its token. -1 where nothing was written.
        self._cache = np.zeros((0, 3), np.int64)
        self.batches, self._blocks, self._max_blocks = [], 0, max_blocks

    def reserve(self, blocks):
        if blocks > self._max_blocks:
            raise MemoryError
        self._blocks = max(self._blocks, blocks)
        missing = self._blocks * self._config.page_groups * self._config.block_size - len(self._cache)
        self._cache = np.pad(self._cache, ((0, missing), (0, 0)), constant_values=-1)

    def forward(self, batch):
        size, cache = self._config.block_size, self._cache
        self._batch, step = batch, ForwardBatch.of(batch, size)
        if self._fails("forward", batch):
            cache[:] = -1
            self._states.clear()
            raise MemoryError
        assert step.pages.max() < self._blocks * self._config.page_groups
        # A batch finds its sequences by their slots, which others take later.
        self.batches.append(SimpleNamespace(spans=batch.spans, num_tokens=batch.num_tokens))
        for move in (move for moves in step.moves for move in moves):
            positions = np.arange(move.length)
            entries = cache[slots_of(move.sources, positions + move.shift * (positions >= move.sinks), size)]
            assert entries.min() >= 0
            cache[slots_of(move.targets, positions, size)] = entries
        for source, target in step.copies.tolist():
            cache[target * size : (target + 1) * size] = cache[source * size : (source + 1) * size]
        tokens = [self._drawn[-1 - token] if token < 0 else token for token in step.tokens.tolist()]
        long = step.coordinates[:, 3].tolist()
        for group, slots in enumerate(step.slots):
            cache[slots, 0], cache[slots, 1], cache[slots, 2] = group, long, tokens
        self._window_starts = step.visible(self._config.sliding and self._config.sliding.window)[:, 0]
        # What a token sees lies before `stops`, which within an image is past the token itself.
        texts = {
            at: self._seen(step, at, long[at]) for at in {*step.outputs, *step.offsets[:-1], *step.offsets[1:] - 1}
        }
        if self._config.num_states:
            self._recur(step, tokens, texts)
        self._texts = [texts[at] for at in step.outputs]
        return self

    def _seen(self, step, at, long):
        config, text, stop = self._config, None, int(step.stops[at])
        assert stop <= step.positions[step.offsets[step.spans[at] + 1] - 1] + 1
        for group, pages in enumerate(step.pages[:, step.spans[at]]):
            slides = config.sliding and group >= config.page_groups - config.sliding.groups
            positions = np.arange(self._window_starts[at] if slides else 0, stop)
            entries = self._cache[slots_of(pages, positions, config.block_size)]
            tokens = entries[:, 2].tolist()
            text = text or tokens
            assert (entries[:, :2] == (group, long)).all() and tokens == text[-len(tokens) :]
        return text

    def _recur(self, step, tokens, texts):
        """Spans run at the same time, so none may write a slot that another reads."""
        for span, (source, target) in enumerate(step.states.tolist()):
            start, stop = step.offsets[span : span + 2]
            assert 0 <= target < self._config.num_states and target not in np.delete(step.states, span, axis=0)
            self._states[target] = ([] if source < 0 else self._states[source]) + tokens[start:stop]
            assert self._states[target] == texts[stop - 1]

    def draw(self, draws):
        self._take_logits()
        texts = [self._texts[output] for output in draws.outputs]
        tokens = list(map(next_token, texts, draws.counters[:, 0].tolist()))
        self._drawn = dict(zip(draws.outputs.tolist(), tokens, strict=True))
        return lambda: SampledTokens(np.array(tokens), np.array(list(map(logprob, texts, tokens))))

    def score(self, outputs, tokens, top):
        self._take_logits()
        found = np.array([logprob(self._texts[at], token) for at, token in zip(outputs, tokens.tolist(), strict=True)])
        return lambda: ScoredTokens(found, found > -2048)

    def _take_logits(self):
        if self._fails("logits", self._batch):
            raise MemoryError
