import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.backends.kernels.cuda import tiling
from rowmill.backends.kernels.cuda.graphs import step_sizes
from rowmill.backends.kernels.cuda.tiling import BLOCK, SEGMENT, SPARE_SLOTS, Tiling, plan_tiles, shared_keys
from rowmill.backends.types.batch import ForwardBatch
from tests.support.batches import batch_of


def step_of(rows):
    """A row is the path of its blocks through a tree, its own blocks after those, and its tokens in this step."""
    numbers, spans = {}, []
    for row, (path, own, count) in enumerate(rows):
        path = (*path, *[("own", row)] * own)
        blocks = [numbers.setdefault(path[: depth + 1], len(numbers)) for depth in range(len(path))]
        stop = len(blocks) * BLOCK - row % BLOCK
        spans.append(([1] * stop, blocks, max(0, stop - count)))
    return ForwardBatch.of(batch_of(sorted(spans, key=lambda span: span[1])), BLOCK)


def tiles_of(step, plan):
    first, stop = step.visible(*plan.reach).T
    return plan_tiles(step, shared_keys(step), first, stop - 1, plan)


stems = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 16, 25])), max_size=3)
paths = stems.map(lambda parts: [name for name, length in parts for _ in range(length)])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(paths, st.sampled_from([1, 2, 40]), st.sampled_from([1, 1, 5, 40])), min_size=1, max_size=8),
    st.builds(
        Tiling,
        st.sampled_from([(None, None), (100, None), (2500, None)]),
        st.sampled_from([16, 21]),
        st.sampled_from([1, 4]),
        st.sampled_from([16, 64]),
        st.sampled_from([1, 33]),
    ),
)
def test_each_token_takes_its_own_keys_once_and_folds_their_segments_in_order(rows, plan):
    """Follows the kernels. A partial is the list of its segments, each a list of the blocks and keys it has seen."""
    step = step_of(rows)
    visible, (tall, short), saved, results = step.visible(*plan.reach).tolist(), tiles_of(step, plan), {}, {}
    assert all(len(tiles) <= most for tiles, most in zip((tall, short), plan.max_tiles(len(step.tokens), len(rows))))  # noqa: B905

    tables = step.tables.ravel().tolist()

    def take(segments, token, table, start, stop):
        start, stop = max(start, visible[token][0]), min(stop, visible[token][1])
        for block in range(start // BLOCK, -(-stop // BLOCK)) if start < stop else ():
            keys = max(start, block * BLOCK), min(stop, (block + 1) * BLOCK)
            if keys[0] % SEGMENT == 0:
                segments.append([])
            segments[-1].append((tables[table + block], keys))
        return segments

    for first, count, table, start, stop, slot, stride, unmasked, saves in tall.tolist():
        assert 0 < count <= plan.tall_tokens and start % plan.keys == unmasked % plan.keys == 0
        for token, own in zip(range(first, first + count), range(slot, 10**9, stride), strict=False):
            assert unmasked <= start or (visible[token][0] <= start and unmasked <= visible[token][1])
            segments = take([[]], token, table, start, stop)
            assert saves != tiling.ONE_PARTIAL or len(list(filter(None, segments))) <= 1
            parts = [segments[:-1], segments[-1:]] if saves == tiling.TWO_PARTIALS else [segments]
            for place, part in enumerate(parts, own):
                assert saved.setdefault(place, part) is part and place < 2 * len(step.tokens) + SPARE_SLOTS
            if saves == tiling.RESULT:
                results[token] = segments
    for first, count, table, start, stop, slot, stride, *_ in short.tolist():
        assert 0 < count <= plan.short_tokens and (start % plan.keys == 0 or start >= stop)
        for token in range(first, first + count):
            own = slot + (token - first) * stride
            earlier = [segment for place in range(own, own + stride) for segment in saved.pop(place)]
            assert token not in results
            results[token] = take(earlier or [[]], token, table, start, stop)
    for token, span in enumerate(step.spans):
        expected = take([[]], token, span * step.tables.shape[1], 0, 10**9)
        assert list(filter(None, results[token])) == list(filter(None, expected))


PLAN = Tiling((None, None), 16, 4, 64, 2)


def test_documents_are_read_once_for_their_questions_though_all_share_a_system_prompt():
    step = step_of([([0, *[document] * 30], 1, 1) for document in (1, 2, 3) for _ in range(4)] + [([0, 9], 1, 1)])
    assert sorted(tiles_of(step, PLAN)[0][:, [0, 1, 4]].tolist()) == [[first, 4, 31 * BLOCK] for first in (0, 4, 8)]


def test_a_long_row_is_split_only_where_it_would_keep_the_gpu_waiting():
    plan = PLAN._replace(lanes=33)
    tall, short = tiles_of(step_of([([], 250, 1), ([], 3, 1)]), plan)
    assert (len(tall), (tall[:, 4] - tall[:, 3]).max(), (short[:, 4] - short[:, 3]).max()) == (
        16,
        SEGMENT,
        3 * BLOCK - 1,
    )
    assert len(tiles_of(step_of([([], 250, 1)] * 40), plan)[0]) == 0


@given(st.integers(1, 70_000))
def test_every_step_has_a_graph_of_at_most_twice_its_size(most):
    sizes = step_sizes(most)
    assert sizes[0] == 64 and most <= sizes[-1] < most + 64
    assert np.all(np.diff(sizes) > 0) and np.all(np.diff(sizes) <= sizes[:-1])
