"""The requests that the runner sends to a back end."""

from array import array
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from rowmill.backends.types.prompts import Conditions
from rowmill.schemas.sampling import PLAIN_TOKENS, Reasoning, Sampling

# Part of the fingerprint. Raise it when the same logits and seed would give another token.
SAMPLER_VERSION = 1
# A speech model hears this much at once.
WINDOW_SECONDS = 30

# Text, a chat or token ids.
Content = str | list[dict[str, Any]] | list[int]
# Where a reply is, relative to its reasoning block.
Phase = Literal["before", "thought", "answer"]


def packed_ids(tokens: Iterable[int]) -> "array[int]":
    """Non-negative token ids as a 64-bit array, which pickles and converts to NumPy as one block."""
    return array("Q", tokens)


@dataclass(frozen=True)
class Constraint:
    """A grammar that generated text must match."""

    kind: Literal["json_schema", "regex", "choices", "calls"]
    # A regex, a Lark grammar (for calls), or JSON text, which keeps the order in which keys are generated.
    source: str
    # For a schema that had to be relaxed: the original, and the keywords that `source` lacks.
    full_schema: str = ""
    unenforced: tuple[str, ...] = ()


@dataclass(frozen=True)
class Thinking:
    """The markers of a model's reasoning block (its thought), and the thought's token budget."""

    start: str = "<think>"
    end: str = "</think>"
    # The text that the model was trained to write after the end marker.
    gap: str = ""
    # The header that precedes every answer, and its closing marker, which also closes other headers.
    header: str = ""
    header_end: str = ""
    budget: int | None = None
    # The phase at the end of the prompt.
    phase: Phase = "before"
    # For a server under `reasoning: auto`: only its replies tell whether the model thinks.
    is_guess: bool = False


@dataclass(frozen=True)
class SamplingParams:
    """The sampling settings that the samples of one prompt share."""

    max_new_tokens: int
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    filter_before_temperature: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_logprobs: int = 0
    tool_choice: str = "auto"
    logit_bias: tuple[tuple[int, float], ...] = ()
    constraint: Constraint | None = None
    thinking: Thinking | None = None
    # Whether rowmill chose `max_new_tokens`. The limit then only ends runaway replies, and does not size batches.
    has_auto_limit: bool = False
    # Whether a later request may go on from the reply, whose tokens should then stay in the cache.
    has_next_turn: bool = False

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def thinking_budget(self) -> int:
        """The most tokens of a thought, or 0 if they have no limit of their own."""
        return (self.thinking and self.thinking.budget) or 0

    @property
    def planned_tokens(self) -> int:
        """The new tokens that a static batch is sized for."""
        return min(self.max_new_tokens, PLAIN_TOKENS) if self.has_auto_limit else self.max_new_tokens

    @classmethod
    def of(
        cls, sampling: Sampling, constraint: Constraint | None, model_markers: Thinking | None = None
    ) -> "SamplingParams":
        """Resolve a job's `sampling`. Each `auto` setting gets its default."""
        names, thinking = cls.__dataclass_fields__.keys() & Sampling.model_fields.keys() - {"logit_bias"}, None
        if reasoning := sampling.value_of("reasoning"):
            reasoning, thinking = Reasoning() if reasoning is True else reasoning, model_markers or Thinking()
            if reasoning.end and (reasoning.start, reasoning.end) != (thinking.start, thinking.end):
                thinking = Thinking(reasoning.start or "", reasoning.end)
            thinking = replace(thinking, budget=reasoning.budget)
        settings = {name: sampling.value_of(name) for name in names}
        return cls(**settings, logit_bias=tuple(sampling.logit_bias.items()), constraint=constraint, thinking=thinking)


# `Sample` and `GenerateRequest` are not frozen: that would triple the cost of building and pickling them per row.
@dataclass(slots=True)
class Sample:
    """One completion to generate. Its randomness depends only on the 64-bit `seed` and the step."""

    key: str
    temperature: float = 0.0
    seed: int = 0
    # Token ids from an earlier run. They are only a draft for speculation, and so change no result.
    stored_output: Sequence[int] = ()
    # Whether `stored_output` is expected to recur exactly. All of it is then checked in one pass, even in a full batch.
    replay: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sample, (self.key, self.temperature, self.seed, self.stored_output, self.replay)


@dataclass(slots=True)
class GenerateRequest:
    """Generate one or more samples from a prompt."""

    prompt: Sequence[int]
    params: SamplingParams
    samples: tuple[Sample, ...]
    conditions: Conditions | None = None
    # What a server gets in place of `prompt`, since it does its own tokenising.
    content: Content | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GenerateRequest, (self.prompt, self.params, self.samples, self.conditions, self.content)

    def only(self, keys: Container[str]) -> "GenerateRequest":
        return replace(self, samples=tuple(sample for sample in self.samples if sample.key in keys))

    @property
    def keys(self) -> list[str]:
        return [sample.key for sample in self.samples]

    @property
    def max_generated_tokens(self) -> int:
        return self.params.max_new_tokens * len(self.samples)


class _WithOneResult:
    key: str

    def only(self, keys: Container[str]) -> Self:
        return self

    @property
    def keys(self) -> list[str]:
        return [self.key]


@dataclass(frozen=True)
class Passage:
    """Tokens to score: the last `scored`, each conditioned on all before it. At least one is only context."""

    tokens: tuple[int, ...]
    scored: int


@dataclass(frozen=True)
class ScoreRequest(_WithOneResult):
    """Score the choices after one context, or the windows over one document."""

    key: str
    passages: tuple[Passage, ...]
    conditions: Conditions | None = None
    top_logprobs: int = 0
    max_generated_tokens = 0

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.passages[0].tokens


@dataclass(frozen=True)
class EncodeRequest(_WithOneResult):
    """Run a text or an image through a model once, to embed, classify or fill masks."""

    key: str
    # For an image, a single placeholder token, so that batch limits count it.
    prompt: tuple[int, ...]
    # Token type ids for a text pair, and the positions of the mask tokens.
    types: tuple[int, ...] = ()
    masks: tuple[int, ...] = ()
    image: bytes = b""
    content: Content | None = None
    max_generated_tokens = 0


@dataclass(frozen=True)
class TranscribeRequest(_WithOneResult):
    """Transcribe the bytes of an audio file."""

    key: str
    audio: bytes = field(repr=False)
    # A code, or None to detect it.
    language: str | None
    # The length that the file states.
    seconds: float
    max_generated_tokens = 0

    @property
    def prompt(self) -> Sequence[int]:
        """A placeholder token for each window, so that batches and estimates can tell long recordings from short."""
        return (0,) * (1 + int(self.seconds // WINDOW_SECONDS))


@dataclass(frozen=True)
class Bundle(_WithOneResult):
    """Several requests with one result between them, such as a line of a batch file that has a list of prompts."""

    key: str
    requests: tuple[GenerateRequest | EncodeRequest, ...]

    @property
    def prompt(self) -> Sequence[int]:
        return self.requests[0].prompt

    @property
    def max_generated_tokens(self) -> int:
        return sum(request.max_generated_tokens for request in self.requests)


Request = GenerateRequest | ScoreRequest | EncodeRequest | TranscribeRequest | Bundle


@dataclass(frozen=True)
class RequestGroup:
    """Requests that are submitted together. At level `batch`, no batch mixes groups.

    An empty group tells an engine that plans ahead that the next group is not ready yet.
    """

    id: int
    requests: list[Request]
