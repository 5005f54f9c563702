"""Samples and scores tokens on the host.

A draw depends only on one row's logits, its settings, its seed and the step: there is no RNG state. The filters keep
the same tokens as transformers', in the same order, without sorting the vocabulary.
"""

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import kernel, parallel_kernel, subroutine
from rowmill.backends.kernels.cpu.simd import address_of, exp, max_at, sum_at
from rowmill.backends.kernels.cpu.threads import PARALLEL_LOCK
from rowmill.backends.types.outputs import ALTERNATIVE, LogitBias, SampledTokens, SamplingBatch, ScoredTokens

_BUCKETS = 2048
# Most of a vocabulary has no chance, and is skipped this many tokens at a time.
_STRETCH = 64
_BUCKETS_PER_NAT = 48
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_DROPPED = np.float32(-np.inf)


def draw_tokens(logits: np.ndarray, first: int, sampling: SamplingBatch) -> SampledTokens:
    """`logits` has a row for each output from `first` on."""
    # Without counters, the code for sampling is not compiled.
    counters = sampling.counters if sampling.setting("temperature").any() else None
    logit_bias, rows = sampling.logit_bias or LogitBias.none(len(sampling.outputs)), sampling.outputs - first
    biases = (logit_bias.biases[field].copy() for field in ("token", "amount"))
    arguments = (
        sampling.settings,
        counters,
        sampling.masks.view(np.uint32),
        logit_bias.history,
        *biases,
        logit_bias.ranges,
    )
    with PARALLEL_LOCK:
        tokens, logprobs = _draw_all(logits, sampling.vocabulary, rows, *arguments)
        return SampledTokens(tokens, logprobs, _alternatives(logits, rows, sampling.top))


def score_tokens(logits: np.ndarray, rows: np.ndarray, tokens: np.ndarray, top: int = 0) -> ScoredTokens:
    with PARALLEL_LOCK:
        logprobs, greedy = _score_all(logits, rows, tokens)
        return ScoredTokens(logprobs, greedy, _alternatives(logits, rows, top))


def _alternatives(logits: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray | None:
    if not count:
        return None
    result = np.empty((len(rows), count), ALTERNATIVE)
    result["token"], result["logprob"] = _likeliest(logits, rows, count)
    return result


@subroutine
def _exponentials(scores: np.ndarray, top: float, out: np.ndarray) -> np.float32:
    for token in range(len(scores)):
        out[token] = exp(scores[token] - top)
    return sum_at(address_of(out), len(scores))


@subroutine
def _normalizers(logits: np.ndarray) -> tuple[np.float32, np.float64]:
    """(max, log of the sum of exp(logits - max)). A log-probability is the logit minus both, in that order."""
    top = max_at(address_of(logits), len(logits))
    return top, np.log(np.float64(_exponentials(logits, top, np.empty_like(logits))))


@subroutine
def _log_probability(logits: np.ndarray, token: int) -> np.float32:
    top, total = _normalizers(logits)
    return np.float32(np.float64(logits[token]) - top - total)


@kernel
def penalize(scores: np.ndarray, logits: np.ndarray, history: np.ndarray, penalty: float) -> None:
    factor = np.float32(penalty)
    for token in history:
        if token < len(scores):
            scores[token] = logits[token] * factor if logits[token] < 0 else logits[token] / factor


@subroutine
def _apply_biases(
    scores: np.ndarray, output: np.ndarray, biased: np.ndarray, amounts: np.ndarray, presence: float, frequency: float
) -> None:
    """A token's bias and its penalties for being in `output` are summed in float64, and added as one."""
    counts = np.zeros(len(scores), np.int32)
    for token in output:
        if token < len(scores):
            counts[token] += 1
    for index in range(len(biased) + len(output)):
        is_biased = index < len(biased)
        token = biased[index] if is_biased else output[index - len(biased)]
        if token < len(scores) and (is_biased or counts[token]):
            penalty = presence + frequency * counts[token] if counts[token] else 0.0
            scores[token] += np.float32((amounts[index] if is_biased else 0.0) - penalty)
            counts[token] = 0


@subroutine
def _apply_mask(scores: np.ndarray, mask: np.ndarray) -> None:
    for word in range(len(mask)):
        bits, chunk = mask[word], scores[word * 32 : word * 32 + 32]
        if bits != 0xFFFFFFFF:
            for bit in range(len(chunk)):
                chunk[bit] = chunk[bit] if (bits >> np.uint32(bit)) & np.uint32(1) else _DROPPED


@subroutine
def _bucket(score: float, top: float) -> int:
    depth = (top - score) * np.float32(_BUCKETS_PER_NAT)
    return int(depth) if depth < _BUCKETS - 1 else _BUCKETS - 1


@subroutine
def _above(scores: np.ndarray, floor: float) -> np.ndarray:
    tokens, count = np.empty(len(scores), np.int64), 0
    for start in range(0, len(scores), _STRETCH):
        chunk = scores[start : start + _STRETCH]
        if max_at(address_of(chunk), len(chunk)) > floor:
            for index in range(len(chunk)):
                tokens[count] = start + index
                count += chunk[index] > floor
    return tokens[:count]


@subroutine
def _precedes(scores: np.ndarray, token: int, other: int) -> bool:
    return scores[token] > scores[other] or (scores[token] == scores[other] and token > other)


@subroutine
def _sift_down(scores: np.ndarray, heap: np.ndarray, root: int, size: int) -> None:
    """Restore a max-heap of tokens. Numba's own sorts take seconds to compile."""
    while 2 * root + 1 < size:
        child = 2 * root + 1
        if child + 1 < size and _precedes(scores, heap[child + 1], heap[child]):
            child += 1
        if _precedes(scores, heap[root], heap[child]):
            break
        heap[root], heap[child], root = heap[child], heap[root], child


@subroutine
def _last_kept(scores: np.ndarray, weights: np.ndarray, tokens: np.ndarray, missing: float) -> int:
    """Walking down `tokens` from the best score, the one at which the weights reach `missing`; -1 if they never do.

    A histogram finds the bucket where that happens, and only that bucket is sorted. Of equal scores, the higher
    id comes first.
    """
    top = max_at(address_of(scores), len(scores))
    histogram = np.zeros(_BUCKETS)
    for token in tokens:
        histogram[_bucket(scores[token], top)] += weights[token]
    last_bucket = 0
    while histogram[last_bucket] < missing:
        missing -= histogram[last_bucket]
        last_bucket += 1
        if last_bucket == _BUCKETS:
            return -1
    members = np.empty(len(tokens), np.int64)
    count = 0
    for token in tokens:
        if _bucket(scores[token], top) == last_bucket:
            members[count] = token
            count += 1
    for root in range(count // 2 - 1, -1, -1):
        _sift_down(scores, members, root, count)
    last = -1
    for size in range(count - 1, -1, -1):
        last, members[0] = members[0], members[size]
        missing -= weights[last]
        if missing <= 0:
            break
        _sift_down(scores, members, 0, size)
    return last


@kernel
def apply_filters(scores: np.ndarray, top_k: int, top_p: float, min_p: float) -> None:
    """Set the score of each token that a filter drops to minus infinity."""
    top = max_at(address_of(scores), len(scores))
    last = _last_kept(scores, np.ones_like(scores), _above(scores, -np.inf), float(top_k)) if top_k else -1
    if last >= 0:
        floor = scores[last]
        for token in range(len(scores)):
            scores[token] = _DROPPED if scores[token] < floor else scores[token]
    if top_p < 1:
        weights, total = np.empty_like(scores), 0.0
        for start in range(0, len(scores), 4 * _STRETCH):
            total += _exponentials(scores[start : start + 4 * _STRETCH], top, weights[start:])
        # All tokens below this score together weigh half of what is cut off, so none of them stays.
        lower_bound = top + np.log((1 - top_p) * total / (2 * len(scores)))
        last = _last_kept(scores, weights, _above(scores, lower_bound), top_p * total)
        if last >= 0:
            floor = scores[last]
            for token in range(len(scores)):
                below = (scores[token] < floor) | ((scores[token] == floor) & (token < last))
                scores[token] = _DROPPED if below else scores[token]
    if min_p > 0:
        gap = np.log(min_p)
        for token in range(len(scores)):
            scores[token] = _DROPPED if scores[token] - top < gap else scores[token]


@subroutine
def _scramble(counter: np.uint64) -> np.uint64:
    """The output function of SplitMix64."""
    counter = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    counter = (counter ^ (counter >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return counter ^ (counter >> np.uint64(31))


@subroutine
def _sample(scores: np.ndarray, stream: np.uint64) -> int:
    """Exponential sampling: each token waits a random time, shorter by its weight, and the first to arrive wins.

    Unlike one draw against a cumulative sum, a rounding error in the logits changes the winner only in a near tie,
    so other engines and devices nearly always draw the same token.
    """
    top, weights = max_at(address_of(scores), len(scores)), np.empty(_STRETCH, np.float32)
    winner, best = 0, np.inf
    for start in range(0, len(scores), _STRETCH):
        chunk = scores[start : start + _STRETCH]
        if max_at(address_of(chunk), len(chunk)) == _DROPPED:
            continue
        _exponentials(chunk, top, weights)
        for index in range(len(chunk)):
            bits = _scramble(stream + np.uint64(start + index + 1) * _GOLDEN) >> np.uint64(12)
            uniform = (np.int64(bits) + 0.5) * 2.0**-52
            # The wait -log(1 - u) is at least u, so most tokens lose without a logarithm.
            if uniform < best * weights[index]:
                wait = -np.log1p(-uniform) / weights[index]
                if wait < best:
                    winner, best = start + index, wait
    return winner


@subroutine
def _draw_one(
    logits: np.ndarray, settings: np.ndarray, counters: np.ndarray | None, draw: int, mask: np.ndarray,
    history: np.ndarray, biased: np.ndarray, amounts: np.ndarray, ranges: np.ndarray,
) -> int:  # fmt: skip
    temperature, top_k, top_p, min_p, penalty, filter_first, presence, frequency = settings
    prompt, output, stop, first_bias, stop_bias = ranges
    scores = logits.copy()
    penalize(scores, logits, history[prompt:stop], penalty)
    if presence or frequency or first_bias < stop_bias:
        biases = slice(first_bias, stop_bias)
        _apply_biases(scores, history[output:stop], biased[biases], amounts[biases], presence, frequency)
    _apply_mask(scores, mask)
    top = max_at(address_of(scores), len(scores))
    if counters is None or temperature == 0:
        token = 0
        while token < len(scores) - 1 and scores[token] != top:
            token += 1
        return token
    if filter_first:
        apply_filters(scores, int(top_k), top_p, min_p)
    # Measured from the top, a tiny temperature cannot overflow.
    divisor = np.float32(max(temperature, 1e-30))
    for token in range(len(scores)):
        scores[token] = (scores[token] - top) / divisor
    if not filter_first:
        apply_filters(scores, int(top_k), top_p, min_p)
    return _sample(scores, _scramble(counters[draw, 0] + counters[draw, 1] * _GOLDEN))


@parallel_kernel
def _draw_all(
    logits: np.ndarray,
    vocabulary: int,
    rows: np.ndarray,
    settings: np.ndarray,
    counters: np.ndarray | None,  # [draws, 2]: seed and step
    masks: np.ndarray,  # [draws, words], or no words
    history: np.ndarray,  # this and the rest as in `LogitBias`
    biased: np.ndarray,
    amounts: np.ndarray,
    ranges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.empty(len(rows), np.int64)
    logprobs = np.empty(len(rows), np.float32)
    for draw in prange(len(rows)):
        row = logits[rows[draw]]
        tokens[draw] = _draw_one(
            row[:vocabulary], settings[draw], counters, draw, masks[draw], history, biased, amounts, ranges[draw]
        )
        logprobs[draw] = _log_probability(row, tokens[draw])
    return tokens, logprobs


@parallel_kernel
def _score_all(logits: np.ndarray, rows: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logprobs, greedy = np.empty(len(rows), np.float32), np.empty(len(rows), np.bool_)
    for index in prange(len(rows)):
        row, token = logits[rows[index]], tokens[index]
        logprobs[index] = _log_probability(row, token)
        better = 0
        for other in range(len(row)):
            better += (row[other] > row[token]) | ((row[other] == row[token]) & (other < token))
        greedy[index] = better == 0
    return logprobs, greedy


@subroutine
def _keep_best(logits: np.ndarray, tokens: np.ndarray) -> None:
    """Fill `tokens` with the ids of the largest logits, by insertion sort: few beat the worst of those kept."""
    best = np.full(len(tokens), _DROPPED)
    for start in range(0, len(logits), _STRETCH):
        chunk = logits[start : start + _STRETCH]
        for index in range(len(chunk) if max_at(address_of(chunk), len(chunk)) > best[-1] else 0):
            if chunk[index] > best[-1]:
                at = len(best) - 1
                while at and chunk[index] > best[at - 1]:
                    best[at], tokens[at] = best[at - 1], tokens[at - 1]
                    at -= 1
                best[at], tokens[at] = chunk[index], start + index


@parallel_kernel
def _likeliest(logits: np.ndarray, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    tokens, logprobs = np.zeros((len(rows), count), np.int32), np.empty((len(rows), count), np.float32)
    for index in prange(len(rows)):
        row = logits[rows[index]]
        _keep_best(row, tokens[index])
        top, total = _normalizers(row)
        for rank in range(count):
            logprobs[index, rank] = np.float64(row[tokens[index, rank]]) - top - total
    return tokens, logprobs
