"""Seeded draws that use every setting of the sampler, alone and together."""

import numpy as np

from rowmill.backends.types.outputs import BIAS, LogitBias, SamplingBatch

CHOICES = [
    [0, 1e-40, 0.3, 1, 1, 2.5],  # temperature
    [0, 0, 1, 7, 300, 10**7],  # top_k
    [1, 1, 0.99, 0.6, 1e-6],  # top_p
    [0, 0, 0.01, 0.4, 1],  # min_p
    [1, 1, 0.5, 1.8],  # repetition_penalty
    [0, 1],  # filter_before_temperature
    [0, 0, 1.5, -2],  # presence_penalty
    [0, 0, 0.75],  # frequency_penalty
]


def random_draws(count, size, seed=0, masked=True):
    """The logits too. Some rows are full of ties, some have several draws, and the last three ids only pad."""
    random, rows = np.random.default_rng(seed), count // 2 + 1
    logits = (random.normal(0, 1, (rows, size)) * random.choice([0.05, 2, 9], (rows, 1))).astype(np.float32)
    logits[::3] = logits[::3].round()
    outputs = np.sort(random.integers(rows, size=count))
    settings = np.stack([random.choice(np.array(each, np.float64), count) for each in CHOICES], axis=1)
    # A prompt of five tokens and an output of seven, from among the likeliest and one virtual token.
    history = np.concatenate([random.choice([*np.argsort(logits[output])[-9:], 2**62], 12) for output in outputs])
    allowed = random.random((count, -(-size // 32) * 32)) < random.choice([0.002, 0.5, 1, 1], (count, 1))
    allowed[:, 5] = True
    biased = [np.argsort(logits[output])[-15:][: random.choice([0, 12])] for output in outputs]
    biases, stops = np.zeros(sum(map(len, biased)), BIAS), np.cumsum([0, *map(len, biased)])
    biases["token"], biases["amount"] = np.concatenate(biased), random.integers(-8, 9, len(biases))
    ranges = np.column_stack([12 * np.arange(count)[:, None] + [0, 5, 12], stops[:-1], stops[1:]])
    return logits, SamplingBatch(
        outputs=outputs,
        settings=settings,
        counters=np.stack([random.integers(2**64, size=count, dtype=np.uint64), np.arange(count, dtype=np.uint64)], 1),
        masks=np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
        if masked
        else np.zeros((count, 0), np.int32),
        vocabulary=size - 3,
        logit_bias=LogitBias(history, biases, ranges),
        top=20,
    )
