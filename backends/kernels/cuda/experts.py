"""Routes tokens to experts, and sums their results. The products in between are one `linear` launch for all experts."""

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.linear import Grouping
from rowmill.backends.kernels.cuda.rowwise import launch_over_rows
from rowmill.backends.kernels.protocol import Experts

_CHOICES_AT_ONCE = 2048


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _route(
    Scores: tl.tensor, Scales: tl.tensor, Chosen: tl.tensor, Weights: tl.tensor, Used: tl.tensor,
    COUNT: tl.constexpr, WEIGHTING: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        inside = (row < used) & (expert < EXPERTS)
        scores = tl.load(Scores + row * EXPERTS + expert, inside, -float("inf"))
        # A NaN score ranks first, so that it spoils its row's weights.
        ordered = tl.where(scores == scores, scores, float("inf"))
        top, ranks = tl.max(ordered, 1)[:, None], tl.full([ROWS, PADDED], COUNT, tl.int32)
        for rank in range(COUNT):
            free = ranks == COUNT
            best = tl.max(tl.where(free, ordered, -float("inf")), 1)[:, None]
            ranks = tl.where(
                expert == tl.min(tl.where(free & (ordered == best), expert, PADDED), 1)[:, None], rank, ranks
            )
        if WEIGHTING == "sigmoid":
            weights = tl.sigmoid(scores)
        else:
            weights = tl.where((ranks < COUNT) | (WEIGHTING == "all"), tl.exp(scores - top), 0.0)
            weights /= tl.sum(weights, 1)[:, None]
        weights *= tl.load(Scales + expert, expert < EXPERTS, 0.0)
        tl.store(Chosen + row * COUNT + ranks, expert + 0 * ranks, inside & (ranks < COUNT))
        tl.store(Weights + row * COUNT + ranks, weights, inside & (ranks < COUNT))


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _group(
    Chosen: tl.tensor, Starts: tl.tensor, Order: tl.tensor, Used: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr
) -> None:
    """List the choices by expert, with one program per expert. An extra last program writes the total."""
    expert, choices, start = tl.program_id(0), tl.load(Used) * COUNT, 0
    for first in range(0, choices, STEP):
        choice = first + tl.arange(0, STEP)
        start += tl.sum((tl.load(Chosen + choice, choice < choices, 2**30) < expert).to(tl.int32))
    tl.store(Starts + expert, start)
    for first in range(0, choices, STEP):
        choice = first + tl.arange(0, STEP)
        is_match = (tl.load(Chosen + choice, choice < choices, -1) == expert).to(tl.int32)
        tl.store(Order + start + tl.cumsum(is_match, 0) - 1, choice, is_match > 0)
        start += tl.sum(is_match)


def route(gpu: Gpu, scores: Rows, experts: Experts) -> tuple[Grouping, torch.Tensor]:
    """Group the choices by expert, and return their weights. A token's `chosen` choices are adjacent, best first."""
    shape, max_tokens = experts.shape, len(scores.values)
    chosen, order = (gpu.empty(max_tokens * shape.chosen, dtype=torch.int32) for _ in range(2))
    weights, starts = (
        gpu.empty(max_tokens, shape.chosen, dtype=torch.float32),
        gpu.empty(shape.count + 1, dtype=torch.int32),
    )
    arrays = scores.values, experts.scales, chosen, weights, scores.used
    launch_over_rows(gpu, _route, max_tokens, shape.count, *arrays, shape.chosen, shape.weighting, per_program=1024)
    gpu.launch(_group, (len(starts),), chosen, starts, order, scores.used, shape.chosen, _CHOICES_AT_ONCE, num_warps=8)
    return Grouping(starts, order, shape.chosen), weights


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _add_weighted(
    Results: tl.tensor, Weights: tl.tensor, Out: tl.tensor, Used: tl.tensor,
    COUNT: tl.constexpr, ADD: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        inside, total = (row < used) & (column < WIDTH), tl.zeros([ROWS, PADDED], tl.float32)
        for rank in range(COUNT):
            result = tl.load(Results + (row * COUNT + rank) * WIDTH + column, inside, 0.0).to(tl.float32)
            total += result * tl.load(Weights + row * COUNT + rank, row < used, 0.0)
        if ADD:
            total += tl.load(Out + row * WIDTH + column, inside, 0.0).to(tl.float32)
        tl.store(Out + row * WIDTH + column, total.to(Out.dtype.element_ty), inside)


def add_weighted(gpu: Gpu, results: torch.Tensor, weights: torch.Tensor, used: torch.Tensor, onto: Rows | None) -> Rows:
    out = onto.values if onto else gpu.empty(len(weights), results.shape[1], dtype=results.dtype)
    launch_over_rows(gpu, _add_weighted, *out.shape, results, weights, out, used, weights.shape[1], onto is not None)
    return Rows(out, used)
