"""Chooses a job's engine, kernels, devices and batch limits on the torch back end. Imports no torch."""

from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from loguru import logger

from rowmill.backends.devices import Machine, interprets_cuda
from rowmill.backends.kernels.cuda.tiling import LARGEST_HEAD
from rowmill.backends.model.decoders.architectures import read_architecture
from rowmill.backends.model.decoders.quantized import read_quantization
from rowmill.backends.model.decoders.shapes import Architecture
from rowmill.backends.model.decoders.sharding import can_split, share_of
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.families import DECODING
from rowmill.backends.model.parameters import bytes_on_gpu, has_tied_head
from rowmill.backends.torch.verdicts import SelfTest, like_encoder, verdict_key
from rowmill.backends.types.execution import Capabilities, ExecutionConfig, KernelSet
from rowmill.backends.types.sequence import Window
from rowmill.backends.types.weight_format import WeightFormat
from rowmill.schemas.errors import JobError
from rowmill.schemas.fields import unless_auto
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.job import DTYPE_BYTES, Dtype, Job
from rowmill.schemas.stored import BatchLimits, Level

# (engine, on a CPU) -> max_batch_rows, max_batch_tokens
_AUTO_LIMITS = {
    ("packed", True): (64, 768),
    ("packed", False): (64, 4096),
    ("left_pad", True): (32, 16384),
    ("left_pad", False): (128, 65536),
}
# The GPU's minimum GiB -> max_batch_rows, max_batch_tokens, for the CUDA kernels
_CUDA_LIMITS = {30: (1024, 8192), 6: (256, 4096), 0: (64, 256)}
CORES_PER_REPLICA = 8
# Numba is not among the libraries: it reads its thread count when it is imported.
CAPABILITIES = Capabilities(
    loads_model=True,
    takes_tokens=True,
    scores_tokens=True,
    libraries=("transformers.modeling_utils", "transformers.generation.utils"),
)


class _KernelChoice(NamedTuple):
    # None: transformers' code, left-padded.
    kernels: KernelSet | None
    level: Level = "batch"
    # Why the job does not get faster kernels or a higher level.
    note: str | None = None
    # For the CUDA kernels: the architecture on each GPU, which the self-test has passed.
    tested: Architecture | None = None


def check_settings(job: Job) -> None:
    if job.model.adapter:
        require_peft()


def require_peft() -> None:
    if find_spec("peft") is None:
        raise JobError("model.adapter: adapters need PEFT. Install rowmill with its `lora` extra, or: pip install peft")


def configure_execution(
    job: Job,
    window: Window | None,
    facts: ModelFacts,
    dtype: Dtype,
    machine: Machine,
    images: bool,
    self_test: SelfTest,
) -> ExecutionConfig:
    hardware, on_cpu, shards = job.hardware, machine.accelerator == "cpu", job.hardware.tensor_parallel
    to_fp8, int8, int16 = job.model.quantize == "fp8", job.model.quantize == "int8", dtype == "int16"
    fp8 = machine.fp8 and facts.is_decoder and bool(to_fp8 or read_quantization(facts.config).fp8_products)
    unsupported_reason = _unsupported_reason(job.task.kind, facts, images)
    if shards > 1:
        _check_split(hardware, facts, machine, unsupported_reason)
    if int8 or int16:
        _check_integers(job, dtype, integer_unsupported_reason(job, facts, machine, images))
        dtype = "float32"  # The type of the values between the integer products.
    kernels, level, note, tested = _choose_kernels(
        job, window, facts, dtype, machine, unsupported_reason, fp8, self_test
    )
    weights = WeightFormat.FLOAT
    if int8 or int16:
        weights = WeightFormat.INT8 if int8 else WeightFormat.INT16
    elif kernels == "cuda" and fp8:
        weights = WeightFormat.FP8 if to_fp8 else WeightFormat.STORED_FP8
    if to_fp8 and not weights.is_fp8:
        cause = (note or "hardware.batching is left_pad") if machine.fp8 else "this machine has no such GPU"
        cause = cause if facts.is_decoder else "this model is not a decoder"
        raise JobError(
            "model.quantize: fp8 needs a decoder on the packed engine, on a GPU of compute capability 8.9 or later, "
            f"and {cause}. Remove the key."
        )
    keeps_cache = kernels is not None and facts.is_decoder
    if hardware.cache_memory != "auto" and not keeps_cache:
        if job.task.kind not in DECODING:
            raise JobError(f"hardware.cache_memory: {job.task.kind} keeps no cache here. Remove the key.")
        raise JobError(
            f"hardware.cache_memory: it sizes the packed engine's cache, and this job is left-padded"
            f"{f' because {note}' if note else ''}. Remove it, and bound memory with hardware.max_batch_tokens."
        )
    weight_bytes = facts.parameters * DTYPE_BYTES["int16" if weights.is_integer else dtype] // (1 if on_cpu else shards)
    if tested and facts.is_decoder:
        weight_bytes = bytes_on_gpu(tested, has_tied_head(facts.config), DTYPE_BYTES[dtype])
    devices, threads = _replicas(hardware, machine, weight_bytes, level == "row")
    rows, tokens = _auto_limits(job.task.kind, facts, kernels, machine)
    limits = BatchLimits(
        max_batch_rows=unless_auto(hardware.max_batch_rows, rows),
        max_batch_tokens=unless_auto(hardware.max_batch_tokens, tokens),
        threads=threads,
    )
    if keeps_cache:
        spare = max(0, machine.memory // (len(devices) if on_cpu else 1) - weight_bytes)
        # At level `row` a GPU's worker takes what it finds free.
        auto = spare // 4 // shards if on_cpu else machine.memory if level == "row" else spare // 2
        cache = {
            "cache_bytes": unless_auto(hardware.cache_memory, max(1, auto)),
            "prefix_sharing": hardware.prefix_sharing,
        }
        limits = limits.model_copy(update=cache | {"cache_is_ceiling": hardware.cache_memory == "auto"})
    return ExecutionConfig(
        task=job.task,
        backend="torch",
        engine="packed" if kernels else "left_pad",
        kernels=kernels,
        window=window,
        level=level,
        dtype=dtype,
        devices=devices,
        limits=limits,
        environment=machine.environment(kernels, portable=weights.is_integer and _is_portable(job, facts, images)),
        note=note,
        cuda_graphs=hardware.cuda_graphs,
        speculates=hardware.speculation and level == "row",
        self_test_key=verdict_key(machine, tested, dtype) if tested else "",
        weight_bytes=0 if on_cpu else weight_bytes,
        device_bytes=machine.memory,
        mesh=(1, shards),
        weights=weights,
        mxfp4=bool(tested and tested.mxfp4),
        images=images,
        samples=not job.sampling.is_greedy,
    )


def integer_unsupported_reason(job: Job, facts: ModelFacts, machine: Machine, images: bool) -> str | None:
    """Why the job cannot run on the CPU's integer kernels."""
    if machine.accelerator != "cpu":
        return f"it would run on {machine.accelerator}"
    if job.hardware.batching == "left_pad":
        return "hardware.batching is left_pad"
    return _unsupported_reason(job.task.kind, facts, images)


def _is_portable(job: Job, facts: ModelFacts, images: bool) -> bool:
    """Whether rowmill's kernels do all of the job's sums. Those of torch and NumPy differ between processors."""
    return job.task.kind in DECODING and not (images or facts.has_adapter or job.conditioning)


def _check_integers(job: Job, dtype: Dtype, unsupported_reason: str | None) -> None:
    """Refuse a job in int8 or int16 that would be computed in another type than its folder records."""
    if job.model.quantize == "int8":
        if unsupported_reason:
            raise JobError(
                f"model.quantize: int8 needs the packed engine on a CPU, and {unsupported_reason}. "
                "Change that, or remove the key."
            )
        if dtype != "float32":
            raise JobError("model.quantize: int8 takes the place of any other type. Remove model.dtype.")
    elif unsupported_reason:
        raise JobError(
            f"model.dtype: the output folder was begun in int16, which needs the packed engine on a CPU, and "
            f"{unsupported_reason}. Change that, or set model.dtype: float32 and run with --overwrite."
        )


def _check_split(hardware: Hardware, facts: ModelFacts, machine: Machine, unsupported_reason: str | None) -> None:
    shards, cause = hardware.tensor_parallel, unsupported_reason if facts.is_decoder else "this model is not a decoder"
    if cause := cause or ("hardware.batching is left_pad" if hardware.batching == "left_pad" else None):
        raise JobError(
            f"hardware.tensor_parallel: it splits a decoder on the packed engine, and {cause}. "
            "Remove the key; hardware.data_parallel gives more replicas."
        )
    architecture = read_architecture(facts.config)
    max_shards = max(shape.heads for shape in architecture.attentions)
    if machine.accelerator != "cpu" and not interprets_cuda():
        max_shards = min(max_shards, machine.devices)
    if shards not in (counts := [count for count in range(1, max_shards + 1) if can_split(architecture, count)]):
        raise JobError(
            f"hardware.tensor_parallel: this model does not split into {shards} on the devices here. "
            f"Choose from {', '.join(map(str, counts))}."
        )


def _choose_kernels(
    job: Job, window: Window | None, facts: ModelFacts, dtype: Dtype, machine: Machine, unsupported_reason: str | None,
    fp8: bool, self_test: SelfTest,
) -> _KernelChoice:  # fmt: skip
    batching, fits_cpu_kernels = job.hardware.batching, machine.accelerator == "cpu" and dtype == "float32"
    if not (unsupported_reason or facts.is_decoder or fits_cpu_kernels):
        unsupported_reason = cuda_unsupported_reason(machine, dtype)  # Encoders cannot use the reference kernels.
    if batching == "packed" and unsupported_reason:
        raise JobError(f"hardware.batching: this model cannot be packed: {unsupported_reason}. Use auto or left_pad.")
    if batching == "left_pad" or unsupported_reason:
        return _KernelChoice(None, note=unsupported_reason if batching == "auto" else None)
    if fits_cpu_kernels:
        return _KernelChoice("cpu", "row")
    must_pack = batching == "packed" or window is not None or job.hardware.tensor_parallel > 1
    if not (note := cuda_unsupported_reason(machine, dtype)):
        architecture = _architecture_per_gpu(facts, job.hardware.tensor_parallel, fp8)
        if max(layer.head_size for layer in architecture.attentions) > LARGEST_HEAD:
            note = f"the CUDA kernels take heads of up to {LARGEST_HEAD}"
        elif (verdict := self_test(machine, architecture, dtype)).level:
            if verdict.problem:
                logger.warning(
                    "On this GPU {}, so the level is `{}`. `rowmill doctor` says more.", verdict.problem, verdict.level
                )
            return _KernelChoice("cuda", verdict.level, verdict.problem, architecture)
        else:
            must_pack &= facts.is_decoder
            instead = "plain torch operations" if must_pack else "left-padded batches"
            note = "the CUDA kernels failed their self-test"
            logger.warning(
                "The job runs on {}, since {}: {}. `rowmill doctor` tests again.", instead, note, verdict.problem
            )
    return _KernelChoice("reference" if must_pack else None, note=note)


def _architecture_per_gpu(facts: ModelFacts, shards: int, fp8: bool) -> Architecture:
    if not facts.is_decoder:
        return like_encoder(facts.config)
    mxfp4 = read_quantization(facts.config).method == "mxfp4"
    return replace(share_of(read_architecture(facts.config), shards), fp8=fp8, mxfp4=mxfp4)


def _unsupported_reason(task: str, facts: ModelFacts, images: bool) -> str | None:
    """Why no set of kernels can run this task with this model. None if one can."""
    if images and not (facts.unpackable or (facts.vision and facts.vision.packed)):
        return f"the vision tower of {facts.config.model_type} is not in the table of models"
    if facts.unpackable or task in DECODING:
        return facts.unpackable
    if facts.is_decoder and facts.has_remote_body:
        return "it brings its own code"
    if facts.is_decoder:
        return None if task == "embed" else "it is a decoder's classifier"
    return None


def cuda_unsupported_reason(machine: Machine, dtype: Dtype) -> str | None:
    """Why the CUDA kernels cannot be tried on this machine in this dtype. None if they can."""
    if machine.accelerator != "cuda":
        return f"there is no fast kernel for {dtype} on {machine.accelerator}"
    if not machine.kernel_dtypes:
        return "the CUDA kernels need an NVIDIA GPU of compute capability 8.0 or later"
    if dtype not in machine.kernel_dtypes:
        return f"the CUDA kernels need model.dtype {' or '.join(machine.kernel_dtypes)}"
    return None


def _auto_limits(task: str, facts: ModelFacts, kernels: KernelSet | None, machine: Machine) -> tuple[int, int]:
    on_cpu = machine.accelerator == "cpu"
    if kernels == "cuda" and facts.is_decoder:
        return next(limits for min_gib, limits in _CUDA_LIMITS.items() if machine.memory >= min_gib * 2**30)
    if task in DECODING or (kernels and facts.is_decoder):
        return _AUTO_LIMITS["packed" if kernels else "left_pad", on_cpu]
    if facts.speech:
        # Each window in a batch keeps the keys and values of its audio, for every layer of the decoder.
        positions = facts.config.max_source_positions
        window_bytes = 2 * positions * facts.width * facts.config.decoder_layers * DTYPE_BYTES["float32"]
        return max(1, min(16 if on_cpu else 64, machine.memory // 8 // window_bytes)), 1024 * positions
    rows = (16 if on_cpu else 128) if facts.reads_images else 256
    # A masked model's logits are tokens times vocabulary.
    return rows, 2048 if on_cpu or task == "fill_mask" else 32768


def _replicas(hardware: Hardware, machine: Machine, weight_bytes: int, row_level: bool) -> tuple[tuple[str, ...], int]:
    """The first device of each replica, and the number of threads of a replica."""
    on_cpu, shards = machine.accelerator == "cpu", hardware.tensor_parallel
    threads = unless_auto(hardware.threads, min(machine.cores, CORES_PER_REPLICA))
    if hardware.data_parallel != "auto":
        replicas = hardware.data_parallel
    elif on_cpu:
        replicas = max(1, min(machine.cores // threads, machine.memory // (3 * weight_bytes + 2**30)))
    else:
        replicas = max(1, machine.devices // shards)
    if not on_cpu and replicas > max(1, machine.devices // shards):
        raise JobError(
            f"hardware.data_parallel: {replicas} replicas need {replicas * shards} {machine.accelerator} devices, "
            f"and there are {machine.devices} of one model. Lower it, or set it to auto."
        )
    # torch's CPU kernels change bits with the thread count, so there it must not follow the number of replicas.
    if hardware.threads == "auto" and (row_level or not on_cpu):
        threads = max(1, machine.cores // replicas)
    if machine.accelerator == "cuda":
        return tuple(f"cuda:{index}" for index in machine.indices[::shards][:replicas]), threads
    return (machine.accelerator,) * replicas, threads
