from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rowmill.backends.kernels.cpu.sampler import apply_filters, draw_tokens, penalize
from rowmill.backends.kernels.reference.sampler import draw_token
from rowmill.backends.types.outputs import BIAS, DrawSettings, LogitBias, SamplingBatch
from tests.support.draws import random_draws

seeds = st.integers(0, 2**32)


def random_logits(seed, size, spread):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


def warpers(top_k=0, top_p=1.0, min_p=0.0):
    chosen = [(TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p < 1 and top_p), (MinPLogitsWarper, min_p)]
    return [kind(value) for kind, value in chosen if value]


def through(processors, logits, history=()):
    # In float64, so that the reference's own cumulative sum does not move the border.
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for processor in processors:
        scores = processor(torch.tensor([history], dtype=torch.long), scores)
    return scores[0]


def draw_many(logits, count, temperature=1.0, vocabulary=None, by="seed", history=(), **settings):
    counters = [(index, 0) if by == "seed" else (7, index) for index in range(count)]
    draws = replace(
        SamplingBatch.of([DrawSettings(temperature, **settings)] * count, vocabulary or len(logits)),
        outputs=np.zeros(count, np.int64),
        counters=np.array(counters, np.uint64),
        logit_bias=LogitBias(
            np.array(history, np.int64), np.zeros(0, BIAS), np.tile([0, len(history), len(history), 0, 0], (count, 1))
        ),
    )
    return [each.tolist() for each in draw_tokens(logits[None], 0, draws)[:2]]


@given(
    seeds,
    st.sampled_from([5, 321, 50257]),
    st.sampled_from([0.01, 1, 4, 30]),
    st.sampled_from([0, 1, 2, 40, 60000]),
    st.sampled_from([1.0, 0.99, 0.9, 0.5, 1e-6]),
    st.sampled_from([0.0, 0.001, 0.2, 1.0]),
)
def test_filters_keep_the_tokens_that_transformers_keeps(seed, size, spread, top_k, top_p, min_p):
    scores = random_logits(seed, size, spread)
    expected = through(warpers(top_k, top_p, min_p), scores).isfinite().numpy()
    apply_filters(scores, top_k, top_p, min_p)
    assert np.array_equal(np.isfinite(scores), expected)


@pytest.mark.parametrize("top_p", [0.1, 0.5, 0.93])
def test_top_p_takes_the_higher_ids_of_equal_scores(top_p):
    scores = np.random.default_rng(0).integers(0, 4, 1001).astype(np.float32) / 1000
    order = np.argsort(scores, kind="stable")[::-1]
    weights = np.exp(scores[order].astype(np.float64))
    count = np.searchsorted(np.cumsum(weights), top_p * weights.sum()) + 1
    apply_filters(scores, 0, top_p, 0.0)
    assert set(np.flatnonzero(np.isfinite(scores))) == set(order[:count])


def test_top_k_keeps_ties_as_transformers_does():
    scores = np.array([1, 3, 2, 2, 0, 2], np.float32)
    expected = through(warpers(top_k=2), scores).tolist()
    apply_filters(scores, 2, 1.0, 0.0)
    assert scores.tolist() == expected


@given(seeds, st.lists(st.integers(0, 49), min_size=1), st.sampled_from([0.5, 1.3, 10.0]))
def test_repetition_penalty_equals_transformers(seed, history, penalty):
    logits = random_logits(seed, 50, 3)
    scores = logits.copy()
    penalize(scores, logits, np.array(history), penalty)
    assert scores == pytest.approx(through([RepetitionPenaltyLogitsProcessor(penalty)], logits, history), rel=1e-6)


@pytest.mark.parametrize("by", ["seed", "step"])
@pytest.mark.parametrize(
    ("temperature", "filters", "filter_first"),
    [
        (1.0, {}, False),
        (0.7, {"top_k": 12}, False),
        (1.6, {"top_p": 0.8}, False),
        (1.6, {"top_p": 0.8}, True),
        (1.3, {"top_k": 20, "top_p": 0.95, "min_p": 0.1}, False),
    ],
)
def test_frequencies_follow_transformers_distribution(temperature, filters, filter_first, by):
    logits, count, history = random_logits(1, 30, 1.2), 40_000, (3, 24)
    heat, cuts = [TemperatureLogitsWarper(temperature)], warpers(**filters)
    processors = [RepetitionPenaltyLogitsProcessor(1.5), *(cuts + heat if filter_first else heat + cuts)]
    expected = through(processors, logits, history).softmax(0).numpy() * count
    tokens, _ = draw_many(
        logits,
        count,
        temperature,
        by=by,
        history=history,
        repetition_penalty=1.5,
        filter_before_temperature=filter_first,
        **filters,
    )
    observed = np.bincount(tokens, minlength=len(logits))
    assert not observed[expected == 0].any()
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_uniform_logits_give_independent_tokens_from_step_to_step():
    tokens, _ = draw_many(np.zeros(8, np.float32), 20_000, by="step")
    assert chisquare(np.bincount(np.array(tokens[::2]) * 8 + tokens[1::2], minlength=64)).pvalue > 0.001


def test_the_log_probability_is_the_unmodified_models():
    logits = random_logits(2, 1000, 3)
    tokens, logprobs = draw_many(logits, 20, 2.0, top_k=50, history=(1, 2), repetition_penalty=2.0)
    assert logprobs == pytest.approx(torch.tensor(logits).log_softmax(0)[tokens].tolist(), abs=1e-5)


@pytest.mark.parametrize("temperature", [0.0, 1e-40, 1.0])
def test_ids_of_a_padded_vocabulary_are_never_drawn(temperature):
    logits = np.array([0, 1, 0.5, 50, 50], np.float32)
    assert set(draw_many(logits, 200, temperature, vocabulary=3)[0]) == ({0, 1, 2} if temperature == 1 else {1})


@pytest.mark.parametrize("size", [37, 5000])
def test_the_plain_twin_draws_the_same_tokens(size):
    logits, draws = random_draws(400, size)
    assert draw_tokens(logits, 0, draws).tokens.tolist() == [
        draw_token(logits[output], draws, draw) for draw, output in enumerate(draws.outputs)
    ]
