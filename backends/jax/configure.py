"""Chooses a job's mesh and batch limits on the JAX back end. Imports no JAX: only one process may open a TPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

from rowmill.backends.devices import Machine, host_machine
from rowmill.backends.model.decoders.architectures import read_architecture, unsupported_reason
from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.model.decoders.sharding import splits_into
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.types.execution import Capabilities, ExecutionConfig
from rowmill.backends.types.sequence import Window
from rowmill.schemas.errors import JobError
from rowmill.schemas.fields import unless_auto
from rowmill.schemas.job import DTYPE_BYTES, Dtype, Job
from rowmill.schemas.stored import BatchLimits

CAPABILITIES = Capabilities(
    loads_model=True,
    takes_tokens=True,
    scores_tokens=True,
    libraries=("jax", "transformers.models.auto.tokenization_auto"),
)
_PLUGINS = {"tpu": "libtpu", "cuda": "jax_plugins"}
_LIBRARIES = ("jax", "jaxlib")
_MAX_THREADS = 64
_PROBE = """
import json, sys, jax
devices = jax.devices(sys.argv[1])
print(json.dumps([devices[0].device_kind, len(devices), devices[0].memory_stats()["bytes_limit"]]))
"""


def find_machine(accelerator: str) -> Machine:
    if accelerator == "mps":
        raise JobError("hardware.accelerator: the JAX back end takes cpu, cuda and tpu. Use backend torch for mps.")
    host = host_machine(_LIBRARIES)
    for platform, plugin in _PLUGINS.items():
        if accelerator in ("auto", platform) and find_spec(plugin):
            environment = dict(os.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false")
            probe = subprocess.run([sys.executable, "-P", "-c", _PROBE, platform], capture_output=True, env=environment)
            if probe.returncode == 0:
                name, count, memory = json.loads(probe.stdout.splitlines()[-1])
                return Machine(platform, name, count, memory, host.cores, _LIBRARIES)
    if accelerator not in ("auto", "cpu"):
        raise JobError(
            f"hardware.accelerator: JAX finds no {accelerator} device here. "
            "Set it to auto or cpu, or install JAX's plugin for the device."
        )
    return host


def configure_execution(
    job: Job, window: Window | None, facts: ModelFacts, dtype: Dtype, machine: Machine
) -> ExecutionConfig:
    hardware = job.hardware
    on_cpu, shards = machine.accelerator == "cpu", hardware.tensor_parallel
    if cause := unsupported_reason(facts.config, "jax"):
        raise JobError(f"hardware.backend: the JAX decoder cannot run this model: {cause}. Use backend torch.")
    if hardware.batching == "packed":
        raise JobError("hardware.batching: JAX has one engine, which pads its steps over a paged cache. Use auto.")
    replicas = unless_auto(hardware.data_parallel, max(1, machine.devices // shards))
    _check_mesh(replicas, shards, read_architecture(facts.config).attentions[0], None if on_cpu else machine.devices)
    # The number of replicas must not decide any limit, or it would decide bits.
    spare = max(0, machine.memory * (1 if on_cpu else shards) - facts.parameters * DTYPE_BYTES[dtype])
    rows, tokens = (32, 512) if on_cpu else (64, 4096)
    return ExecutionConfig(
        task=job.task,
        samples=not job.sampling.is_greedy,
        backend="jax",
        engine="paged",
        kernels="jax",
        window=window,
        level="batch",
        dtype=dtype,
        devices=(machine.accelerator,),
        mesh=(replicas, shards),
        limits=BatchLimits(
            max_batch_rows=unless_auto(hardware.max_batch_rows, rows),
            max_batch_tokens=unless_auto(hardware.max_batch_tokens, tokens),
            threads=unless_auto(hardware.threads, min(machine.cores, _MAX_THREADS)),
            cache_bytes=unless_auto(hardware.cache_memory, max(1, spare // (4 if on_cpu else 2))),
            cache_is_ceiling=hardware.cache_memory == "auto",
            prefix_sharing=hardware.prefix_sharing,
        ),
        environment=machine.environment("jax"),
    )


def _check_mesh(replicas: int, shards: int, shape: AttentionShape, devices: int | None) -> None:
    if splits_into(shape, shards) and (devices is None or replicas * shards <= devices):
        return
    sizes = [size for size in range(1, min(shape.heads, devices or shape.heads) + 1) if splits_into(shape, size)]
    meshes = ", ".join(f"{devices // size if devices else replicas}x{size}" for size in sizes)
    cause = f"the model has {shape.heads} heads and {shape.kv_heads} KV heads"
    raise JobError(
        f"hardware.tensor_parallel: a {replicas}x{shards} mesh is impossible: {cause}"
        f"{f', and there are {devices} devices' if devices else ''}. "
        f"As data_parallel x tensor_parallel, choose from {meshes}, or fewer replicas."
    )
