"""Transcribes a batch of 30-second windows with transformers' Whisper."""

from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.functional import pad

from rowmill.backends.model.speech import FRAMES_PER_POSITION, SpeechFacts


class Window(NamedTuple):
    """A stretch of a recording, and how to decode it."""

    # [mel bins, up to a window of frames]
    features: torch.Tensor
    # A code, or None to detect it.
    language: str | None
    temperature: float
    seed: int


class Decoded(NamedTuple):
    """What the model wrote for a window."""

    # Text and timestamps, without the prompt and the end token.
    tokens: list[int]
    # False if the decoder ran out of positions.
    has_ended: bool
    language: str
    no_speech_probability: float
    mean_logprob: float


class Whisper:
    """Gives the tokens of transformers' `generate`.

    That runs the encoder a second time to detect the language, and keeps finished rows in its batch until the last one
    ends. This does neither.
    """

    def __init__(self, model: Any, facts: SpeechFacts) -> None:
        self._model, self._facts, generation = model, facts, model.generation_config
        self.window_frames = model.config.max_source_positions * FRAMES_PER_POSITION
        self._timestamp_rules = transformers.WhisperTimeStampLogitsProcessor(generation, 3 if facts.languages else 1)
        # The tokens that are never drawn, and those that are not drawn first. transformers' processors for them search
        # the whole vocabulary at each step.
        self._never, self._not_first = (
            torch.tensor(tokens or [], dtype=torch.long, device=model.device)
            for tokens in (generation.suppress_tokens, generation.begin_suppress_tokens)
        )

    @torch.inference_mode()
    def decode(self, windows: list[Window]) -> list[Decoded]:
        model, facts = self._model, self._facts
        states = self._encode(windows)
        ids = torch.full((len(windows), 1), facts.start, device=model.device)
        logits, cache = self._step(ids, states, None)
        no_speech = logits.softmax(-1)[:, facts.no_speech].tolist()
        languages = self._languages(windows, logits)
        if facts.languages:
            rest = torch.tensor([[facts.languages[code], facts.transcribe] for code in languages], device=model.device)
            ids, (logits, cache) = torch.cat([ids, rest], 1), self._step(rest, states, cache)
        prompt_length, generators = ids.shape[1], [torch.Generator().manual_seed(one.seed) for one in windows]
        # `rows` are the indexes of the windows that are still in the batch.
        rows, logprobs, decoded = list(range(len(windows))), torch.zeros(len(windows), device=model.device), {}
        logits.index_fill_(1, self._not_first, -torch.inf)
        while True:
            scores = self._timestamp_rules(ids, logits.index_fill_(1, self._never, -torch.inf)).log_softmax(-1)
            tokens = scores.argmax(-1)
            for at, row in enumerate(rows):
                if temperature := windows[row].temperature:
                    weights = (scores[at] / temperature).softmax(-1).nan_to_num(1).cpu()
                    tokens[at] = int(torch.multinomial(weights, 1, generator=generators[row]))
            ids, logprobs = torch.cat([ids, tokens[:, None]], 1), logprobs + scores.gather(1, tokens[:, None])[:, 0]
            is_full, staying = ids.shape[1] >= model.config.max_target_positions, []
            for at, (row, has_ended) in enumerate(zip(rows, (tokens == facts.end).tolist(), strict=True)):
                if not (has_ended or is_full):
                    staying.append(at)
                    continue
                written = ids[at, prompt_length:].tolist()
                mean = float(logprobs[at]) / len(written)
                decoded[row] = Decoded(
                    written[: -1 if has_ended else None], has_ended, languages[row], no_speech[row], mean
                )
            if not staying:
                return [decoded[row] for row in range(len(windows))]
            if len(staying) < len(rows):
                kept = torch.tensor(staying, device=model.device)
                cache.batch_select_indices(kept)
                # The cache has the states' keys and values by now, so any of the states will do.
                rows, ids, logprobs, states = (
                    [rows[at] for at in staying],
                    ids[kept],
                    logprobs[kept],
                    states[: len(kept)],
                )
            logits, cache = self._step(ids[:, -1:], states, cache)

    def _encode(self, windows: list[Window]) -> torch.Tensor:
        """[windows, positions, width]. One window's 1,500 positions fill a CPU, and more would only leave its cache."""
        model = self._model
        padded = [pad(window.features, (0, self.window_frames - window.features.shape[1])) for window in windows]
        features = torch.stack(padded).to(model.device, model.dtype)
        batches = features.split(1 if model.device.type == "cpu" else len(windows))
        return torch.cat([model.get_encoder()(batch).last_hidden_state for batch in batches])

    def _step(self, ids: torch.Tensor, states: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """The logits after the last of `ids`, and the cache."""
        output = self._model(encoder_outputs=(states,), decoder_input_ids=ids, cache=cache, use_cache=True)
        return output.logits[:, -1].float(), output.cache

    def _languages(self, windows: list[Window], logits: torch.Tensor) -> list[str]:
        """Each window's own language, or else the likeliest by the `logits` after the start token."""
        if not (known := self._facts.languages):
            return ["en"] * len(windows)
        codes, likeliest = list(known), logits[:, list(known.values())].argmax(-1).tolist()
        return [window.language or codes[best] for window, best in zip(windows, likeliest, strict=True)]
