"""A recording's log-mel spectrogram as Whisper takes it, and a measure of whether a stretch of it may hold speech."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import avg_pool1d, max_pool1d, pad

# Whisper's features are (log10(power) + 4) / 4, with a floor 80 dB below the recording's peak.
_DECIBELS, _RANGE = 40, 2.0
# The frames that are computed at once, and those at each side that a frame's samples may reach into.
_BLOCK_FRAMES, _MARGIN_FRAMES = 6000, 2
# In frames of 10 ms: a click is under half of the first, and a syllable is shorter than the second.
_CLICK_FRAMES, _SYLLABLE_FRAMES = 9, 101
_BANDS = 8


class Spectrogram(NamedTuple):
    """The features of a whole recording."""

    # [mel bins, frames]. A recording of under one window is padded to that with silence.
    features: torch.Tensor
    # Without the padding.
    frames: int
    seconds: float


def spectrogram_of(blocks: Iterable[np.ndarray], extractor: Any) -> Spectrogram:
    """What transformers' `extractor` gives for all the samples at once, which would take it 2 GB for each hour."""
    hop, rate = extractor.hop_length, extractor.sampling_rate
    pieces: list[torch.Tensor] = []
    # The samples whose frames are still to come, after `context` frames that are done.
    held, context, samples = np.zeros(0, np.float32), 0, 0

    def extract(values: np.ndarray) -> torch.Tensor:
        batch = extractor(values, sampling_rate=rate, truncation=False, padding="longest", return_tensors="pt")
        return batch["input_features"][0]

    for block in blocks:
        held, samples = np.concatenate([held, block]), samples + len(block)
        while len(held) >= (context + _BLOCK_FRAMES + 2 * _MARGIN_FRAMES) * hop:
            end = context + _BLOCK_FRAMES
            pieces.append(extract(held[: (end + _MARGIN_FRAMES) * hop])[:, context:end])
            held, context = held[(end - _MARGIN_FRAMES) * hop :], _MARGIN_FRAMES
    pieces.append(extract(np.pad(held, (0, max(0, extractor.n_samples - samples))))[:, context:])
    # Each block has a floor of its own, which is at or below the whole recording's.
    features = torch.cat(pieces, 1)
    return Spectrogram(features.clamp_(min=features.max() - _RANGE), samples // hop, samples / rate)


def burst_decibels(features: torch.Tensor) -> torch.Tensor:
    """For each of [mel bins, frames], the largest rise and fall of the level within a second around it, in any band.

    Syllables make such bursts at any volume. Silence, steady noise, hum, a slow swell and a lone click make none.
    """
    if features.shape[1] < _CLICK_FRAMES:
        return torch.zeros(features.shape[1])
    power = 10 ** (features.double() * _DECIBELS / 10)
    bands = torch.stack([band.mean(0) for band in power.chunk(_BANDS)])
    without_clicks = bands.unfold(1, _CLICK_FRAMES, 1).median(2).values
    smooth = avg_pool1d(pad(without_clicks, (2, 2), mode="replicate"), 5, 1)
    levels = 10 * smooth.log10()
    # A morphological opening: the levels with every peak cut off that is narrower than a second.
    troughs = -max_pool1d(-levels, _SYLLABLE_FRAMES, 1, _SYLLABLE_FRAMES // 2)
    bursts = (levels - max_pool1d(troughs, _SYLLABLE_FRAMES, 1, _SYLLABLE_FRAMES // 2)).amax(0)
    return pad(bursts, (_CLICK_FRAMES // 2, _CLICK_FRAMES // 2))
