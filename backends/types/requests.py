"""What the runner asks of a back end."""

from array import array
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from rowmill.backends.types.conditions import Conditions
from rowmill.schemas.sampling import PLAIN_TOKENS, Reasoning, Sampling

# Part of the fingerprint. Raise it when the same logits and seed would give another token.
SAMPLER_VERSION = 1

# Text, a chat or token ids.
Content = str | list[dict[str, Any]] | list[int]
# Where a reply stands with its thought.
Phase = Literal["before", "thought", "answer"]


def packed_ids(tokens: Iterable[int]) -> "array[int]":
    """Token ids in 64 bits each, which pass between processes and into NumPy as one block. None may be negative."""
    return array("Q", tokens)


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "choices", "calls"]
    # The pattern, or for calls a Lark grammar; else JSON, since a schema's keys are generated in their order.
    source: str
    # For a schema that had to be loosened: the whole one, and the keywords that `source` lacks.
    whole: str = ""
    unenforced: tuple[str, ...] = ()


@dataclass(frozen=True)
class Thinking:
    """How a thought is marked."""

    start: str = "<think>"
    end: str = "</think>"
    # What the model was taught to write after the end marker.
    gap: str = ""
    # What precedes an answer, thought or none, and the last marker of that. Other headers end in it too.
    header: str = ""
    header_end: str = ""
    budget: int | None = None
    # Where the prompt leaves off.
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
    # Whether rowmill chose `max_new_tokens`. It then only ends a reply that would run on, and sizes no batch.
    has_auto_limit: bool = False

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def planned_tokens(self) -> int:
        """The new tokens that a static batch is sized for."""
        return min(self.max_new_tokens, PLAIN_TOKENS) if self.has_auto_limit else self.max_new_tokens

    @classmethod
    def of(
        cls, sampling: Sampling, constraint: Constraint | None, own_markers: Thinking | None = None
    ) -> "SamplingParams":
        """`own_markers` are the model's. Each `auto` gets its usual value."""
        names, thinking = cls.__dataclass_fields__.keys() & Sampling.model_fields.keys() - {"logit_bias"}, None
        if asked := sampling.value_of("reasoning"):
            asked, thinking = Reasoning() if asked is True else asked, own_markers or Thinking()
            if asked.end and (asked.start, asked.end) != (thinking.start, thinking.end):
                thinking = Thinking(asked.start or "", asked.end)
            thinking = replace(thinking, budget=asked.budget)
        settings = {name: sampling.value_of(name) for name in names}
        return cls(**settings, logit_bias=tuple(sampling.logit_bias.items()), constraint=constraint, thinking=thinking)


# This and the next are made and pickled for every row, which takes a frozen class three times as long.
@dataclass(slots=True)
class Sample:
    """One result to generate. Its random draws are a function of `seed`, 64 bits, and the step alone."""

    key: str
    temperature: float = 0.0
    seed: int = 0
    # The token ids that an earlier run stored for it. They serve as a draft, and so change no result.
    stored_output: Sequence[int] = ()
    # Whether those should be drawn again exactly. They are then all checked in one pass, however full the batch is.
    replay: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sample, (self.key, self.temperature, self.seed, self.stored_output, self.replay)


@dataclass(slots=True)
class GenerateRequest:
    prompt: Sequence[int]
    decoding: SamplingParams
    samples: tuple[Sample, ...]
    conditions: Conditions | None = None
    # A server tokenises by itself, so it gets this in place of `prompt`.
    content: Content | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GenerateRequest, (self.prompt, self.decoding, self.samples, self.conditions, self.content)

    def only(self, keys: Container[str]) -> "GenerateRequest":
        return replace(self, samples=tuple(each for each in self.samples if each.key in keys))

    @property
    def keys(self) -> list[str]:
        return [sample.key for sample in self.samples]

    @property
    def max_generated_tokens(self) -> int:
        return self.decoding.max_new_tokens * len(self.samples)


class _WithOneResult:
    key: str

    def only(self, keys: Container[str]) -> Self:
        return self

    @property
    def keys(self) -> list[str]:
        return [self.key]


@dataclass(frozen=True)
class Passage:
    """The last `scored` tokens are scored, each after all that come before it. At least one token is only context."""

    tokens: tuple[int, ...]
    scored: int


@dataclass(frozen=True)
class ScoreRequest(_WithOneResult):
    """The choices after one context, or the windows over one document."""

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
    key: str
    # An image has one token, so that batches count it.
    prompt: tuple[int, ...]
    # Which text of a pair each token belongs to, and the positions to fill in.
    types: tuple[int, ...] = ()
    masks: tuple[int, ...] = ()
    image: bytes = b""
    content: Content | None = None
    max_generated_tokens = 0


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


Request = GenerateRequest | ScoreRequest | EncodeRequest | Bundle


@dataclass(frozen=True)
class RequestGroup:
    """Requests that are known together. At level `batch`, no batch mixes groups.

    An engine that plans ahead may also be given an empty one, which says that the next has yet to come.
    """

    id: int
    requests: list[Request]
