"""A plain version of the samplers, to test them against: one draw at a time, by sorting, in float64."""

import numpy as np

from rowmill.backends.types.outputs import DrawSettings, LogitBias, SamplingBatch

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def draw_token(logits: np.ndarray, sampling: SamplingBatch, draw: int) -> int:
    settings = DrawSettings(*sampling.settings[draw])
    scores = logits[: sampling.vocabulary].astype(np.float64)
    if logit_bias := sampling.logit_bias:
        _adjust(scores, settings, logit_bias, draw)
    if sampling.masks.shape[1]:
        scores[np.unpackbits(sampling.masks[draw].view(np.uint8), bitorder="little")[: len(scores)] == 0] = -np.inf
    if settings.temperature == 0:
        return int(scores.argmax())
    scaled = (scores - scores.max()) / settings.temperature
    kept = _kept(scores - scores.max() if settings.filter_before_temperature else scaled, settings)
    # Exponential sampling: each token waits a random time, shorter by its weight, and the first to arrive is drawn.
    waits = -np.log1p(-_uniforms(sampling.counters[draw], len(scores)))
    return int(np.where(kept, scaled - np.log(waits), -np.inf).argmax())


def _adjust(scores: np.ndarray, settings: DrawSettings, logit_bias: LogitBias, draw: int) -> None:
    prompt, output, stop, first_bias, stop_bias = logit_bias.ranges[draw]
    seen, generated = (
        tokens[tokens < len(scores)] for tokens in (logit_bias.history[at:stop] for at in (prompt, output))
    )
    penalty, counts = settings.repetition_penalty, np.bincount(generated, minlength=len(scores))
    scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    scores -= settings.presence_penalty * (counts > 0) + settings.frequency_penalty * counts
    for token, amount in logit_bias.biases[first_bias:stop_bias].tolist():
        scores[token : token + 1] += amount


def _kept(scores: np.ndarray, settings: DrawSettings) -> np.ndarray:
    order = np.argsort(scores, kind="stable")[::-1]  # Of equal scores, the higher id comes first.
    kept = scores >= scores[order[min(int(settings.top_k), len(order)) - 1]]
    weights = np.exp(scores) * kept
    if settings.top_p < 1:
        before = np.cumsum(weights[order]) - weights[order]
        kept[order[before >= settings.top_p * weights.sum()]] = False
    return kept & (weights >= settings.min_p)


def _uniforms(seed_and_step: np.ndarray, count: int) -> np.ndarray:
    stream = _scramble(seed_and_step[:1] + seed_and_step[1:] * _GOLDEN)
    return ((_scramble(stream + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(12)) + 0.5) * 2.0**-52


def _scramble(counter: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    counter = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    counter = (counter ^ (counter >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return counter ^ (counter >> np.uint64(31))
