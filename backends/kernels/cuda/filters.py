"""Finds the top-k threshold of a row of scores, without sorting.

The few scores that could be kept are listed, and the lowest kept score is found among them four bits at a time.
"""

import triton
import triton.language as tl

from rowmill.backends.types.outputs import DrawSettings

# Tokens that a program reads at a time. It affects the bits of a log-probability.
STEP = tl.constexpr(4096)
# A draw's record is its settings as float64, then its output, seed and step, then its `LogitBias.ranges`.
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, FILTERS_FIRST, PRESENCE, FREQUENCY = map(
    tl.constexpr, range(len(DrawSettings._fields))
)
OUTPUT, SEED, DRAW_STEP, RANGES, FIELDS = map(tl.constexpr, (8, 9, 10, 11, 16))
_LISTED_AT_ONCE, _CANDIDATES_AT_ONCE = tl.constexpr(2048), tl.constexpr(512)
# The lowest of this many groups' best scores is a lower bound for any top-k up to that number.
_GROUPS = tl.constexpr(256)


@triton.jit
def setting(Draw: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(Draw + FIELD).to(tl.float64, bitcast=True)


@triton.jit
def scores_of(Scores: tl.tensor, Draw: tl.tensor, first: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """A draw's row of `Scores`, which has a row per output from `first` on, or one per draw if `first` is negative."""
    return Scores + tl.where(first < 0, tl.program_id(0), tl.load(Draw + OUTPUT) - first) * stride


@triton.jit
def order_of(score: tl.tensor) -> tl.tensor:
    """An integer below 2^32 that sorts as the score does."""
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -1 - bits, bits | -(2**31)).to(tl.uint32, bitcast=True)


@triton.jit
def read_scores(Scores: tl.tensor, at: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    token = at + tl.arange(0, STEP)
    return tl.load(Scores + token, token < vocabulary, -float("inf"))


@triton.jit
def best_by_lane(Scores: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    best = tl.full([STEP], -float("inf"), tl.float32)
    for at in range(0, vocabulary, STEP):
        best = tl.maximum(best, read_scores(Scores, at, vocabulary))
    return best


@triton.jit(do_not_specialize=["first"])
def find_floors(
    Scores: tl.tensor, Draws: tl.tensor, Candidates: tl.tensor, Floors: tl.tensor, first: tl.tensor, stride: tl.tensor,
    vocabulary: tl.tensor,
) -> None:  # fmt: skip
    """Find each draw's lowest kept score. `Candidates` is scratch space as large as the draws' scores."""
    draw = tl.program_id(0).to(tl.int64)
    Draw, Candidates = Draws + FIELDS * draw, Candidates + draw * stride
    Scores, top_k, floor = scores_of(Scores, Draw, first, stride), setting(Draw, TOP_K), -float("inf")
    if (setting(Draw, TEMPERATURE) > 0) & (top_k > 0) & (top_k < vocabulary):
        best = tl.max(tl.reshape(best_by_lane(Scores, vocabulary), [_GROUPS, STEP // _GROUPS]), 1)
        lowest, count = tl.where(top_k <= _GROUPS, tl.min(best), -float("inf")), 0
        for at in range(0, vocabulary, _LISTED_AT_ONCE):
            token = at + tl.arange(0, _LISTED_AT_ONCE)
            score = tl.load(Scores + token, token < vocabulary, -float("inf"))
            # Nothing past the vocabulary is listed: there is no room for it.
            listed = ((score >= lowest) & (score > -float("inf"))).to(tl.int32)
            tl.store(
                Candidates + count + tl.cumsum(listed, 0) - 1, order_of(score).to(tl.int32, bitcast=True), listed > 0
            )
            count += tl.sum(listed)
        tl.debug_barrier()  # Other threads have written the candidates.
        cut = tl.zeros([], tl.uint32)
        for digit in range(8):
            pivots = cut + (tl.arange(0, 16) << (28 - 4 * digit)).to(tl.uint32, bitcast=True)
            counts = tl.zeros([16, _CANDIDATES_AT_ONCE], tl.int32)
            for at in range(0, count, _CANDIDATES_AT_ONCE):
                index = at + tl.arange(0, _CANDIDATES_AT_ONCE)
                order = tl.load(Candidates + index, index < count, 0).to(tl.uint32, bitcast=True)
                counts += (order[None, :] >= pivots[:, None]).to(tl.int32)
            cut = tl.max(tl.where(tl.sum(counts, 1) >= top_k.to(tl.int32), pivots, cut))
        bits = cut.to(tl.int32, bitcast=True)
        threshold = tl.where(bits < 0, bits & (2**31 - 1), -1 - bits).to(tl.float32, bitcast=True)
        floor = tl.where(count >= top_k, threshold, floor)
    tl.store(Floors + draw, floor)
