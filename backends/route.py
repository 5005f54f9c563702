"""From a job and its model's config to the engine that runs it and the level that it reaches, or to a refusal."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rowmill.backends import devices as torch_devices
from rowmill.backends.api import Backend, ModelFiles, Route
from rowmill.backends.bundles import Bundling
from rowmill.backends.devices import Machine
from rowmill.backends.families import check_fit
from rowmill.backends.jax import route as jax_route
from rowmill.backends.server import route as server_route
from rowmill.backends.support import ModelFacts
from rowmill.backends.window import Window
from rowmill.schemas.errors import JobError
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
_SLOW_IMPORTS = {
    "torch": ("transformers.modeling_utils", "transformers.generation.utils"),
    "jax": ("jax", "transformers.models.auto.tokenization_auto"),
    "server": (),
}
CORES_PER_REPLICA = 8


def check_settings(job: Job) -> None:
    """The refusals that need neither the model nor a device."""
    if job.hardware.backend == "server":
        server_route.check_settings(job)
    if job.hardware.backend != "torch":
        return
    if job.hardware.tensor_parallel != 1:
        raise JobError(
            "hardware.tensor_parallel: the torch back end keeps a replica on one device. "
            "Set hardware.backend: jax to split the model, or use hardware.data_parallel for more replicas."
        )
    if job.model.adapter and find_spec("peft") is None:
        raise JobError("model.adapter: adapters need PEFT. Install rowmill with its `lora` extra, or: pip install peft")


def find_machine(hardware: Hardware) -> Machine:
    return (jax_route if hardware.backend == "jax" else torch_devices).find_machine(hardware.accelerator)


def auto_dtype(facts: ModelFacts, machine: Machine) -> Dtype:
    if machine.accelerator != "cpu":
        own = str(getattr(facts.config, "dtype", None)).removeprefix("torch.")
        if own == "bfloat16" or (own == "float16" and machine.accelerator == "tpu"):
            return "bfloat16"
        if own == "float16":
            return "float16"
    return "float32"


def choose_window(job: Job, facts: ModelFacts) -> Window | None:
    asked, own = job.xl_memory, facts.own_window
    check_fit(facts.family, job.task.kind, job.hardware.backend)
    if (asked or own) and (facts.family != "causal" or job.task.kind == "embed"):
        raise JobError(
            "xl_memory: it needs a causal model, and generate, score or choose. Change the task or remove it."
        )
    if asked is None:
        return own
    segment, memory = asked.segment_length, asked.memory_length
    if own:
        if asked.sinks:
            raise JobError(
                "xl_memory.sinks: this model was trained with a memory of its own, and none. Remove the key."
            )
        if segment and segment > own.segment:
            raise JobError(f"xl_memory.segment_length: the model takes at most {own.segment}. Lower it, or remove it.")
        return Window(segment or own.segment, own.memory if memory is None else memory, 0, "states")
    if segment is None or memory is None:
        key = "segment_length" if segment is None else "memory_length"
        raise JobError(f"xl_memory.{key}: this model has none of its own. Give one, such as 256.")
    if job.hardware.backend == "torch" and (facts.unpackable or job.hardware.batching == "left_pad"):
        reason = facts.unpackable or "hardware.batching is left_pad"
        raise JobError(f"xl_memory: it needs the packed engine, and {reason}. Change that, or remove the key.")
    window = Window(segment, memory, asked.sinks, "keys" if facts.rotary else "tokens")
    if facts.context and window.reach > facts.context:
        raise JobError(
            f"xl_memory: segment, memory and sinks come to {window.reach} tokens, and the model has {facts.context} "
            "positions. Lower memory_length or segment_length."
        )
    return window


def choose_route(job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine) -> Route:
    hardware, window = job.hardware, choose_window(job, facts)
    if hardware.backend == "jax":
        return jax_route.choose_route(hardware, job.task, window, facts, dtype, machine)
    on_cpu = machine.accelerator == "cpu"
    fast_kernels = on_cpu and dtype == "float32"
    encodes = job.task.kind in ("classify", "fill_mask", "embed")
    if encodes and not facts.unpackable and (facts.family == "causal" or not fast_kernels):
        facts = replace(facts, unpackable="only BERT-like encoders in float32 on a CPU are packed")
    if encodes and hardware.cache_memory != "auto":
        raise JobError(f"hardware.cache_memory: {job.task.kind} keeps no cache. Remove the key.")
    if hardware.batching == "packed" and facts.unpackable:
        raise JobError(f"hardware.batching: this model cannot be packed: {facts.unpackable}. Use auto or left_pad.")
    note = None
    if hardware.batching == "auto":
        note = facts.unpackable or (
            None if fast_kernels or window else f"there is no fast kernel for {dtype} on {machine.accelerator}"
        )
    packed = hardware.batching != "left_pad" and note is None
    if not packed and hardware.cache_memory != "auto":
        raise JobError(
            f"hardware.cache_memory: it sizes the packed engine's cache, and this job is left-padded"
            f"{f' because {note}' if note else ''}. Remove it, and bound memory with hardware.max_batch_tokens."
        )
    row_level = packed and fast_kernels
    weight_bytes = facts.parameters * DTYPE_BYTES[dtype]
    devices, threads = _replicas(hardware, machine, weight_bytes, row_level)
    rows, tokens = _AUTO_LIMITS["packed" if packed else "left_pad", on_cpu]
    if encodes:
        # A masked model's logits are tokens times vocabulary.
        rows, tokens = (
            (16 if on_cpu else 128) if facts.reads_images else 256,
            2048 if on_cpu or job.task.kind == "fill_mask" else 32768,
        )
    if hardware.cache_memory != "auto":
        cache_bytes = int(hardware.cache_memory)
    else:
        share = machine.memory // (len(devices) if on_cpu else 1)
        cache_bytes = max(0, share - weight_bytes) // (4 if on_cpu else 2)
    return Route(
        task=job.task,
        backend="torch",
        engine="packed" if packed else "left_pad",
        window=window,
        level="row" if row_level else "batch",
        dtype=dtype,
        devices=devices,
        limits=BatchLimits(
            max_batch_rows=rows if hardware.max_batch_rows == "auto" else hardware.max_batch_rows,
            max_batch_tokens=tokens if hardware.max_batch_tokens == "auto" else hardware.max_batch_tokens,
            threads=threads,
            cache_bytes=cache_bytes if packed and not encodes else 0,
        ),
        cache_is_ceiling=hardware.cache_memory == "auto",
        prefix_sharing=hardware.prefix_sharing,
        environment=machine.environment,
        note=note,
    )


def import_libraries(backend: str) -> None:
    """The slow imports that every model needs. Numba is not among them: it reads its thread count when imported."""
    for name in _SLOW_IMPORTS[backend]:
        import_module(name)


def open_backend(files: ModelFiles, route: Route, replica: int) -> Backend:
    """Load the model. Only workers call this."""
    return Bundling(import_module(f"rowmill.backends.{route.backend}.backend").open_backend(files, route, replica))


def reference_values(*arguments: Any) -> dict[str, Any]:
    from rowmill.backends.torch import reference

    return reference.reference_values(*arguments)


def _replicas(hardware: Hardware, machine: Machine, weight_bytes: int, row_level: bool) -> tuple[tuple[str, ...], int]:
    """A device for each replica, and the threads of each."""
    on_cpu = machine.accelerator == "cpu"
    threads = min(machine.cores, CORES_PER_REPLICA) if hardware.threads == "auto" else hardware.threads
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
