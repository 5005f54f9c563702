"""What a Whisper checkpoint says about its languages and special tokens, and how its timestamps cut a transcript."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from rowmill.schemas.errors import JobError

# Whisper hears frames of 10 ms. Its encoder's positions and its timestamps take two frames each.
FRAMES_PER_SECOND, FRAMES_PER_POSITION = 100, 2


@dataclass(frozen=True)
class SpeechFacts:
    """The special tokens of a Whisper model."""

    start: int
    end: int
    # The token for 0.00 s. Each one after it is 0.02 s later.
    first_timestamp: int
    # By code, such as `en`. Empty for an English-only model, whose prompt names neither a language nor the task.
    languages: dict[str, int]
    transcribe: int | None

    @property
    def no_speech(self) -> int:
        return self.first_timestamp - 2


def read_speech_facts(generation: Any) -> SpeechFacts:
    """`generation` is transformers' GenerationConfig, or None if the model has no such file."""
    languages = getattr(generation, "lang_to_id", None) or {}
    is_multilingual = getattr(generation, "is_multilingual", bool(languages))
    transcribe = (getattr(generation, "task_to_id", None) or {}).get("transcribe")
    no_timestamps = getattr(generation, "no_timestamps_token_id", None)
    if no_timestamps is None or (is_multilingual and not (languages and transcribe)):
        raise JobError(
            "model.uri: its generation_config.json does not name Whisper's tokens for timestamps and languages. "
            "Copy that file from the model that it was trained from."
        )
    end = generation.eos_token_id
    return SpeechFacts(
        generation.decoder_start_token_id,
        end if isinstance(end, int) else end[0],
        no_timestamps + 1,
        {name.strip("<|>"): token for name, token in languages.items()} if is_multilingual else {},
        transcribe if is_multilingual else None,
    )


class TimedTokens(NamedTuple):
    """The text tokens of one segment, with its start and end in frames from the start of its window."""

    start: int
    end: int
    tokens: list[int]


def split_window(tokens: list[int], facts: SpeechFacts, frames: int) -> tuple[list[TimedTokens], int]:
    """The segments in the tokens of a window of so many `frames`, and the frames that they account for.

    Two timestamps in a row part two segments. Unless a lone one ends the tokens, the window has cut off the last
    segment, which is left to the next window.
    """

    def frame(token: int) -> int:
        return (token - facts.first_timestamp) * FRAMES_PER_POSITION

    def text(some: list[int]) -> list[int]:
        return [token for token in some if token < facts.end]

    is_time = [token >= facts.first_timestamp for token in tokens]
    cuts = [at for at, pair in enumerate(pairwise(is_time), 1) if all(pair)]
    is_closed = is_time[-2:] == [False, True]
    if not cuts:
        return [TimedTokens(0, frame(tokens[-1]) if is_closed else frames, text(tokens))], frames
    parts = [tokens[start:stop] for start, stop in pairwise([0, *cuts, *[len(tokens)] * is_closed])]
    segments = [TimedTokens(frame(part[0]), frame(part[-1]), text(part)) for part in parts]
    return segments, frames if is_closed else segments[-1].end


def english_normalizer() -> Callable[[str], str]:
    """Whisper's normaliser of English transcripts, without the table of British spellings that comes with a model."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    return EnglishTextNormalizer({})
