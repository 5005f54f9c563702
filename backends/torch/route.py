"""The engine, devices and limits that a job gets on the torch back end. Imports no torch."""

from importlib.util import find_spec

from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.families import DECODING
from rowmill.backends.types.route import Route
from rowmill.backends.types.window import Window
from rowmill.schemas.errors import JobError
from rowmill.schemas.fields import unless_auto
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.job import DTYPE_BYTES, Dtype, Job
from rowmill.schemas.stored import BatchLimits

# (engine, on a CPU) -> max_batch_rows, max_batch_tokens
_AUTO_LIMITS = {
    ("packed", True): (64, 768),
    ("packed", False): (64, 4096),
    ("left_pad", True): (32, 16384),
    ("left_pad", False): (128, 65536),
}
CORES_PER_REPLICA = 8


def check_settings(job: Job) -> None:
    if job.hardware.tensor_parallel != 1:
        raise JobError(
            "hardware.tensor_parallel: the torch back end keeps a replica on one device. "
            "Set hardware.backend: jax to split the model, or use hardware.data_parallel for more replicas."
        )
    if job.model.adapter and find_spec("peft") is None:
        raise JobError("model.adapter: adapters need PEFT. Install rowmill with its `lora` extra, or: pip install peft")


def choose_route(job: Job, window: Window | None, facts: ModelFacts, dtype: Dtype, machine: Machine) -> Route:
    hardware, on_cpu = job.hardware, machine.accelerator == "cpu"
    packed, note = _packing(job, window, facts, dtype, machine)
    keeps_cache = packed and job.task.kind in DECODING
    row_level = packed and on_cpu and dtype == "float32"
    weight_bytes = facts.parameters * DTYPE_BYTES[dtype]
    devices, threads = _replicas(hardware, machine, weight_bytes, row_level)
    rows, tokens = _auto_limits(job.task.kind, facts, packed, on_cpu)
    spare = max(0, machine.memory // (len(devices) if on_cpu else 1) - weight_bytes)
    return Route(
        task=job.task,
        backend="torch",
        engine="packed" if packed else "left_pad",
        window=window,
        level="row" if row_level else "batch",
        dtype=dtype,
        devices=devices,
        limits=BatchLimits(
            max_batch_rows=unless_auto(hardware.max_batch_rows, rows),
            max_batch_tokens=unless_auto(hardware.max_batch_tokens, tokens),
            threads=threads,
            cache_bytes=unless_auto(hardware.cache_memory, spare // (4 if on_cpu else 2)) if keeps_cache else 0,
        ),
        cache_is_ceiling=hardware.cache_memory == "auto",
        prefix_sharing=hardware.prefix_sharing,
        environment=machine.environment,
        note=note,
    )


def _packing(
    job: Job, window: Window | None, facts: ModelFacts, dtype: Dtype, machine: Machine
) -> tuple[bool, str | None]:
    """Whether the packed engine runs the job, and why `auto` did not take it."""
    hardware, obstacle = job.hardware, facts.unpackable
    fast_kernels = machine.accelerator == "cpu" and dtype == "float32"
    if job.task.kind not in DECODING:
        if hardware.cache_memory != "auto":
            raise JobError(f"hardware.cache_memory: {job.task.kind} keeps no cache. Remove the key.")
        if facts.family == "causal" or not fast_kernels:
            obstacle = obstacle or "only BERT-like encoders in float32 on a CPU are packed"
    if hardware.batching == "packed" and obstacle:
        raise JobError(f"hardware.batching: this model cannot be packed: {obstacle}. Use auto or left_pad.")
    if not (fast_kernels or window):
        obstacle = obstacle or f"there is no fast kernel for {dtype} on {machine.accelerator}"
    note = obstacle if hardware.batching == "auto" else None
    packed = hardware.batching != "left_pad" and note is None
    if not packed and hardware.cache_memory != "auto":
        raise JobError(
            f"hardware.cache_memory: it sizes the packed engine's cache, and this job is left-padded"
            f"{f' because {note}' if note else ''}. Remove it, and bound memory with hardware.max_batch_tokens."
        )
    return packed, note


def _auto_limits(task: str, facts: ModelFacts, packed: bool, on_cpu: bool) -> tuple[int, int]:
    if task in DECODING:
        return _AUTO_LIMITS["packed" if packed else "left_pad", on_cpu]
    rows = (16 if on_cpu else 128) if facts.reads_images else 256
    # A masked model's logits are tokens times vocabulary.
    return rows, 2048 if on_cpu or task == "fill_mask" else 32768


def _replicas(hardware: Hardware, machine: Machine, weight_bytes: int, row_level: bool) -> tuple[tuple[str, ...], int]:
    """A device for each replica, and the threads of each."""
    on_cpu = machine.accelerator == "cpu"
    threads = unless_auto(hardware.threads, min(machine.cores, CORES_PER_REPLICA))
    if hardware.data_parallel != "auto":
        replicas = hardware.data_parallel
    elif on_cpu:
        replicas = max(1, min(machine.cores // threads, machine.memory // (3 * weight_bytes + 2**30)))
    else:
        replicas = machine.devices
    if not on_cpu and replicas > machine.devices:
        raise JobError(
            f"hardware.data_parallel: {replicas} replicas need as many {machine.accelerator} devices, "
            f"and there are {machine.devices}. Lower it, or set it to auto."
        )
    # torch's CPU kernels change bits with the thread count, so there it must not follow the number of replicas.
    if hardware.threads == "auto" and (row_level or not on_cpu):
        threads = max(1, machine.cores // replicas)
    if machine.accelerator == "cuda":
        return tuple(f"cuda:{index}" for index in range(replicas)), threads
    return (machine.accelerator,) * replicas, threads
