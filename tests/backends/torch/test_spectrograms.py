"""Spectrograms against transformers' extractor, and which sounds may be speech."""

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from rowmill.backends.torch.spectrograms import burst_decibels, spectrogram_of
from tests.support.marks import slow_except
from tests.support.recordings import RATE, beeps, noise

EXTRACTOR = WhisperFeatureExtractor()


def burst_of(samples):
    features, frames, _ = spectrogram_of([samples.astype(np.float32)], EXTRACTOR)
    return float(burst_decibels(features[:, :frames]).max())


@pytest.mark.parametrize("seconds", slow_except([1.234, 121.007], [0, 1.234, 30, 60, 60.04, 60.041, 121.007]))
def test_blocks_give_the_features_of_the_whole(seconds):
    # Only the end is loud, so the floor of the first block must be raised.
    samples = beeps(seconds) * np.where(np.arange(round(seconds * RATE)) < 70 * RATE, 0.01, 1).astype(np.float32)
    whole = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    expected = EXTRACTOR(samples, sampling_rate=RATE, **whole).input_features[0]
    features, frames, length = spectrogram_of(np.array_split(samples, 37), EXTRACTOR)
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert (frames, length) == (len(samples) // 160, pytest.approx(seconds))


def test_only_sounds_that_rise_and_fall_have_bursts():
    times, click = np.arange(10 * RATE) / RATE, noise(10, 1e-3)
    click[50000:50100] = 0.5
    steady = {
        "nothing": np.zeros(RATE),
        "faint noise": noise(30, 1e-4),
        "loud noise": noise(30, 0.1),
        "hum": 0.01 * np.sin(2 * np.pi * 50 * times) + noise(10, 1e-4),
        "noise that sets in": np.concatenate([np.zeros(6 * RATE), noise(4, 1e-3)]),
        "a swell": noise(10, 1e-3) * (2 + np.sin(times)),
        "a click": click,
    }
    assert [name for name, samples in steady.items() if burst_of(samples) >= 6] == []
    lone = np.concatenate([np.zeros(9 * RATE), beeps(0.25), np.zeros(9 * RATE)]) / 30 + noise(18.25, 1e-3)
    assert min(map(burst_of, (beeps(5), beeps(5) / 1000, beeps(5) + noise(5, 0.1), lone))) > 6
