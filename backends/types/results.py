"""The results that a back end returns."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rowmill.schemas.stored import Environment

FinishReason = Literal["eos", "stop", "length"]
TOO_LARGE = "out_of_memory: the row does not fit on the device even alone. Shorten it, or use a smaller model.dtype."
NOT_A_NUMBER = "numerics: the model's logits are not finite. Try model.dtype: float32."


@dataclass(frozen=True)
class Usage:
    """Token counts as reported by a server."""

    # None where the server left a count out.
    prompt_tokens: int | None
    new_tokens: int | None
    # Of `prompt_tokens`: those that were read from the provider's cache, and those that were written to it.
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    # Of `new_tokens`.
    thought_tokens: int = 0
    # Whether the reply was bought through a Batch API.
    is_batch: bool = False
    # What else the result has cost: earlier attempts, and the upper bound of each count that the server left out.
    also_billed: tuple["Usage", ...] = ()

    @property
    def billed_tokens(self) -> tuple[int, int, int, int]:
        """Prompt tokens that no cache touched, that were read from it, that were written to it; and new tokens."""
        plain = max(0, (self.prompt_tokens or 0) - self.cached_tokens - self.cache_write_tokens)
        own = plain, self.cached_tokens, self.cache_write_tokens, self.new_tokens or 0
        plain, cached, written, new = map(sum, zip(own, *(one.billed_tokens for one in self.also_billed), strict=True))
        return plain, cached, written, new

    def plus(self, *others: "Usage") -> "Usage":
        """The same counts, with `others` billed as well."""
        return replace(self, also_billed=self.also_billed + others) if others else self

    def completed_by(self, bound: "Usage") -> "Usage":
        """The same counts, with each one that is missing billed at its upper `bound`."""
        prompt = [replace(bound, new_tokens=0)] if self.prompt_tokens is None else []
        return self.plus(*prompt, *([Usage(0, bound.new_tokens)] if self.new_tokens is None else []))


@dataclass(frozen=True)
class Encoding:
    """The result of an `EncodeRequest`."""

    key: str
    # A classifier's logits, an embedding, each token's label probabilities, or each mask's top (id, log-probability)
    # pairs. Lists, except that an embedding may be an array.
    values: Any
    usage: Usage | None = None


class Thought(NamedTuple):
    """A reply's reasoning block."""

    text: str
    # Includes the markers. None if a server does not report it.
    tokens: int | None
    is_finished: bool
    # A server's text had only the closing marker, so the chat template must have opened the thought.
    is_unopened: bool = False


class ToolCall(NamedTuple):
    """A call of a tool by the model."""

    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class Generation:
    """The result of one `Sample`."""

    key: str
    text: str | None
    # A server gives no ids, and log-probabilities only when asked.
    token_ids: list[int] | None
    token_logprobs: list[float] | None
    finish_reason: FinishReason
    usage: Usage | None = None
    # Codes of notices about anything else in a server's reply.
    notes: tuple[str, ...] = ()
    # [tokens, alternatives] of ALTERNATIVE
    top: np.ndarray | None = None
    thought: Thought | None = None
    # Tool calls that a server has already parsed.
    calls: tuple[ToolCall, ...] = ()
    # The reply's content blocks, where the API wants them back unchanged in the next turn.
    blocks: tuple[dict[str, Any], ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        tokens, others = (self.token_ids, self.token_logprobs), (self.top, self.thought, self.calls, self.blocks)
        return Generation, (self.key, self.text, *tokens, self.finish_reason, self.usage, self.notes, *others)


@dataclass(frozen=True)
class Scores:
    """The result of a `ScoreRequest`."""

    key: str
    # For each passage: its scored tokens' log-probabilities, and whether greedy decoding gives them all.
    token_logprobs: list[list[float]]
    greedy: list[bool]
    # [scored tokens, alternatives] of ALTERNATIVE, passage after passage
    top: np.ndarray | None = None


class Segment(NamedTuple):
    """A stretch of a transcript, with its start and end in seconds. The text keeps the space that precedes it."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcription:
    """The result of a `TranscribeRequest`."""

    key: str
    segments: list[Segment]
    # None if the language was to be detected, and nobody spoke.
    language: str | None
    seconds: float
    # The start of the first window that is left out, since the model's text for it never ended.
    loops_at: float | None = None


@dataclass(frozen=True)
class Failure:
    """The result of a request that failed."""

    key: str
    error: str  # "code: sentence"
    # True if the machine was at fault and not the row, so that a retry may succeed.
    retryable: bool = False
    # What a server has billed for it, as for a reply that it withheld.
    usage: Usage | None = None


@dataclass(frozen=True)
class Bundled:
    """The result of a `Bundle`."""

    key: str
    # By the keys of the bundle's requests.
    results: dict[str, Any]


Result = Generation | Scores | Encoding | Transcription | Bundled | Failure


def total_usage(usages: Iterable[Usage | None]) -> Usage | None:
    """One usage that is billed as all of these are. None if there is none."""
    billed = [usage for usage in usages if usage]
    return billed[0].plus(*billed[1:]) if billed else None


def usage_of(result: Any) -> Usage | None:
    """What a server has billed for a result, or for all results of a bundle."""
    if isinstance(result, Bundled):
        return total_usage(map(usage_of, result.results.values()))
    return getattr(result, "usage", None)


@dataclass
class EngineOutput:
    """What happened since the last report. Results come with their group's id, in any order."""

    results: list[tuple[int, Result]] = field(default_factory=list)
    # Ids of groups that lost their reproducibility level, because a batch had to be split.
    degraded: set[int] = field(default_factory=set)
    # Increments, such as steps, tokens_generated and prefix_hit_tokens.
    counters: dict[str, int] = field(default_factory=dict)
    # Where the results were computed, if that may differ from `ExecutionConfig.environment`.
    environment: Environment | None = None


# Closing it ends the work.
EngineOutputs = Generator[EngineOutput, None, None]
