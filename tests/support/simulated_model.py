"""A stepper without a model. Its cache holds tokens, and an output is all those that its position sees."""

import zlib

import numpy as np

from rowmill.backends.types.outputs import Drawn, Scored
from rowmill.backends.types.paging import slots_of
from rowmill.backends.types.step import Step

EOS = 9


def next_token(text, seed):
    """Mostly 1 or 2, so that samples often agree."""
    number = zlib.crc32(repr((text, seed)).encode())
    return EOS if number % 23 == 0 else 1 + number % 2


def logprob(text, token):
    return -float(zlib.crc32(repr((text, token)).encode()) % 4096)


class SimulatedModel:
    def __init__(self, block_size, fails=lambda place, batch: False, most_blocks=9999):
        """`fails` says when memory runs out, in "forward" or in "logits"."""
        self._size, self._fails, self._cache, self._drawn = block_size, fails, {}, {}
        self.batches, self._blocks, self._most_blocks = [], 0, most_blocks

    def reserve(self, blocks):
        if blocks > self._most_blocks:
            raise MemoryError
        self._blocks = max(self._blocks, blocks)

    def forward(self, batch):
        self._batch, step, cache, size = batch, Step.of(batch, self._size), self._cache, self._size
        if self._fails("forward", batch):
            cache.clear()
            raise MemoryError
        assert step.tables.max() < self._blocks
        self.batches.append(batch)
        for move in step.moves:
            positions = np.arange(move.length)
            held = [
                cache[slot] for slot in slots_of(move.sources, positions + move.shift * (positions >= move.sinks), size)
            ]
            cache |= zip(slots_of(move.targets, positions, size), held, strict=True)
        for source, target in step.copies:
            cache |= {target * size + offset: cache.get(source * size + offset) for offset in range(size)}
        cache |= zip(step.slots, [self._drawn[-1 - t] if t < 0 else t for t in step.tokens.tolist()], strict=True)
        seen = (slots_of(step.tables[step.spans[at]], np.arange(step.positions[at] + 1), size) for at in step.outputs)
        self._texts = [[cache[slot] for slot in slots] for slots in seen]
        return self

    def draw(self, draws):
        self._take_logits()
        texts = [self._texts[output] for output in draws.outputs]
        tokens = list(map(next_token, texts, draws.counters[:, 0].tolist()))
        self._drawn = dict(zip(draws.outputs.tolist(), tokens, strict=True))
        return lambda: Drawn(np.array(tokens), np.array(list(map(logprob, texts, tokens))))

    def score(self, outputs, tokens):
        self._take_logits()
        found = np.array([logprob(self._texts[at], token) for at, token in zip(outputs, tokens.tolist(), strict=True)])
        return lambda: Scored(found, found > -2048)

    def _take_logits(self):
        if self._fails("logits", self._batch):
            raise MemoryError
