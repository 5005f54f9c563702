"""How a job runs on a machine, and the back end that this opens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.backends.types.weight_format import WeightFormat
from rowmill.backends.types.window import Window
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
    """How a job runs on this machine."""

    task: TaskSettings
    backend: str
    engine: Literal["packed", "left_pad", "paged", "server"]
    # None where the arithmetic is not ours.
    kernels: KernelSet | None
    window: Window | None
    level: Level
    # Of the values between products. It is never int16, which `weights` stands for.
    dtype: Dtype
    # One entry per worker, such as "cpu" or "cuda:1".
    devices: tuple[str, ...]
    limits: BatchLimits
    environment: Environment
    # Why it did not get the fast kernels, or their full level.
    note: str | None = None
    cuda_graphs: bool = True
    # Under which the verdict of the CUDA kernels' self-test is remembered.
    self_test_key: str = field(default="", compare=False)
    # What the weights take of one device's memory, and how much that has.
    weight_bytes: int = 0
    device_bytes: int = 0
    # Whether steps with room to spare take drafts. Only at level `row`, where the batch decides no bit.
    speculates: bool = False
    # Within one worker: replicas, and devices per replica. On torch those follow the one in `devices`.
    mesh: tuple[int, int] = (1, 1)
    weights: WeightFormat = WeightFormat.FLOAT
    # Whether experts that are stored in MXFP4 stay so.
    mxfp4: bool = False
    # Whether prompts have images.
    images: bool = False
    # Whether the job has a temperature, so that loading compiles the code for that.
    samples: bool = field(default=False, compare=False)
    # For conditioning: [codebooks, codes, width].
    codebooks: np.ndarray | None = field(default=None, compare=False)
    # For a server: how to reach it, and the job's own settings, to tell a row that it refuses from a job.
    server: Server | None = None
    sampling: Sampling | None = None
    chat_options: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def accelerator(self) -> str:
        return self.devices[0].partition(":")[0]

    @property
    def plans_ahead(self) -> bool:
        """Whether its device computes while the host goes on, and so must never be kept waiting."""
        # Encoders keep no cache. A token that is being drawn is known to one device alone.
        return self.kernels == "cuda" and bool(self.limits.cache_bytes) and self.mesh[1] == 1

    @property
    def summary(self) -> str:
        if self.server:
            urls, most = ", ".join(self.server.urls), self.server.concurrency
            return hide_uri_secrets(f"{urls}, with up to {most} requests at each, reproducibility `{self.level}`")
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
    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        """Give one result for each key, taking the next group only when there is room for it."""


class DecoderBackend(Backend, Protocol):
    def switch_task(self, execution: ExecutionConfig) -> None:
        """Between runs, turn to another of generate, score and choose. The route differs in nothing else."""
