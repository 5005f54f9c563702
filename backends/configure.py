"""From a job and its model's config to the engine that runs it and the level that it reaches, or to a refusal."""

from collections.abc import Iterable

from rowmill.backends import devices as torch_devices
from rowmill.backends.devices import Machine
from rowmill.backends.jax import configure as jax_configure
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.server import configure as server_configure
from rowmill.backends.torch import configure as torch_configure
from rowmill.backends.torch.verdicts import SelfTest, cuda_verdict
from rowmill.backends.types.execution import Capabilities, ExecutionConfig
from rowmill.backends.types.sequence import Window
from rowmill.schemas.errors import JobError
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.job import Dtype, Job

_CAPABILITIES = {
    "torch": torch_configure.CAPABILITIES,
    "jax": jax_configure.CAPABILITIES,
    "server": server_configure.CAPABILITIES,
}


def capabilities_of(job: Job) -> Capabilities:
    return _CAPABILITIES[job.hardware.backend]


def check_settings(job: Job) -> None:
    """The refusals that need neither the model nor a device."""
    if job.hardware.backend != "torch":
        for key, value in (("model.quantize", job.model.quantize), ("prompt.image_column", job.prompt.image_column)):
            if value:
                raise JobError(f"{key}: it needs hardware.backend: torch. Set that, or remove the key.")
    if job.hardware.backend == "server":
        server_configure.check_settings(job)
    if job.hardware.backend == "torch":
        torch_configure.check_settings(job)


def find_machine(hardware: Hardware) -> Machine:
    return (jax_configure if hardware.backend == "jax" else torch_devices).find_machine(hardware.accelerator)


def choose_dtype(
    job: Job, facts: ModelFacts, machine: Machine, images: bool, reusable: Iterable[Dtype], allows_int16: bool
) -> Dtype:
    """The type of a new folder. `reusable` are those of results that it could take over, best first.

    Unless it `allows_int16`, the job gets that only by naming it.
    """
    asked, unsupported_reason = job.model.dtype, "hardware.backend is not torch"
    if job.hardware.backend == "torch":
        unsupported_reason = torch_configure.integer_unsupported_reason(job, facts, machine, images) or ""
    if asked == "int16" and unsupported_reason:
        raise JobError(
            f"model.dtype: int16 needs the packed engine on a CPU, and {unsupported_reason}. Remove the key."
        )
    if inherited := next((dtype for dtype in reusable if not (dtype == "int16" and unsupported_reason)), None):
        return inherited
    if allows_int16 and not (unsupported_reason or job.model.quantize or asked == "float32"):
        return "int16"  # It is nearer to the weights than either half type, and faster.
    return _auto_dtype(facts, machine) if asked == "auto" else asked


def _auto_dtype(facts: ModelFacts, machine: Machine) -> Dtype:
    if machine.accelerator != "cpu":
        # Some multimodal configs name the type only for their text model.
        configs = facts.config, getattr(facts.config, "text_config", None)
        own = str(next(filter(None, (getattr(each, "dtype", None) for each in configs)), "")).removeprefix("torch.")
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
    if facts.is_recurrent:
        raise JobError("xl_memory: this model's recurrent layers have a memory of their own. Remove the key.")
    window = Window(segment, memory, asked.sinks, "keys" if facts.rotary else "tokens")
    # Within a window, LongRoPE keeps the frequencies of short rows.
    if (context := facts.rotary_threshold or facts.context) and window.reach > context:
        raise JobError(
            f"xl_memory: segment, memory and sinks come to {window.reach} tokens, and the model has {context} "
            "positions. Lower memory_length or segment_length."
        )
    return window


def configure_execution(
    job: Job,
    facts: ModelFacts,
    dtype: Dtype,
    machine: Machine,
    images: bool = False,
    self_test: SelfTest = cuda_verdict,
) -> ExecutionConfig:
    """`images`: whether prompts have any. `self_test` must run on `machine`."""
    window = choose_window(job, facts)
    if images and (window or job.hardware.backend == "jax"):
        key = "xl_memory" if window else "hardware.backend"
        raise JobError(f"{key}: prompts with images need the torch back end, without xl_memory. Remove the key.")
    if job.hardware.backend == "jax":
        return jax_configure.configure_execution(job, window, facts, dtype, machine)
    return torch_configure.configure_execution(job, window, facts, dtype, machine, images, self_test)
