"""Hand-made batches, for tests of a model runner or its kernels."""

from rowmill.backends.types.batch import ScheduledBatch, TokenSpan
from rowmill.backends.types.sequence import SequenceTable


def batch_of(rows, states=None, **fields):
    """A row is (tokens, blocks, start), and all its tokens from `start` on are computed and are outputs.

    `states` has, for each row, the recurrent state that it goes on from and the one that it writes.
    """
    table, spans, sources = SequenceTable(), [], {}
    for index, (tokens, blocks, start) in enumerate(rows):
        sequence = table.add(0, tokens, 0, 0)
        sequence.block_table = blocks
        if states:
            sources[sequence.slot], sequence.state = states[index]
        spans.append(TokenSpan(sequence, start, len(tokens), len(tokens) - start))
    return ScheduledBatch.of(spans, state_sources=sources if states else None, **fields)
