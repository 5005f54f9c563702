"""How a job runs on a machine, and the protocol of a back end."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.backends.types.sequence import Window
from rowmill.backends.types.weight_format import WeightFormat
from rowmill.schemas.hardware import Server
from rowmill.schemas.job import Dtype
from rowmill.schemas.sampling import Sampling
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.stored import BatchLimits, Environment, Level
from rowmill.schemas.tasks import TaskSettings

KernelSet = Literal["cpu", "cuda", "reference", "jax"]


@dataclass(frozen=True)
class ModelFiles:
    """Local folders, ready to load."""

    weights: str
    tokenizer: str | None
    adapter: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ExecutionConfig:
    """The resolved choices for running a job on this machine: engine, kernels, types, devices and limits."""

    task: TaskSettings
    backend: str
    engine: Literal["packed", "left_pad", "paged", "server"]
    # None if transformers or a server does the arithmetic.
    kernels: KernelSet | None
    window: Window | None
    level: Level
    # The type of the activations. Never int16: integer arithmetic is chosen by `weights`.
    dtype: Dtype
    # One entry per worker, such as "cpu" or "cuda:1".
    devices: tuple[str, ...]
    limits: BatchLimits
    environment: Environment
    # Why the job did not get the fast kernels, or their full reproducibility level.
    note: str | None = None
    cuda_graphs: bool = True
    # The cache key of the CUDA kernels' self-test result.
    self_test_key: str = field(default="", compare=False)
    # The size of the weights on one device, and that device's memory.
    weight_bytes: int = 0
    device_bytes: int = 0
    # Whether to use speculative decoding. Only at level `row`, where batching cannot change a result.
    speculates: bool = False
    # (replicas, devices per replica) in one worker. On torch, its devices start at its entry in `devices`.
    mesh: tuple[int, int] = (1, 1)
    weights: WeightFormat = WeightFormat.FLOAT
    # Whether MXFP4 experts stay in MXFP4, and are not widened on loading.
    mxfp4: bool = False
    # Whether prompts have images.
    images: bool = False
    # Whether the job has a temperature above 0, so that the sampling kernel is compiled while loading.
    samples: bool = field(default=False, compare=False)
    # For conditioning: [codebooks, codes, width].
    codebooks: np.ndarray | None = field(default=None, compare=False)
    # For a server: its address, and the job-wide settings, which tell a rejected row from a rejected job.
    server: Server | None = None
    sampling: Sampling | None = None
    chat_options: dict[str, Any] = field(default_factory=dict, compare=False)
    # How many senders divide a server's limits among them: `--shard` tasks times replicas.
    share: int = 1

    @property
    def accelerator(self) -> str:
        return self.devices[0].partition(":")[0]

    @property
    def plans_ahead(self) -> bool:
        """Whether the host schedules the next step while the device still runs this one (async scheduling)."""
        # Encoders have no cache. Under tensor parallelism only one device knows a token that is still being sampled.
        return self.kernels == "cuda" and bool(self.limits.cache_bytes) and self.mesh[1] == 1

    @property
    def summary(self) -> str:
        if self.server:
            urls, concurrency = ", ".join(self.server.urls), self.server.concurrency
            return hide_uri_secrets(
                f"{urls}, with up to {concurrency} requests at each, reproducibility `{self.level}`"
            )
        layout = (
            "a {}x{} JAX mesh".format(*self.mesh)
            if self.backend == "jax"
            else f"{len(self.devices)} x {self.limits.threads} threads"
        )
        if self.backend == "torch" and self.mesh[1] > 1:
            layout += f", each replica split {self.mesh[1]} ways"
        arithmetic = (
            self.weights if self.weights.is_integer else self.dtype + " with FP8 products" * self.weights.is_fp8
        )
        return (
            f"{self.engine} engine{f' ({self.note})' if self.note else ''}, {arithmetic}"
            f"{' with experts in MXFP4' * self.mxfp4} on {self.accelerator}, {layout}, reproducibility `{self.level}`"
        )


class Backend(Protocol):
    """Computes results for requests."""

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        """Yield one result for each request key. The next group is pulled only when there is room for it."""


class DecoderBackend(Backend, Protocol):
    """A back end whose loaded model can serve several tasks."""

    def switch_task(self, execution: ExecutionConfig) -> None:
        """Switch among generate, score and choose between runs. `execution` must differ in nothing else."""


@dataclass(frozen=True)
class Capabilities:
    """What a back end can do. Callers check these flags, never the back end's name."""

    # True: loads the model's pinned files. False: knows the model by name alone.
    loads_model: bool
    # True: takes and returns token ids. False: takes texts and chats, and reports token counts.
    takes_tokens: bool
    # Whether it returns the log-probability of every token, sampled or supplied.
    scores_tokens: bool
    # Slow imports that every model needs. A replica imports them while the parent is still planning.
    libraries: tuple[str, ...] = ()
