"""Finds where top-k and top-p cut a row of scores, without sorting.

A token's rank key orders it by score and then by id, so a cut is one key. The few tokens that could stay are listed,
and the key is found among them four bits at a time. Weights are integers, so their sums are exact in any order.
"""

import triton
import triton.language as tl

# The tokens that a program reads at a time. It decides the bits of a log-probability.
STEP = tl.constexpr(4096)
_ID_BITS, _KEY_BITS = tl.constexpr(24), tl.constexpr(56)
_CANDIDATES_AT_ONCE = tl.constexpr(256)
# The lowest of so many groups' best scores is a floor for any top-k up to as many.
_GROUPS = tl.constexpr(256)


@triton.jit
def rank_key(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True).to(tl.int64)
    return (tl.where(bits < 0, -1 - bits, bits + 2**31) << _ID_BITS) + token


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


@triton.jit
def inverse_temperatures(Settings: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For the draw, and for its filters. Measured from the top, a tiny temperature cannot overflow."""
    coldness = (1 / tl.maximum(tl.load(Settings), 1e-30)).to(tl.float32)
    return coldness, tl.where(tl.load(Settings + 5) > 0, 1.0, coldness)


@triton.jit
def _weight(score: tl.tensor, top: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    return (tl.exp((score - top) * coldness) * 2.0**38).to(tl.int64)


@triton.jit
def _append(Candidates: tl.tensor, count: tl.tensor, at: tl.tensor, score: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    # Whatever NaN has made of `chosen`, nothing past the vocabulary is listed: there is no room for it.
    chosen = chosen & (score > -float("inf"))
    flags = chosen.to(tl.int32)
    tl.store(Candidates + count + tl.cumsum(flags, 0) - 1, at + tl.arange(0, STEP), chosen)
    return count + tl.sum(flags)


@triton.jit
def _search(
    Scores: tl.tensor, Candidates: tl.tensor, count: tl.tensor, target: tl.tensor, top: tl.tensor, coldness: tl.tensor,
    LOWEST_BIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest key from which on the candidates' weights reach `target`; 0 if they never do."""
    tl.debug_barrier()  # Other threads have written the candidates.
    cut = tl.zeros([], tl.int64)
    for digit in range(0, (_KEY_BITS - LOWEST_BIT) // 4):
        pivots = cut + (tl.arange(0, 16).to(tl.int64) << (_KEY_BITS - 4 - 4 * digit))
        sums = tl.zeros([16, _CANDIDATES_AT_ONCE], tl.int64)
        for at in range(0, count, _CANDIDATES_AT_ONCE):
            index = at + tl.arange(0, _CANDIDATES_AT_ONCE)
            token = tl.load(Candidates + index, index < count, 0)
            score = tl.load(Scores + token)
            weight = tl.where(index < count, _weight(score, top, coldness), 0)
            sums += tl.where(rank_key(score, token)[None, :] >= pivots[:, None], weight[None, :], 0)
        cut = tl.max(tl.where(tl.sum(sums, 1) >= target, pivots, cut))
    tl.debug_barrier()  # And may now overwrite them.
    return cut


@triton.jit(do_not_specialize_on_alignment=["Rows", "Settings"])
def find_cuts(
    Scores: tl.tensor, Rows: tl.tensor, Settings: tl.tensor, Candidates: tl.tensor, Cuts: tl.tensor,
    stride: tl.tensor, vocabulary: tl.tensor,
) -> None:  # fmt: skip
    """For each draw, the lowest key that stays. `Candidates` is scratch space as large as the draws' scores."""
    draw = tl.program_id(0).to(tl.int64)
    Scores, Settings, Candidates = (
        Scores + tl.load(Rows + draw) * stride,
        Settings + 6 * draw,
        Candidates + draw * stride,
    )
    top_k, top_p, cut = tl.load(Settings + 1), tl.load(Settings + 2), tl.zeros([], tl.int64)
    by_count = (top_k > 0) & (top_k < vocabulary)
    if (tl.load(Settings) > 0) & (by_count | (top_p < 1)):
        best = best_by_lane(Scores, vocabulary)
        top = tl.max(best)
        _, coldness = inverse_temperatures(Settings)
        if by_count:
            floor = tl.min(tl.max(tl.reshape(best, [_GROUPS, STEP // _GROUPS]), 1))
            floor, count = tl.where(top_k <= _GROUPS, floor, -float("inf")), 0
            for at in range(0, vocabulary, STEP):
                score = read_scores(Scores, at, vocabulary)
                count = _append(Candidates, count, at, score, score >= floor)
            # At an infinite temperature all weigh the same. Ids are left out, so ties with the last one stay.
            cut = _search(Scores, Candidates, count, top_k.to(tl.int64) << 38, top, 0.0, _ID_BITS)
        if top_p < 1:
            totals = tl.zeros([STEP], tl.int64)
            for at in range(0, vocabulary, STEP):
                score = read_scores(Scores, at, vocabulary)
                totals += tl.where(rank_key(score, 0) >= cut, _weight(score, top, coldness), 0)
            total, count = tl.sum(totals).to(tl.float64), 0
            # All tokens below this weight together make half of what is cut off, so none of them stays.
            hopeless = ((1 - top_p) * total / (2 * vocabulary)).to(tl.int64)
            for at in range(0, vocabulary, STEP):
                score = read_scores(Scores, at, vocabulary)
                hopeful = (rank_key(score, 0) >= cut) & (_weight(score, top, coldness) > hopeless)
                count = _append(Candidates, count, at, score, hopeful)
            target = tl.maximum(tl.ceil(top_p * total).to(tl.int64), 1)
            cut = tl.maximum(cut, _search(Scores, Candidates, count, target, top, coldness, 0))
    tl.store(Cuts + draw, cut)
