"""`RaggedArray` against Python's lists."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rowmill.backends.types.sequence import RaggedArray

_edits = st.tuples(st.booleans(), st.dictionaries(st.integers(0, 5), st.sampled_from([0, 1, 7, 900]), min_size=1))


@given(st.lists(_edits, max_size=30), st.sampled_from([0, 3]))
def test_rows_keep_their_values_as_they_grow_shrink_and_move(edits, spare):
    ragged, expected, random = RaggedArray(np.int64, spare), [[] for _ in range(6)], np.random.default_rng(0)
    for slot in range(6):
        ragged[slot] = ()
    for replaces, sizes in edits:
        new = {slot: random.integers(99, size=size) for slot, size in sizes.items()}
        if not replaces:
            ragged.extend(np.array([*sizes]), np.array([*sizes.values()]), np.concatenate([*new.values()]))
        for slot, values in new.items():
            if replaces:
                ragged[slot] = values
            expected[slot] = expected[slot] * (not replaces) + values.tolist()
    slots, lengths = np.arange(6), np.array(list(map(len, expected)))
    assert [ragged[slot].tolist() for slot in slots] == expected
    assert ragged.take(slots, lengths // 2, lengths).tolist() == [v for row in expected for v in row[len(row) // 2 :]]
    assert ragged.padded(slots, lengths).tolist() == [row + [0] * (max(lengths) - len(row)) for row in expected]
