"""Drives the paged scheduler against a simulated cache, whose every entry remembers the whole prefix behind it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.types.paging import BLOCK
from rowmill.backends.types.sequence import Sequence

STEMS = [[], [1] * 16, [1] * 21, [1] * 21 + [2] * 30]
rows = st.tuples(
    st.builds(list.__add__, st.sampled_from(STEMS), st.lists(st.integers(1, 2), min_size=1, max_size=20)),
    st.integers(1, 25),  # new tokens
    st.integers(1, 3),  # samples
)


def compute(step, cache):
    for source, target in step.copies:
        for offset in range(BLOCK):
            cache[target, offset] = cache.get((source, offset))
    for span in step.spans:
        for position in range(span.start, span.stop):
            cache[span.sequence.blocks[position // BLOCK], position % BLOCK] = span.sequence.tokens[: position + 1]
    for span in step.spans:
        assert max(span.sequence.blocks) < step.blocks
        for position in range(span.stop):
            found = cache[span.sequence.blocks[position // BLOCK], position % BLOCK]
            assert found == span.sequence.tokens[: position + 1]


def drive(scheduler, groups, max_rows=64, max_tokens=999):
    """Returns the finished samples and the number of tokens computed."""
    pending, cache, finished, computed = list(enumerate(groups)), {}, 0, 0
    for _ in range(20_000):
        while scheduler.wants_more and pending:
            index, group = pending.pop(0)
            scheduler.add([Sequence(index, list(p), len(p), len(p) + new - 1, branches=n) for p, new, n in group])
        if scheduler.idle:
            assert scheduler.table.held == 0
            return finished, computed
        step = scheduler.schedule()
        tokens = sum(span.stop - span.start for span in step.spans)
        assert 0 < len(step.spans) <= max_rows and tokens <= max_tokens
        compute(step, cache)
        computed += tokens
        scheduler.advance(step)
        for sequence in [span.sequence for span in step.spans if span.outputs]:
            if len(sequence.tokens) == sequence.max_length:
                finished += sequence.branches
                scheduler.release(sequence)
            elif sequence.branches > 1:
                scheduler.fork(sequence, [sequence.branch([1 + n % 2], None) for n in range(sequence.branches)])
            else:
                sequence.tokens.append(1 + len(sequence.tokens) % 2)
    raise AssertionError("the scheduler makes no progress")


@settings(max_examples=300)
@given(
    st.lists(st.lists(rows, min_size=1, max_size=6), min_size=1, max_size=3),
    st.sampled_from([1, 6, 9, 14, 200]),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([2, 19, 999]),
    st.booleans(),
    st.booleans(),
)
def test_every_row_finishes_and_reads_only_its_own_prefix(groups, blocks, max_rows, max_tokens, sharing, mixing):
    finished, _ = drive(PagedScheduler(blocks, max_rows, max_tokens, sharing, mixing), groups, max_rows, max_tokens)
    assert finished == sum(samples for group in groups for _, _, samples in group)


def test_a_shared_prefix_is_computed_once_across_groups():
    prefix = list(range(10, 74))
    groups = [[([*prefix, last], 1, 1) for last in lasts] for lasts in ((1, 2, 3), (4, 5))]
    assert drive(PagedScheduler(100, 64, 999, True, True), groups) == (5, 64 + 5)


def test_samples_share_one_prefill_even_without_prefix_sharing():
    assert drive(PagedScheduler(100, 64, 999, False, True), [[(list(range(37)), 2, 8)]]) == (8, 37 + 8)


def test_the_longest_rows_start_first_and_rows_with_a_common_prefix_stay_together():
    prompts = {"short": [1] * 20, "twin": [2] * 32 + [1], "middle": [3] * 20, "long": [2] * 32 + [2]}
    new_tokens = {"short": 2, "twin": 1, "middle": 5, "long": 9}
    scheduler = PagedScheduler(99, 1, 999, True, True)
    scheduler.add([Sequence(0, each, len(each), len(each) + new_tokens[name], name) for name, each in prompts.items()])
    started = []
    while not scheduler.idle:
        (span,) = scheduler.schedule().spans
        started.append(span.sequence.work)
        scheduler.release(span.sequence)
    assert started == ["long", "twin", "middle", "short"]
