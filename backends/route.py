"""From a job and its model's config to the engine that runs it and the level that it reaches, or to a refusal."""

from importlib import import_module
from typing import Any

from rowmill.backends import devices as torch_devices
from rowmill.backends.api import Backend, ModelFiles, Route
from rowmill.backends.bundles import Bundling
from rowmill.backends.devices import Machine
from rowmill.backends.jax import route as jax_route
from rowmill.backends.server import route as server_route
from rowmill.backends.support import ModelFacts
from rowmill.backends.torch import route as torch_route
from rowmill.backends.window import Window
from rowmill.schemas.errors import JobError
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.job import Dtype, Job

_SLOW_IMPORTS = {
    "torch": ("transformers.modeling_utils", "transformers.generation.utils"),
    "jax": ("jax", "transformers.models.auto.tokenization_auto"),
    "server": (),
}


def check_settings(job: Job) -> None:
    """The refusals that need neither the model nor a device."""
    if job.hardware.backend == "server":
        server_route.check_settings(job)
    if job.hardware.backend == "torch":
        torch_route.check_settings(job)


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
    chooser = jax_route if job.hardware.backend == "jax" else torch_route
    return chooser.choose_route(job, choose_window(job, facts), facts, dtype, machine)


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
