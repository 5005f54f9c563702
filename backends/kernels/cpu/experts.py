"""Routes tokens to experts. One `linear` call serves all experts, and a row's position in it changes no bit."""

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import kernel, parallel_kernel
from rowmill.backends.kernels.cpu.simd import exp

OVER_CHOSEN, OVER_ALL, SIGMOID = range(3)
_ONE = np.float32(1)


@kernel
def route(scores: np.ndarray, count: int, weighting: int, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose each token's `count` experts, best first, and their weights. Both are [tokens, count]."""
    chosen, weights = np.empty((len(scores), count), np.int64), np.empty((len(scores), count), np.float32)
    taken = np.empty(scores.shape[1], np.bool_)
    for token in range(len(scores)):
        token_scores = scores[token]
        taken[:] = False
        for rank in range(count):
            best = -1
            for expert in range(len(token_scores)):
                if not taken[expert] and (best < 0 or token_scores[expert] > token_scores[best]):
                    best = expert
            chosen[token, rank], taken[best] = best, True
        top, total = token_scores[chosen[token, 0]], np.float32(0)
        for expert in range(len(token_scores)):
            if taken[expert] or weighting == OVER_ALL:
                total += exp(token_scores[expert] - top)
        for rank in range(count):
            score = token_scores[chosen[token, rank]]
            weight = _ONE / (_ONE + exp(-score)) if weighting == SIGMOID else exp(score - top) / total
            weights[token, rank] = weight * scales[chosen[token, rank]]
    return chosen, weights


@kernel
def group_by_expert(chosen: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the choices by expert. Returns each expert's first row, each row's token, and each choice's row."""
    starts = np.zeros(experts + 1, np.int64)
    for expert in chosen.ravel():
        starts[expert + 1] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    tokens, rows, free = np.empty(chosen.size, np.int64), np.empty_like(chosen), starts.copy()
    for token in range(len(chosen)):
        for rank in range(chosen.shape[1]):
            row = free[chosen[token, rank]]
            tokens[row], rows[token, rank], free[chosen[token, rank]] = token, row, row + 1
    return starts, tokens, rows


@parallel_kernel
def add_weighted(results: np.ndarray, rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for token in prange(len(rows)):
        total, target = np.zeros(out.shape[1], np.float32), out[token]
        for rank in range(rows.shape[1]):
            result, weight = results[rows[token, rank]], weights[token, rank]
            for index in range(len(total)):
                total[index] += weight * result[index]
        for index in range(len(total)):
            target[index] += total[index]
