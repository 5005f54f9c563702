"""Runs the CUDA kernels' self-test in another process, and caches its verdict. Imports no torch."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger

from rowmill.backends import kernels
from rowmill.backends.devices import Machine
from rowmill.backends.filesystems import cache_folder
from rowmill.backends.model.decoders.architectures import ACTIVATIONS
from rowmill.backends.model.decoders.shapes import ATTENTION, MLP, Architecture, AttentionShape, ExpertShape, LayerShape
from rowmill.backends.model.decoders.table import TABLE
from rowmill.backends.model.facts import encoder_activation
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Dtype
from rowmill.schemas.stored import Level

_TIMEOUT_SECONDS = 900
_SHORT_WINDOW = 40
# An architecture like that of most current models, for testing without a model.
TYPICAL = Architecture(
    tuple(TABLE["qwen3"].layout.names),
    (),
    512,
    1024,
    (LayerShape(AttentionShape(4, 2, 128, 128, 1), 3072),),
    "silu",
    1e-6,
)


@dataclass(frozen=True)
class Verdict:
    """The outcome of a self-test."""

    # The reproducibility level that the kernels reach on this GPU. None: they must not be used.
    level: Level | None
    problem: str | None = None
    seconds: float = 0.0


SelfTest = Callable[[Machine, Architecture, Dtype], Verdict]


def like_encoder(config: Any) -> Architecture:
    """A decoder architecture that uses the same kernels as this text encoder, to test in its place."""
    size = config.hidden_size // config.num_attention_heads
    roles = tuple(role for role in TABLE["llama"].layout.names if role != "gate" or config.model_type == "modernbert")
    layer = LayerShape(AttentionShape(2, 2, size, size, 1), 4 * config.hidden_size)
    biases = (*ATTENTION, *MLP, "attention_norm", "mlp_norm")
    return Architecture(roles, biases, 512, config.hidden_size, (layer,), ACTIVATIONS[encoder_activation(config)], 1e-5)


def miniature(architecture: Architecture) -> Architecture:
    """A small model that uses the same variants of the matrix and attention kernels, so testing compiles those."""
    layers = list(map(_small_layer, architecture.layers))
    distinct = list(dict.fromkeys(layers))
    for index, layer in enumerate(distinct):
        if isinstance(layer.mixer, AttentionShape) and layer.mixer.source is not None:
            distinct[index] = replace(
                layer, mixer=replace(layer.mixer, source=distinct.index(layers[layer.mixer.source]))
            )
    return replace(
        architecture,
        vocabulary=512,
        width=128 + architecture.width % 64,
        positions=architecture.positions and 4096,
        layers=tuple(distinct * 2 if len(distinct) == 1 else distinct),
        epsilon=1e-5,
        long_above=None,
    )


def _small_layer(layer: LayerShape) -> LayerShape:
    def small(experts: ExpertShape | None) -> ExpertShape | None:
        """Route each token to all experts: in a half type a near tie could go either way. Routing is tested apart."""
        count = min(experts.count, 3) if experts else 0
        return experts and replace(experts, count=count, chosen=count, width=64 + experts.width % 64)

    if isinstance(mixer := layer.mixer, AttentionShape):
        growth = mixer.growth and (mixer.growth[0], _SHORT_WINDOW)
        mixer = replace(mixer, scale=mixer.head_size**-0.5, window=mixer.window and _SHORT_WINDOW, growth=growth)
    return LayerShape(mixer, layer.mlp_width and 192 + layer.mlp_width % 64, small(layer.experts), small(layer.shared))


def verdict_key(machine: Machine, architecture: Architecture, dtype: Dtype) -> str:
    """A digest of all that a verdict depends on."""
    sources = [path.read_text() for path in sorted(Path(kernels.__file__).parent.glob("cuda/*.py"))]
    return digest(machine.environment("cuda").model_dump(), dtype, repr(miniature(architecture)), sources)


def cuda_verdict(machine: Machine, architecture: Architecture, dtype: Dtype, afresh: bool = False) -> Verdict:
    """The cached verdict for this GPU, architecture and dtype. The test runs if there is none, or if `afresh`."""
    key = verdict_key(machine, architecture, dtype)
    if not afresh:
        with suppress(OSError, TypeError, ValueError):
            return Verdict(**json.loads(_path_of(key).read_bytes()))
    logger.info(
        "Compiling and testing the CUDA kernels for {} on {}; the result is remembered", dtype, machine.processor
    )
    try:
        verdict = _run_in_subprocess(miniature(architecture), dtype, f"cuda:{machine.indices[0]}")
    except _UnfinishedError as error:
        return Verdict(None, str(error))  # Not cached: the cause, such as a missing compiler, may be fixed.
    remember(key, verdict)
    return verdict


def remember(key: str, verdict: Verdict) -> None:
    path = _path_of(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(asdict(verdict), file)
        Path(file.name).replace(path)


def _path_of(key: str) -> Path:
    return cache_folder() / "self-tests" / f"{key}.json"


class _UnfinishedError(Exception):
    pass


def _run_in_subprocess(architecture: Architecture, dtype: Dtype, device: str) -> Verdict:
    """Run the self-test in its own process, since a faulty kernel spoils all later GPU work in the same one."""
    command = [sys.executable, "-P", "-m", "rowmill.backends.torch.self_test"]
    try:
        done = subprocess.run(
            command,
            input=pickle.dumps((architecture, dtype, device)),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            env=dict(os.environ, OMP_NUM_THREADS="1"),
        )
    except subprocess.TimeoutExpired:
        raise _UnfinishedError(f"they did not finish in {_TIMEOUT_SECONDS} seconds") from None
    if done.returncode == 0:
        return Verdict(**json.loads(done.stdout.splitlines()[-1]))
    errors = done.stderr.decode(errors="replace").strip()
    logger.debug("{}", errors)
    if "out of memory" in errors:
        # Falling back would freeze a slower engine into the plan, for a passing cause.
        raise RunError("The GPU has no free memory. End what holds it, or choose another with CUDA_VISIBLE_DEVICES.")
    named = [line for line in errors.splitlines() if "Error" in line.partition(":")[0] and not line.startswith(" ")]
    cause = named[-1][:300].rstrip(".") if named else f"exit status {done.returncode}"
    raise _UnfinishedError(f"they do not compile or run here ({cause})")
