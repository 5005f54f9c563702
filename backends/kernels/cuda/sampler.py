"""Chooses and scores tokens on the device, with the host sampler's random stream. One program has one draw.

A step leaves out `adjust` and `find_cuts` when none of its draws needs them. They change no bit of such a draw.
"""

import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.filters import STEP, best_by_lane, inverse_temperatures, rank_key, read_scores

_GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
# The highest that a rank key has room for.
_LAST_ID = tl.constexpr(2**24 - 1)


@triton.jit(do_not_specialize=["words"], do_not_specialize_on_alignment=["Rows", "Settings"])
def adjust(
    Logits: tl.tensor, Rows: tl.tensor, Settings: tl.tensor, Masks: tl.tensor, Histories: tl.tensor, Offsets: tl.tensor,
    Shifted: tl.tensor, Amounts: tl.tensor, ShiftOffsets: tl.tensor, Scores: tl.tensor, stride: tl.tensor,
    vocabulary: tl.tensor, words: tl.tensor,
) -> None:  # fmt: skip
    """Gives each draw a row of `Scores`: its logits under its mask, its repetition penalty and its shifts."""
    draw = tl.program_id(0).to(tl.int64)
    Logits, Scores, Masks = Logits + tl.load(Rows + draw) * stride, Scores + draw * stride, Masks + draw * words
    for at in range(0, vocabulary, STEP):
        token = at + tl.arange(0, STEP)
        allowed = (tl.load(Masks + token // 32, token // 32 < words, -1) >> (token % 32)) & 1
        score = tl.where(allowed == 1, read_scores(Logits, at, vocabulary), -float("inf"))
        tl.store(Scores + token, score, token < vocabulary)
    tl.debug_barrier()  # Other threads have written the scores.
    penalty, end = tl.load(Settings + 6 * draw + 4).to(tl.float32), tl.load(Offsets + draw + 1)
    for first in range(tl.load(Offsets + draw), end, STEP):
        index = first + tl.arange(0, STEP)
        seen = tl.load(Histories + index, index < end, vocabulary)
        old = tl.load(Scores + seen, seen < vocabulary, 0.0)
        tl.store(Scores + seen, tl.where(old < 0, old * penalty, tl.div_rn(old, penalty)), seen < vocabulary)
    tl.debug_barrier()
    end = tl.load(ShiftOffsets + draw + 1)
    for first in range(tl.load(ShiftOffsets + draw), end, STEP):
        index = first + tl.arange(0, STEP)
        shifted = tl.load(Shifted + index, index < end, vocabulary)
        new = tl.load(Scores + shifted, shifted < vocabulary, 0.0) + tl.load(Amounts + index, index < end, 0.0)
        tl.store(Scores + shifted, new, shifted < vocabulary)


@triton.jit
def _scramble(counter: tl.tensor) -> tl.tensor:
    """The output function of SplitMix64."""
    counter = (counter ^ (counter >> 30)) * 0xBF58476D1CE4E5B9
    counter = (counter ^ (counter >> 27)) * 0x94D049BB133111EB
    return counter ^ (counter >> 31)


@triton.jit
def _log_wait(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The logarithm of -log(1 - u) for the token's uniform u. Each end of u is taken so that float32 holds it."""
    bits = (_scramble(stream + (token + 1).to(tl.uint64) * _GOLDEN) >> 12).to(tl.int64)
    u, rest = (bits.to(tl.float32) + 0.5) * 2.0**-52, ((2**52 - bits).to(tl.float32) - 0.5) * 2.0**-52
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.log(tl.where(u < 1 / 32, series, -tl.log(rest)))


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["Rows", "Outputs", "Settings", "Tokens"])
def choose(
    Scores: tl.tensor, Rows: tl.tensor, Outputs: tl.tensor, Settings: tl.tensor, Counters: tl.tensor, Cuts: tl.tensor,
    Tokens: tl.tensor, Drawn: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, first: tl.tensor,
) -> None:  # fmt: skip
    """Exponential sampling: each token waits a random time, shorter by its weight, and the first to arrive wins."""
    draw = tl.program_id(0).to(tl.int64)
    Scores, Settings = Scores + tl.load(Rows + draw) * stride, Settings + 6 * draw
    best, winner = tl.full([STEP], -float("inf"), tl.float32), tl.zeros([STEP], tl.int32)
    if tl.load(Settings) > 0:
        seed, step = tl.load(Counters + 2 * draw).to(tl.uint64), tl.load(Counters + 2 * draw + 1).to(tl.uint64)
        stream, top = _scramble(seed + step * _GOLDEN), tl.max(best_by_lane(Scores, vocabulary))
        coldness, filters_coldness = inverse_temperatures(Settings)
        cut, min_p_gap = tl.load(Cuts + draw), tl.log(tl.load(Settings + 3)).to(tl.float32)
        for at in range(0, vocabulary, STEP):
            score, token = read_scores(Scores, at, vocabulary), at + tl.arange(0, STEP)
            kept = (rank_key(score, token) >= cut) & ((score - top) * filters_coldness >= min_p_gap)
            speed = (score - top) * coldness - _log_wait(stream, token)
            better = kept & (speed > best)
            best, winner = tl.where(better, speed, best), tl.where(better, token, winner)
    else:
        for at in range(0, vocabulary, STEP):
            score = read_scores(Scores, at, vocabulary)
            best, winner = tl.where(score > best, score, best), tl.where(score > best, at + tl.arange(0, STEP), winner)
    # Whatever the scores, this is an id of the vocabulary: the next step reads it before the host can object.
    chosen = tl.min(tl.where(best == tl.max(best), winner, vocabulary - 1))
    tl.store(Tokens + draw, chosen)
    tl.store(Drawn + first + tl.load(Outputs + draw), chosen)


@triton.jit(do_not_specialize_on_alignment=["Rows", "Tokens", "Logprobs", "Greedy"])
def score(
    Logits: tl.tensor, Rows: tl.tensor, Tokens: tl.tensor, Logprobs: tl.tensor, Greedy: tl.tensor,
    Normalizers: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor,
) -> None:  # fmt: skip
    """Drawn tokens come here too, so that scoring one repeats its bits."""
    index = tl.program_id(0)
    Logits, chosen = Logits + tl.load(Rows + index) * stride, tl.load(Tokens + index)
    own = tl.load(Logits + chosen, chosen < vocabulary, float("nan"))
    top, total, better = tl.full([STEP], -1e30, tl.float32), tl.zeros([STEP], tl.float32), tl.zeros([STEP], tl.int32)
    for at in range(0, vocabulary, STEP):
        logit = read_scores(Logits, at, vocabulary)
        higher = tl.maximum(top, logit)
        top, total = higher, total * tl.exp(top - higher) + tl.exp(logit - higher)
        better |= ((logit > own) | ((logit == own) & (at + tl.arange(0, STEP) < chosen))).to(tl.int32)
    highest = tl.max(top)
    log_total = tl.log(tl.sum(total * tl.exp(top - highest)))
    tl.store(Logprobs + index, own - highest - log_total)
    tl.store(Greedy + index, 1 - tl.max(better))
    tl.store(Normalizers + 2 * index, highest)
    tl.store(Normalizers + 2 * index + 1, log_total)


@triton.jit
def _order_of(Logits: tl.tensor, token: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """A rank key under which the lower id wins a tie, and -1 past the vocabulary."""
    return tl.where(
        token < vocabulary, rank_key(tl.load(Logits + token, token < vocabulary, 0.0), token ^ _LAST_ID), -1
    )


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["Rows", "Out"])
def likeliest(
    Logits: tl.tensor, Rows: tl.tensor, Normalizers: tl.tensor, Out: tl.tensor, stride: tl.tensor,
    vocabulary: tl.tensor, count: tl.tensor, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """Follows `score`. Each lane knows its best token, and only the lane that has just won is read again."""
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, STEP)
    Logits, best = Logits + tl.load(Rows + index) * stride, tl.full([STEP], -1, tl.int64)
    highest, log_total = tl.load(Normalizers + 2 * index), tl.load(Normalizers + 2 * index + 1)
    for at in range(0, vocabulary, STEP):
        best = tl.maximum(best, _order_of(Logits, at + lane, vocabulary))
    for rank in range(0, count):
        winner = tl.max(best)
        token = ((winner & _LAST_ID) ^ _LAST_ID).to(tl.int32)
        logprob = tl.load(Logits + token) - highest - log_total
        tl.store(Out + 2 * (index * count + rank), token)
        tl.store(Out + 2 * (index * count + rank) + 1, logprob.to(tl.int32, bitcast=True))
        others = _order_of(Logits, token % STEP + tl.arange(0, ROUNDS) * STEP, vocabulary)
        best = tl.where(best == winner, tl.max(tl.where(others < winner, others, -1)), best)
