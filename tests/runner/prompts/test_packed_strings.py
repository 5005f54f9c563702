import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from rowmill.runner import decode_codes, decode_vector, encode_codes, encode_vector
from rowmill.runner.prompts.packed_strings import from_base16384, to_base16384


def test_base16384s_published_example():
    assert to_base16384(b"hello!!") == "栙擆羼漡"


@given(st.binary(max_size=40))
def test_base16384_round_trips(data):
    assert from_base16384(to_base16384(data)) == data


@pytest.mark.slow
@given(arrays(np.float16, st.integers(0, 50), elements=st.floats(-60_000, 60_000, width=16)))
def test_vectors_round_trip(vector):
    assert np.array_equal(decode_vector(encode_vector(vector)), vector)


@pytest.mark.slow
@given(arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, min_side=0)))
def test_codes_round_trip(codes):
    assert np.array_equal(decode_codes(encode_codes(codes)), codes)


def test_a_string_that_expands_to_gigabytes_is_refused():
    piece = lzma.compress(bytes(1 << 24), lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 0}])
    # Without its end mark, a stream can be followed by another.
    with pytest.raises(ValueError, match="expands to more than"):
        decode_vector(to_base16384(piece[:-1] * 256 + b"\0"))
