"""The back end for `transcribe`: walks through recordings of any length, with one window of each in a batch."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from transformers import AutoFeatureExtractor, AutoTokenizer

from rowmill.backends.memory import if_it_fits, reuse_freed_memory
from rowmill.backends.model.audio import MAX_HOURS, decode_audio
from rowmill.backends.model.facts import ModelFacts, load_error
from rowmill.backends.model.speech import FRAMES_PER_POSITION, FRAMES_PER_SECOND, SpeechFacts, split_window
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.torch.spectrograms import Spectrogram, burst_decibels, spectrogram_of
from rowmill.backends.torch.whisper import Decoded, Whisper, Window
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.requests import RequestGroup, TranscribeRequest
from rowmill.backends.types.results import NOT_A_NUMBER, TOO_LARGE, EngineOutput, Failure, Segment, Transcription
from rowmill.schemas.errors import RowError

# Whisper invents a sentence for silence, and is often sure of it. So a window whose bursts stay under the first level
# never reaches the model. Under the second, the model's own guess that nobody speaks is believed.
_STEADY_DECIBELS, _FAINT_DECIBELS = 6.0, 12.0
# Whisper cannot time a first word that comes late, and overlooks words that follow a pause at the end of a window. So a
# window begins shortly before such words. In frames: the shortest pause, how much of it stays, and a window's end.
_PAUSE_FRAMES, _LEAD_FRAMES, _LATE_FRAMES = 200, 50, 500
# OpenAI's rule for any other window: probably no speech, and an unlikely text.
_NO_SPEECH_PROBABILITY, _MIN_LOGPROB = 0.6, -1.0
# A window whose text loops, and never ends a segment, is decoded again at each of these.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
# No further recording joins a batch whose spectrograms come to this.
_MAX_HELD_FRAMES = MAX_HOURS * 3600 * FRAMES_PER_SECOND


def open_model(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str) -> "Transcriber":
    assert facts.speech is not None
    try:
        extractor = AutoFeatureExtractor.from_pretrained(files.weights, dither=0.0)
        tokenizer = AutoTokenizer.from_pretrained(files.tokenizer or files.weights)
    except Exception as error:
        raise load_error("its feature extractor and tokenizer", error) from None
    model = load_model(files, execution.dtype, execution.task.kind, facts.family).to(device)
    reuse_freed_memory()
    return Transcriber(Whisper(model, facts.speech), facts.speech, extractor, tokenizer, execution)


def _window_length(bursts: torch.Tensor, window_frames: int) -> int:
    """How many of the frames of `bursts` belong together: those up to the end of a pause that opens them or ends late.

    Rumble has faint bursts of its own, so late in a window a stretch with no others is a pause too.
    """
    ends = [len(bursts)]
    for level in (_STEADY_DECIBELS, _FAINT_DECIBELS):
        for before, after in pairwise([-1, *(bursts >= level).nonzero()[:, 0].tolist()]):
            opens = before < 0 and level == _STEADY_DECIBELS
            if after - before > _PAUSE_FRAMES and (opens or after >= window_frames - _LATE_FRAMES):
                ends.append(after - _LEAD_FRAMES)
    return min(ends)


class _Recording:
    """One recording under way."""

    def __init__(self, key: str, spectrogram: Spectrogram, language: str | None, window_frames: int) -> None:
        self.key, self.spectrogram, self.language, self._window_frames = key, spectrogram, language, window_frames
        self.segments: list[Segment] = []
        self.failure: Failure | None = None
        # The start of the first window in which the model looped at every temperature, in seconds.
        self.loops_at: float | None = None
        # The current window: its first frame, its length without padding, its tries so far, and its largest burst.
        self.start, self.frames, self.tries, self.burst = 0, 0, 0, 0.0
        self.advance(0)

    @property
    def is_done(self) -> bool:
        return self.start >= self.spectrogram.frames or self.failure is not None

    def window(self) -> Window:
        # A short recording's features go on with silence.
        is_last = self.start + self.frames == self.spectrogram.frames
        features = self.spectrogram.features[:, self.start :][:, : self._window_frames if is_last else self.frames]
        return Window(features, self.language, _TEMPERATURES[self.tries], self.start * len(_TEMPERATURES) + self.tries)

    def advance(self, frames: int) -> None:
        """Move on by so many frames, and then to the next window that may hold speech."""
        self.start, self.tries = self.start + frames, 0
        while not self.is_done:
            left = self.spectrogram.frames - self.start
            bursts = burst_decibels(self.spectrogram.features[:, self.start :][:, : min(self._window_frames, left)])
            self.frames = _window_length(bursts, self._window_frames)
            self.burst = float(bursts[: self.frames].max())
            if self.burst >= _STEADY_DECIBELS:
                return
            # A word may have begun in the last frames of a whole window, too late to show as a burst.
            self.start += self.frames - _LEAD_FRAMES * (self.frames == self._window_frames < left)

    def seconds_at(self, frame: int) -> float:
        """The time of a frame of the current window. Whisper may name one in the padding."""
        return (self.start + min(frame, self.frames)) / FRAMES_PER_SECOND

    def result(self) -> Transcription | Failure:
        seconds = self.spectrogram.seconds
        return self.failure or Transcription(self.key, self.segments, self.language, seconds, self.loops_at)


class Transcriber:
    """Whisper's sequential algorithm: each window begins where the last whole segment of the one before has ended."""

    def __init__(
        self, model: Whisper, facts: SpeechFacts, extractor: Any, tokenizer: Any, execution: ExecutionConfig
    ) -> None:
        self._model, self._facts, self._extractor, self._tokenizer = model, facts, extractor, tokenizer
        self._positions, limits = model.window_frames // FRAMES_PER_POSITION, execution.limits
        self._max_rows = max(1, min(limits.max_batch_rows, limits.max_batch_tokens // self._positions))

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        for group in groups:
            waiting = deque(cast(list[TranscribeRequest], group.requests))
            batch: list[_Recording] = []
            while waiting or batch:
                output = EngineOutput()
                if waiting and self._has_room(batch):
                    try:
                        batch.append(self._begin(request := waiting.popleft()))
                    except RowError as error:
                        output.results.append((group.id, Failure(request.key, str(error))))
                else:
                    self._step(batch, group.id, output)
                output.results += [(group.id, recording.result()) for recording in batch if recording.is_done]
                batch = [recording for recording in batch if not recording.is_done]
                yield output

    def _has_room(self, batch: list[_Recording]) -> bool:
        return len(batch) < self._max_rows and sum(one.spectrogram.frames for one in batch) < _MAX_HELD_FRAMES

    def _begin(self, request: TranscribeRequest) -> _Recording:
        spectrogram = spectrogram_of(decode_audio(request.audio, self._extractor.sampling_rate), self._extractor)
        return _Recording(request.key, spectrogram, request.language, self._model.window_frames)

    def _step(self, batch: list[_Recording], group: int, output: EngineOutput) -> None:
        """Transcribe the current window of each recording. A batch that runs out of memory is halved."""
        if windows := if_it_fits(partial(self._model.decode, [recording.window() for recording in batch])):
            counts = {"steps": 1, "step_rows": len(batch), "tokens_computed": len(batch) * self._positions}
            counts["tokens_generated"] = sum(len(window.tokens) for window in windows)
            output.counters = {name: output.counters.get(name, 0) + count for name, count in counts.items()}
            for recording, window in zip(batch, windows, strict=True):
                self._accept(recording, window)
            return
        output.degraded.add(group)
        if len(batch) == 1:
            batch[0].failure = Failure(batch[0].key, TOO_LARGE, retryable=True)
        else:
            self._step(batch[: len(batch) // 2], group, output)
            self._step(batch[len(batch) // 2 :], group, output)

    def _accept(self, recording: _Recording, window: Decoded) -> None:
        if math.isnan(window.mean_logprob):
            recording.failure = Failure(recording.key, NOT_A_NUMBER)
            return
        is_doubtful = window.mean_logprob < _MIN_LOGPROB or recording.burst < _FAINT_DECIBELS
        if window.no_speech_probability > _NO_SPEECH_PROBABILITY and is_doubtful:
            recording.advance(recording.frames)
            return
        segments, covered = split_window(window.tokens, self._facts, recording.frames)
        if not window.has_ended and sum(token >= self._facts.first_timestamp for token in window.tokens) < 3:
            if recording.tries + 1 < len(_TEMPERATURES):
                recording.tries += 1
                return
            recording.loops_at = recording.seconds_at(0) if recording.loops_at is None else recording.loops_at
            segments = []
        for start, end, tokens in segments:
            text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            # What begins in the padding was never said.
            if text.strip() and start < recording.frames:
                recording.segments.append(Segment(recording.seconds_at(start), recording.seconds_at(end), text))
                recording.language = window.language
        recording.advance(min(covered, recording.frames) or recording.frames)
