from fractions import Fraction

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from rowmill.runner.search import cosines, neighbours, threads, vector_repeats
from rowmill.runner.search.cosines import Vectors
from rowmill.runner.search.neighbours import nearest_neighbours
from rowmill.runner.search.vector_repeats import repeated_vectors
from tests.support.marks import slow_except


def tiles(values, size):
    return [
        Vectors.of(values[at : at + size], np.arange(len(values))[at : at + size]) for at in range(0, len(values), size)
    ]


def search(queries, corpus, k, size=100):
    with threads.parallel_map() as mapped:
        return nearest_neighbours(*tiles(queries, len(queries)), tiles(corpus, size), k, mapped)


def corpus_of(kind, generator, width=48):
    values = generator.normal(size=(1500, width))
    if kind == "closer than float32 can tell":
        values = values[0] + 1e-6 * values
    elif kind == "copies":
        values = values[generator.integers(7, size=len(values))]
    elif kind == "any length":
        values *= 10.0 ** generator.integers(-36, 36, size=(len(values), 1))
    elif kind == "sparse":
        values = np.eye(width)[generator.integers(width - 8, size=len(values))]
    return values.astype(np.float32)


KINDS = ["random", "closer than float32 can tell", "copies", "any length", "sparse"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", slow_except([10], [1, 10, 2000]))
def test_the_neighbours_are_those_of_brute_force(kind, k):
    generator = np.random.default_rng(0)
    corpus, queries = corpus_of(kind, generator), generator.normal(size=(20, 48)).astype(np.float32)
    if kind == "sparse":
        queries = np.eye(48, dtype=np.float32)[-20:]
    expected = 1 - cdist(queries.astype(float), corpus.astype(float), "cosine")
    order = np.argsort(-expected, axis=1, kind="stable")[:, :k]
    found = search(queries, corpus, k)
    assert found.rows.tolist() == np.arange(20).repeat(order.shape[1]).tolist()
    assert found.similarities == pytest.approx(np.take_along_axis(expected, order, 1).ravel(), abs=1e-13)
    assert found.others.tolist() == order.ravel().tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_no_bit_follows_the_tiles_the_threads_or_the_other_queries(kind, monkeypatch):
    generator = np.random.default_rng(1)
    corpus, queries = corpus_of(kind, generator), corpus_of("random", generator)[:40]
    whole = search(queries, corpus, 5, size=len(corpus))
    assert search(queries[7:8], corpus, 5).similarities.tobytes() == whole.similarities[35:40].tobytes()
    monkeypatch.setattr(threads, "thread_count", lambda: 5)
    monkeypatch.setattr(neighbours, "_QUERIES_PER_TASK", 13)
    monkeypatch.setattr(cosines, "_EXACT_ROWS", 3)
    assert [column.tobytes() for column in search(queries, corpus, 5, size=97)] == [c.tobytes() for c in whole]


@pytest.mark.parametrize("width", [1, 2, 383, 512, 513, 4096])
def test_the_sums_are_exact_even_for_the_largest_digits(width):
    values = np.nextafter(np.ones((2, width)), 0) - np.random.default_rng(2).random((2, width)) / 1024
    digits = Vectors.of(values, np.arange(2)).digits.digits.reshape(4, width)
    whole_numbers = digits.astype(np.int64).astype(object)
    assert [list(map(Fraction, row)) for row in digits @ digits.T] == (whole_numbers @ whole_numbers.T).tolist()
    assert search(values, values, 1).similarities.tolist() == [1, 1]


def test_only_finite_vectors_that_are_not_zero_count():
    values = np.array([[0, 0], [1e-45, 0], [np.nan, 1], [3e38, 3e38], [np.inf, 1], [1, 2]], np.float32)
    (vectors,) = tiles(values, 10)
    assert vectors.positions.tolist() == [1, 3, 5]
    assert np.linalg.norm(vectors.units, axis=1) == pytest.approx(1)
    assert search(np.array([[1e300, 0]]), np.array([[0, 1e-320], [1e-320, 0]]), 1).others.tolist() == [1]


@pytest.mark.parametrize("size", slow_except([37], [1, 37, 600]))
def test_a_vector_is_dropped_for_the_first_kept_one_that_is_similar(size, monkeypatch):
    monkeypatch.setattr(vector_repeats, "_STORED_ROWS", 16)
    values = np.random.default_rng(3).normal(size=(300, 5)).astype(np.float32)
    similarity, kept, expected = 1 - cdist(values.astype(float), values.astype(float), "cosine"), [], []
    for row in range(len(values)):
        matches = [(row, other) for other in kept if similarity[row, other] >= 0.85]
        expected += matches[:1]
        kept += [] if matches else [row]
    with threads.parallel_map() as mapped:
        found = repeated_vectors(tiles(values, size), 0.85, mapped)
    assert len(kept) > 50 < len(expected)
    assert list(zip(found.rows, found.others, strict=True)) == expected
    assert found.similarities == pytest.approx(similarity[found.rows, found.others], abs=1e-13)
