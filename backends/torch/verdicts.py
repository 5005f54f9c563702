"""Has the CUDA kernels' self-test run, and remembers what it found. Imports no torch."""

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

from loguru import logger

from rowmill.backends import kernels
from rowmill.backends.devices import Machine
from rowmill.backends.filesystems import cache_folder
from rowmill.backends.model.architectures import TABLE, Architecture, AttentionShape
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Dtype
from rowmill.schemas.stored import Level, digest

_LONGEST_SECONDS = 900
_SHORT_WINDOW = 40
# Like most of today's models.
TYPICAL = Architecture(
    TABLE["qwen3"].layout, (), 512, 1024, 3072, 0, (AttentionShape(4, 2, 128, 128, 1),), "silu", 1e-6, False
)


@dataclass(frozen=True)
class Verdict:
    # What the kernels reach here. None: they must not be used.
    level: Level | None
    problem: str | None = None
    seconds: float = 0.0


SelfTest = Callable[[Machine, Architecture, Dtype], Verdict]


def miniature(architecture: Architecture) -> Architecture:
    """A small model that takes the same variants of the products and of attention, which are then compiled too."""
    shapes = (
        replace(layer, scale=layer.head_size**-0.5, window=layer.window and _SHORT_WINDOW)
        for layer in architecture.layers
    )
    distinct = tuple(dict.fromkeys(shapes))
    return replace(
        architecture,
        vocabulary=512,
        width=128 + architecture.width % 64,
        mlp_width=192 + architecture.mlp_width % 64,
        positions=architecture.positions and 256,
        layers=distinct * 2 if len(distinct) == 1 else distinct,
        epsilon=1e-5,
    )


def cuda_verdict(machine: Machine, architecture: Architecture, dtype: Dtype, afresh: bool = False) -> Verdict:
    small, sources = miniature(architecture), sorted(Path(kernels.__file__).parent.glob("cuda/*.py"))
    key = digest(machine.environment("cuda").model_dump(), dtype, repr(small), [each.read_text() for each in sources])
    path = cache_folder() / "self-tests" / f"{key}.json"
    if not afresh:
        with suppress(OSError, TypeError, ValueError):
            return Verdict(**json.loads(path.read_bytes()))
    logger.info(
        "Compiling and testing the CUDA kernels for {} on {}; the result is remembered", dtype, machine.processor
    )
    try:
        verdict = _run_apart(small, dtype)
    except _UnfinishedError as error:
        return Verdict(None, str(error))  # Not remembered: the cause may be gone tomorrow, as a missing compiler is.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(asdict(verdict), file)
        Path(file.name).replace(path)
    return verdict


class _UnfinishedError(Exception):
    pass


def _run_apart(architecture: Architecture, dtype: Dtype) -> Verdict:
    """In a process of its own, since a faulty kernel spoils every later use of the GPU in the one that ran it."""
    command = [sys.executable, "-P", "-m", "rowmill.backends.torch.self_test"]
    try:
        done = subprocess.run(
            command,
            input=pickle.dumps((architecture, dtype)),
            capture_output=True,
            timeout=_LONGEST_SECONDS,
            env=dict(os.environ, OMP_NUM_THREADS="1"),
        )
    except subprocess.TimeoutExpired:
        raise _UnfinishedError(f"they did not finish in {_LONGEST_SECONDS} seconds") from None
    if done.returncode == 0:
        return Verdict(**json.loads(done.stdout.splitlines()[-1]))
    errors = done.stderr.decode(errors="replace").strip()
    logger.debug("{}", errors)
    if "out of memory" in errors:
        # A fallback would fix the plan's engine for good, over something that passes.
        raise RunError("The GPU has no free memory. End what holds it, or choose another with CUDA_VISIBLE_DEVICES.")
    named = [line for line in errors.splitlines() if "Error" in line.partition(":")[0] and not line.startswith(" ")]
    cause = named[-1][:300].rstrip(".") if named else f"exit status {done.returncode}"
    raise _UnfinishedError(f"they do not compile or run here ({cause})")
