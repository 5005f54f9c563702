"""The contract between the runner and every back end."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

import numpy as np

from rowmill.backends.conditions import Conditions
from rowmill.backends.window import Window
from rowmill.schemas.hardware import Server
from rowmill.schemas.job import Dtype
from rowmill.schemas.sampling import Sampling
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.stored import BatchLimits, Environment, Level
from rowmill.schemas.tasks import TaskSettings

# Part of the fingerprint. Raise it when the same logits and seed would give another token.
SAMPLER_VERSION = 1

# Text, a chat or token ids.
Content = str | list[dict[str, Any]] | list[int]
FinishReason = Literal["eos", "stop", "length"]
TOO_LARGE = "out_of_memory: the row does not fit on the device even alone. Shorten it, or use a smaller model.dtype."
NOT_A_NUMBER = "numerics: the model's logits are not finite. Try model.dtype: float32."


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "choices"]
    # The pattern; else JSON, since the order of a schema's keys is the order in which they are generated.
    source: str


@dataclass(frozen=True)
class Decoding:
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
    constraint: Constraint | None = None

    @classmethod
    def of(cls, sampling: Sampling, constraint: Constraint | None) -> "Decoding":
        names = cls.__dataclass_fields__.keys() - {"constraint"}
        return cls(**{name: getattr(sampling, name) for name in names}, constraint=constraint)


@dataclass(frozen=True)
class Sample:
    """One result to generate. Its random draws are a function of `seed`, 64 bits, and the step alone."""

    key: str
    temperature: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class GenerateRequest:
    prompt: tuple[int, ...]
    decoding: Decoding
    samples: tuple[Sample, ...]
    conditions: Conditions | None = None
    # A server tokenises by itself, so it gets this in place of `prompt`.
    content: Content | None = None

    def only(self, keys: Container[str]) -> "GenerateRequest":
        return replace(self, samples=tuple(each for each in self.samples if each.key in keys))

    @property
    def keys(self) -> list[str]:
        return [sample.key for sample in self.samples]

    @property
    def most_new_tokens(self) -> int:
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
    most_new_tokens = 0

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
    most_new_tokens = 0


@dataclass(frozen=True)
class Bundle(_WithOneResult):
    """Several requests with one result between them, such as a line of a batch file that has a list of prompts."""

    key: str
    requests: tuple[GenerateRequest | EncodeRequest, ...]

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.requests[0].prompt

    @property
    def most_new_tokens(self) -> int:
        return sum(request.most_new_tokens for request in self.requests)


@dataclass(frozen=True)
class Usage:
    """A server's own count."""

    prompt_tokens: int | None
    new_tokens: int | None


@dataclass(frozen=True)
class Encoding:
    key: str
    # A classifier's logits, an embedding, or for each mask the likeliest (id, log-probability) pairs.
    values: list[Any]
    usage: Usage | None = None


@dataclass(frozen=True)
class Generation:
    key: str
    text: str | None
    # A server gives no ids, and log-probabilities only when asked.
    token_ids: list[int] | None
    token_logprobs: list[float] | None
    finish_reason: FinishReason
    usage: Usage | None = None


@dataclass(frozen=True)
class Scores:
    key: str
    # For each passage: its scored tokens' log-probabilities, and whether greedy decoding gives them all.
    token_logprobs: list[list[float]]
    greedy: list[bool]


@dataclass(frozen=True)
class Failure:
    key: str
    error: str  # "code: sentence"
    # The machine's fault and not the row's, so another try may succeed.
    retryable: bool = False


@dataclass(frozen=True)
class Bundled:
    key: str
    # By the keys of the bundle's requests.
    results: dict[str, Any]


Request = GenerateRequest | ScoreRequest | EncodeRequest | Bundle
Result = Generation | Scores | Encoding | Bundled | Failure


@dataclass(frozen=True)
class Group:
    """Requests that are known together. At level `batch`, no batch mixes groups."""

    id: int
    requests: list[Request]


@dataclass
class Progress:
    """What happened since the last report. Results come with their group's id, in any order."""

    results: list[tuple[int, Result]] = field(default_factory=list)
    # Groups that lost their promised level, because a batch had to be split.
    degraded: set[int] = field(default_factory=set)
    # Increments, such as steps, tokens_generated and prefix_hit_tokens.
    counters: dict[str, int] = field(default_factory=dict)
    # Where the results were computed, if that may not be the route's own environment.
    environment: Environment | None = None


@dataclass(frozen=True)
class ModelFiles:
    """Local folders, ready to load."""

    weights: str
    tokenizer: str | None
    adapter: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Route:
    """How a job runs on this machine."""

    task: TaskSettings
    backend: str
    engine: Literal["packed", "left_pad", "server"]
    window: Window | None
    level: Level
    dtype: Dtype
    # One entry per worker, such as "cpu" or "cuda:1".
    devices: tuple[str, ...]
    limits: BatchLimits
    # The user set no size: the engine takes no more of `limits.cache_bytes` than its batch is likely to use.
    cache_is_ceiling: bool
    prefix_sharing: bool
    environment: Environment
    # Why `auto` did not take the packed engine.
    note: str | None = None
    # Within one JAX worker: replicas, and devices per replica.
    mesh: tuple[int, int] = (1, 1)
    # For conditioning: [codebooks, codes, width].
    codebooks: np.ndarray | None = field(default=None, compare=False)
    # For a server: how to reach it, and the job's own settings, to tell a row that it refuses from a job.
    server: Server | None = None
    sampling: Sampling | None = None
    chat_options: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def summary(self) -> str:
        if self.server:
            urls, most = ", ".join(self.server.urls), self.server.concurrency
            return hide_uri_secrets(f"{urls}, with up to {most} requests at each, reproducibility `{self.level}`")
        device = self.devices[0].partition(":")[0]
        layout = (
            "a {}x{} JAX mesh".format(*self.mesh)
            if self.backend == "jax"
            else f"{len(self.devices)} x {self.limits.threads} threads"
        )
        return (
            f"{self.engine} engine{f' ({self.note})' if self.note else ''}, {self.dtype} on {device}, "
            f"{layout}, reproducibility `{self.level}`"
        )


class Backend(Protocol):
    def run(self, groups: Iterable[Group]) -> Iterator[Progress]:
        """Give one result for each key, taking the next group only when there is room for it."""
