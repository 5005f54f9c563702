"""Chooses how a job runs on its back end: dtype, XL window, engine and reproducibility level.

Refuses what cannot run.
"""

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
    """Raise JobError for settings that can be refused without looking at the model or a device."""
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
    """The dtype for a new output folder.

    `reusable` are the dtypes of stored results that the job could reuse, best first. Without `allows_int16`, the job
    gets int16 only by naming it.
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
        return "int16"  # int16 is closer to the stored weights than either half type, and faster.
    return _auto_dtype(facts, machine) if asked == "auto" else asked


def _auto_dtype(facts: ModelFacts, machine: Machine) -> Dtype:
    if machine.accelerator != "cpu":
        # Some multimodal configs name the type only for their text model.
        configs = facts.config, getattr(facts.config, "text_config", None)
        stored = str(next(filter(None, (getattr(config, "dtype", None) for config in configs)), "")).removeprefix(
            "torch."
        )
        if stored == "bfloat16" or (stored == "float16" and machine.accelerator == "tpu"):
            return "bfloat16"
        if stored == "float16":
            return "float16"
    return "float32"


def choose_window(job: Job, facts: ModelFacts) -> Window | None:
    """The job's XL segment and memory, from `xl_memory` and what the model was trained with. None without either."""
    asked, trained = job.xl_memory, facts.trained_window
    if (asked or trained) and (facts.family != "causal" or job.task.kind == "embed"):
        raise JobError(
            "xl_memory: it needs a causal model, and generate, score or choose. Change the task or remove it."
        )
    if asked is None:
        return trained
    segment, memory = asked.segment_length, asked.memory_length
    if trained:
        if asked.sinks:
            raise JobError("xl_memory.sinks: this model was trained with XL memory that has no sinks. Remove the key.")
        if segment and segment > trained.segment:
            raise JobError(
                f"xl_memory.segment_length: the model takes at most {trained.segment}. Lower it, or remove it."
            )
        return Window(segment or trained.segment, trained.memory if memory is None else memory, 0, "states")
    if segment is None or memory is None:
        key = "segment_length" if segment is None else "memory_length"
        raise JobError(f"xl_memory.{key}: this model was not trained with one. Give a length, such as 256.")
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
    """The job's engine, kernels, devices and limits.

    `images` says whether any prompt has one. `self_test` must run on `machine`.
    """
    window = choose_window(job, facts)
    if images and (window or job.hardware.backend == "jax"):
        key = "xl_memory" if window else "hardware.backend"
        raise JobError(f"{key}: prompts with images need the torch back end, without xl_memory. Remove the key.")
    if job.hardware.backend == "jax":
        return jax_configure.configure_execution(job, window, facts, dtype, machine)
    return torch_configure.configure_execution(job, window, facts, dtype, machine, images, self_test)
