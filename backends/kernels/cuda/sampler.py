"""Samples and scores tokens on the device, with the host sampler's random stream. One program handles one draw.

A step leaves out `adjust` and `find_floors` when none of its draws needs them. They change no bit of such a draw.
"""

import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.filters import (
    DRAW_STEP,
    FIELDS,
    FILTERS_FIRST,
    FREQUENCY,
    MIN_P,
    OUTPUT,
    PRESENCE,
    RANGES,
    REPETITION,
    SEED,
    STEP,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    best_by_lane,
    order_of,
    read_scores,
    scores_of,
    setting,
)

_GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
# The highest id that a key of `_rank_of` has room for.
_ID_BITS, _LAST_ID = tl.constexpr(24), tl.constexpr(2**24 - 1)


@triton.jit
def _masked(
    Logits: tl.tensor, Masks: tl.tensor, token: tl.tensor, vocabulary: tl.tensor, words: tl.tensor
) -> tl.tensor:
    allowed = (tl.load(Masks + token // 32, token // 32 < words, -1) >> (token % 32)) & 1
    return tl.where(allowed == 1, tl.load(Logits + token, token < vocabulary, 0.0), -float("inf"))


@triton.jit
def _read_ids(Ids: tl.tensor, at: tl.tensor, stop: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """Load token ids. Virtual tokens, and entries past `stop`, read as `vocabulary`."""
    index = at + tl.arange(0, STEP)
    return tl.minimum(tl.load(Ids + index, index < stop, vocabulary), vocabulary).to(tl.int32)


@triton.jit(do_not_specialize=["first", "words"])
def adjust(
    Logits: tl.tensor, Draws: tl.tensor, Masks: tl.tensor, History: tl.tensor, Biased: tl.tensor, Amounts: tl.tensor,
    Counts: tl.tensor, Scores: tl.tensor, first: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, words: tl.tensor,
) -> None:  # fmt: skip
    """Gives each draw a row of `Scores`: its logits under its mask, penalties and biases. `Counts` is scratch space."""
    draw = tl.program_id(0).to(tl.int64)
    Draw, Masks = Draws + FIELDS * draw, Masks + draw * words
    Logits, Scores, Counts = scores_of(Logits, Draw, first, stride), Scores + draw * stride, Counts + draw * stride
    for at in range(0, vocabulary, STEP):
        token = at + tl.arange(0, STEP)
        tl.store(Scores + token, _masked(Logits, Masks, token, vocabulary, words), token < vocabulary)
    tl.debug_barrier()  # Each barrier waits for other threads' writes.
    Ranges, penalty = Draw + RANGES, setting(Draw, REPETITION).to(tl.float32)
    output, stop = tl.load(Ranges + 1), tl.load(Ranges + 2)
    for start in range(tl.load(Ranges), stop, STEP):
        # A token that has come several times is given the same score each time.
        seen = _read_ids(History, start, stop, vocabulary)
        old = _masked(Logits, Masks, seen, vocabulary, words)
        tl.store(Scores + seen, tl.where(old < 0, old * penalty, tl.div_rn(old, penalty)), seen < vocabulary)
        tl.store(Counts + seen, 0, seen < vocabulary)
    presence, frequency = setting(Draw, PRESENCE), setting(Draw, FREQUENCY)
    if (presence != 0) | (frequency != 0):
        tl.debug_barrier()
        for start in range(output, stop, STEP):
            seen = _read_ids(History, start, stop, vocabulary)
            tl.atomic_add(Counts + seen, 1, seen < vocabulary)
        tl.debug_barrier()
        for start in range(output, stop, STEP):
            # Only one occurrence of a token gets its count.
            seen = _read_ids(History, start, stop, vocabulary)
            count = tl.atomic_xchg(Counts + seen, tl.zeros_like(seen), seen < vocabulary)
            has_count = (seen < vocabulary) & (count > 0)
            tl.store(
                Scores + seen,
                tl.load(Scores + seen, has_count) - (presence + frequency * count).to(tl.float32),
                has_count,
            )
    tl.debug_barrier()
    stop = tl.load(Ranges + 4)
    for start in range(tl.load(Ranges + 3), stop, STEP):
        biased, index = _read_ids(Biased, start, stop, vocabulary), start + tl.arange(0, STEP)
        new = tl.load(Scores + biased, biased < vocabulary, 0.0) + tl.load(Amounts + index, index < stop, 0.0)
        tl.store(Scores + biased, new, biased < vocabulary)


@triton.jit
def _scramble(counter: tl.tensor) -> tl.tensor:
    """The output function of SplitMix64."""
    counter = (counter ^ (counter >> 30)) * 0xBF58476D1CE4E5B9
    counter = (counter ^ (counter >> 27)) * 0x94D049BB133111EB
    return counter ^ (counter >> 31)


@triton.jit
def _log_wait(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """log(-log(1 - u)) for the token's uniform u, computed so that float32 is accurate at both ends of u."""
    bits = (_scramble(stream + (token + 1).to(tl.uint64) * _GOLDEN) >> 12).to(tl.int64)
    u, rest = (bits.to(tl.float32) + 0.5) * 2.0**-52, ((2**52 - bits).to(tl.float32) - 0.5) * 2.0**-52
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.log(tl.where(u < 1 / 32, series, -tl.log(rest)))


@triton.jit
def _comes_before(score: tl.tensor, token: tl.tensor, other_score: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Top-p's order: by score, with ties going to the higher id."""
    return (score > other_score) | ((score == other_score) & (token > other))


@triton.jit
def _winner(best: tl.tensor, tokens: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """The best token. Always a valid id, even for NaN scores, since the next step reads it before the host checks."""
    return tl.min(tl.where(best == tl.max(best), tokens, vocabulary - 1))


@triton.jit
def _sample(Scores: tl.tensor, Draw: tl.tensor, floor: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """Exponential sampling: each token waits a random time, shorter by its weight, and the first to arrive wins.

    Top-p needs no threshold. A winner that it keeps is also the first among those that it keeps. If the tokens before
    the winner already weigh enough, the race is run again among them, with the same waits.
    """
    seed, step = tl.load(Draw + SEED).to(tl.uint64), tl.load(Draw + DRAW_STEP).to(tl.uint64)
    stream, top = _scramble(seed + step * _GOLDEN), tl.max(best_by_lane(Scores, vocabulary))
    # Measured from the top, a tiny temperature cannot overflow.
    inverse_temperature = (1 / tl.maximum(setting(Draw, TEMPERATURE), 1e-30)).to(tl.float32)
    filter_scale = tl.where(setting(Draw, FILTERS_FIRST) > 0, 1.0, inverse_temperature)
    top_p, min_p_gap = setting(Draw, TOP_P), tl.log(setting(Draw, MIN_P)).to(tl.float32)
    # Only the tokens before this one run.
    chosen_score, chosen, again = floor, -1, True
    while again:
        best, winners = tl.full([STEP], -float("inf"), tl.float32), tl.zeros([STEP], tl.int32)
        for at in range(0, vocabulary, STEP):
            score, token = read_scores(Scores, at, vocabulary), at + tl.arange(0, STEP)
            runs = _comes_before(score, token, chosen_score, chosen) & ((score - top) * filter_scale >= min_p_gap)
            speed = (score - top) * inverse_temperature - _log_wait(stream, token)
            better = runs & (speed > best)
            best, winners = tl.where(better, speed, best), tl.where(better, token, winners)
        chosen, again = _winner(best, winners, vocabulary), False
        if top_p < 1:
            chosen_score = tl.load(Scores + chosen)
            total, before = tl.zeros([STEP], tl.float32), tl.zeros([STEP], tl.float32)
            for at in range(0, vocabulary, STEP):
                score, token = read_scores(Scores, at, vocabulary), at + tl.arange(0, STEP)
                weight = tl.where(score >= floor, tl.exp((score - top) * filter_scale), 0.0)
                total += weight
                before += tl.where(_comes_before(score, token, chosen_score, chosen), weight, 0.0)
            again = (tl.sum(before) > 0) & (tl.sum(before) >= top_p * tl.sum(total))
    return chosen


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["Tokens"])
def choose(
    Scores: tl.tensor, Draws: tl.tensor, Floors: tl.tensor, Tokens: tl.tensor, Drawn: tl.tensor, first: tl.tensor,
    stride: tl.tensor, vocabulary: tl.tensor,
) -> None:  # fmt: skip
    """Sample each draw's token, or take the greedy one. `Floors` is read only for draws with top-k."""
    Draw = Draws + FIELDS * tl.program_id(0)
    Scores = scores_of(Scores, Draw, first, stride)
    if setting(Draw, TEMPERATURE) > 0:
        floor = tl.load(Floors + tl.program_id(0), setting(Draw, TOP_K) > 0, -float("inf"))
        chosen = _sample(Scores, Draw, floor, vocabulary)
    else:
        best, winners = tl.full([STEP], -float("inf"), tl.float32), tl.zeros([STEP], tl.int32)
        for at in range(0, vocabulary, STEP):
            score = read_scores(Scores, at, vocabulary)
            best, winners = (
                tl.where(score > best, score, best),
                tl.where(score > best, at + tl.arange(0, STEP), winners),
            )
        chosen = _winner(best, winners, vocabulary)
    tl.store(Tokens + tl.program_id(0), chosen)
    tl.store(Drawn + tl.load(Draw + OUTPUT), chosen)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["Rows", "Tokens", "Logprobs", "Greedy"])
def score(
    Logits: tl.tensor, Rows: tl.tensor, Tokens: tl.tensor, Logprobs: tl.tensor, Greedy: tl.tensor,
    Normalizers: tl.tensor, first: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor,
) -> None:  # fmt: skip
    """Compute tokens' log-probabilities. Sampled tokens use this too, so that scoring them later gives equal bits."""
    index = tl.program_id(0)
    Logits, chosen = Logits + (tl.load(Rows + index) - first) * stride, tl.load(Tokens + index)
    chosen_logit = tl.load(Logits + chosen, chosen < vocabulary, float("nan"))
    top, total, better = tl.full([STEP], -1e30, tl.float32), tl.zeros([STEP], tl.float32), tl.zeros([STEP], tl.int32)
    for at in range(0, vocabulary, STEP):
        logit = read_scores(Logits, at, vocabulary)
        higher = tl.maximum(top, logit)
        top, total = higher, total * tl.exp(top - higher) + tl.exp(logit - higher)
        better |= ((logit > chosen_logit) | ((logit == chosen_logit) & (at + tl.arange(0, STEP) < chosen))).to(tl.int32)
    highest = tl.max(top)
    log_total = tl.log(tl.sum(total * tl.exp(top - highest)))
    tl.store(Logprobs + index, chosen_logit - highest - log_total)
    tl.store(Greedy + index, 1 - tl.max(better))
    tl.store(Normalizers + 2 * index, highest)
    tl.store(Normalizers + 2 * index + 1, log_total)


@triton.jit
def _rank_of(Logits: tl.tensor, token: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """A key that sorts tokens by their logit, under which the lower id wins a tie. Past the vocabulary it is -1."""
    order = order_of(tl.load(Logits + token, token < vocabulary, 0.0)).to(tl.int64)
    return tl.where(token < vocabulary, (order << _ID_BITS) + (token ^ _LAST_ID), -1)


@triton.jit(do_not_specialize=["first", "count"], do_not_specialize_on_alignment=["Rows", "Out"])
def likeliest(
    Logits: tl.tensor, Rows: tl.tensor, Normalizers: tl.tensor, Out: tl.tensor, first: tl.tensor, stride: tl.tensor,
    vocabulary: tl.tensor, count: tl.tensor, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """List the top log-probabilities, after `score`. Each lane tracks its best token; only the winning lane rereads."""
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, STEP)
    Logits, best = Logits + (tl.load(Rows + index) - first) * stride, tl.full([STEP], -1, tl.int64)
    highest, log_total = tl.load(Normalizers + 2 * index), tl.load(Normalizers + 2 * index + 1)
    for at in range(0, vocabulary, STEP):
        best = tl.maximum(best, _rank_of(Logits, at + lane, vocabulary))
    for rank in range(0, count):
        winner = tl.max(best)
        token = ((winner & _LAST_ID) ^ _LAST_ID).to(tl.int32)
        logprob = tl.load(Logits + token) - highest - log_total
        tl.store(Out + 2 * (index * count + rank), token)
        tl.store(Out + 2 * (index * count + rank) + 1, logprob.to(tl.int32, bitcast=True))
        others = _rank_of(Logits, token % STEP + tl.arange(0, ROUNDS) * STEP, vocabulary)
        best = tl.where(best == winner, tl.max(tl.where(others < winner, others, -1)), best)
