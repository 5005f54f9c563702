from array import array

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rowmill.backends.kernels.cuda.graphs import step_sizes
from rowmill.backends.kernels.cuda.tiling import BLOCK, find_prefixes, plan_tiles
from rowmill.backends.types.sequence import Batch, Sequence, Span
from rowmill.backends.types.step import Step


def step_of(rows):
    """A row is the path of its blocks through a tree, and its tokens in this step, which end a block of its own."""
    numbers, spans = {}, []
    for row, (path, count) in enumerate(rows):
        blocks = [
            numbers.setdefault((*path, ("own", row))[: depth + 1], len(numbers)) for depth in range(len(path) + 1)
        ]
        stop = len(blocks) * BLOCK
        spans.append(Span(Sequence(0, [1] * stop, 0, 0, blocks=array("i", blocks)), max(0, stop - count), stop, 1))
    return Step.of(Batch(sorted(spans, key=lambda span: span.sequence.blocks)), BLOCK)


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), max_size=6), st.sampled_from([1, 1, 5, 150])), min_size=1, max_size=20
    ),
    st.sampled_from([1, 16, 21]),
)
def test_each_token_passes_over_its_own_blocks_once(rows, height):
    step = step_of(rows)
    passed = [[] for _ in step.tokens]
    for tiles in plan_tiles(step, find_prefixes(step), height):
        assert len(tiles) <= len(rows) + len(step.tokens) // height
        for first, count, table, resume, pause in tiles:
            assert 0 < count <= height
            for token in range(first, first + count):
                end = pause // BLOCK or step.positions[token] // BLOCK + 1
                passed[token] += step.tables.ravel()[table + resume // BLOCK : table + end].tolist()
    assert passed == [
        step.tables[span, : at // BLOCK + 1].tolist() for span, at in zip(step.spans, step.positions, strict=True)
    ]


def test_documents_are_read_once_for_their_questions_though_all_share_a_system_prompt():
    step = step_of([([0, *[document] * 30], 1) for document in (1, 2, 3) for _ in range(4)] + [([0, 9], 1)])
    common, _ = plan_tiles(step, find_prefixes(step), 16)
    assert sorted(common[:, [0, 1, 4]].tolist()) == [[first, 4, 31 * BLOCK] for first in (0, 4, 8)]


@given(st.integers(1, 70_000))
def test_every_step_has_a_graph_of_at_most_twice_its_size(most):
    sizes = step_sizes(most)
    assert sizes[0] == 64 and most <= sizes[-1] < most + 64
    assert np.all(np.diff(sizes) > 0) and np.all(np.diff(sizes) <= sizes[:-1])
