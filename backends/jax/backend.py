"""Builds the device mesh, with one engine for each data-parallel row of it."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import numba
import numpy as np
from jax.sharding import Mesh

from rowmill.backends.engine.loop import EngineCore
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.jax.layout import BLOCK
from rowmill.backends.jax.model_runner import JaxModelRunner
from rowmill.backends.jax.programs import use_persistent_cache
from rowmill.backends.kernels.cpu.outputs import HostSamplingRunner, compile_sampler
from rowmill.backends.memory import is_out_of_memory, return_freed_memory
from rowmill.backends.model.decoders.architectures import read_architecture
from rowmill.backends.model.decoders.shapes import Architecture
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.model.facts import ModelFacts, read_facts
from rowmill.backends.model.lora import Lora
from rowmill.backends.output_processors.factory import open_processor
from rowmill.backends.types.execution import Backend, ExecutionConfig, ModelFiles
from rowmill.backends.wrappers.replicas import ReplicatedBackend
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import DTYPE_BYTES

# Unlike the packed engine's, this cache takes all of its memory at once.
_AUTO_CACHE_TOKENS_PER_ROW = {"cpu": 512, "cuda": 2048, "tpu": 2048}


def open_backend(files: ModelFiles, execution: ExecutionConfig, replica: int) -> Backend:
    facts = read_facts(files)
    architecture, grid = read_architecture(facts.config), device_grid(execution)
    numba.set_num_threads(
        1 if execution.devices[0] == "cpu" else min(execution.limits.threads, numba.config.NUMBA_NUM_THREADS)
    )
    compile_sampler(execution.task.kind, execution.samples)
    engines, processor_for = [], partial(open_processor, files, facts)
    try:
        for row in grid:
            model_runner = open_model_runner(files, facts, execution, Mesh(row, ("model",)), counters := Counter[str]())
            scheduler = PagedScheduler(_scheduler_config(architecture, execution), model_runner.reserve, counters)
            engines.append(
                EngineCore(
                    scheduler, HostSamplingRunner(model_runner), processor_for(execution), processor_for=processor_for
                )
            )
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(
            "The model and its cache do not fit. Raise hardware.tensor_parallel, or use a smaller model.dtype or "
            "hardware.cache_memory."
        ) from None
    return_freed_memory()
    return engines[0] if len(engines) == 1 else ReplicatedBackend(engines)


def device_grid(execution: ExecutionConfig) -> np.ndarray:
    """The devices as a [data, model] array. On a CPU they are virtual, and JAX makes them when it is first used."""
    platform, count = execution.devices[0], execution.mesh[0] * execution.mesh[1]
    os.environ["PJRT_NPROC"] = str(execution.limits.threads)
    if platform == "cpu":
        with suppress(RuntimeError):  # JAX has made its devices already.
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", count)
    use_persistent_cache()
    return np.array(jax.devices(platform)[:count]).reshape(execution.mesh)


def open_model_runner(
    files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, mesh: Mesh, counters: Counter[str]
) -> JaxModelRunner:
    lora = Lora(files.adapter) if files.adapter else None
    if lora and (feature := lora.other_feature):
        raise JobError(f"model.adapter: the JAX back end merges plain LoRA, not {feature}. Use backend torch.")
    return JaxModelRunner(
        Checkpoint.open(files.weights, facts.config, execution.dtype, lora), mesh, execution, counters
    )


def _scheduler_config(architecture: Architecture, execution: ExecutionConfig) -> SchedulerConfig:
    values = sum(2 * max(shape.kv_heads, execution.mesh[1]) * shape.head_size for shape in architecture.attentions)
    scheduler_config = SchedulerConfig.of(
        execution, BLOCK, values * DTYPE_BYTES[execution.dtype], _AUTO_CACHE_TOKENS_PER_ROW[execution.devices[0]]
    )
    return replace(scheduler_config, long_above=architecture.long_above)
