"""Puts the mesh together: an engine for each row of devices."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import numba
import numpy as np
from jax.sharding import Mesh

from rowmill.backends.engine.loop import Engine
from rowmill.backends.engine.paging import Paging
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.heads.opening import open_head
from rowmill.backends.jax.layout import BLOCK
from rowmill.backends.jax.programs import use_persistent_cache
from rowmill.backends.jax.stepper import JaxStepper
from rowmill.backends.kernels.cpu.outputs import HostSampling, compile_sampler
from rowmill.backends.memory import is_out_of_memory, return_freed_memory
from rowmill.backends.model.decoders.architectures import read_architecture
from rowmill.backends.model.decoders.shapes import Architecture
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.model.facts import ModelFacts, read_facts
from rowmill.backends.model.lora import Lora
from rowmill.backends.types.route import Backend, ModelFiles, Route
from rowmill.backends.wrappers.replicas import Replicas
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import DTYPE_BYTES

# Unlike the packed engine's, this cache takes all of its memory at once.
_AUTO_CACHE_TOKENS_PER_ROW = {"cpu": 512, "cuda": 2048, "tpu": 2048}


def open_backend(files: ModelFiles, route: Route, replica: int) -> Backend:
    facts = read_facts(files)
    architecture, grid = read_architecture(facts.config), device_grid(route)
    numba.set_num_threads(1 if route.devices[0] == "cpu" else min(route.limits.threads, numba.config.NUMBA_NUM_THREADS))
    compile_sampler(route.task.kind, route.samples)
    engines, head_for = [], partial(open_head, files, facts)
    try:
        for row in grid:
            stepper = open_stepper(files, facts, route, Mesh(row, ("model",)), counters := Counter[str]())
            scheduler = PagedScheduler(_paging(architecture, route), stepper.reserve, counters)
            engines.append(Engine(scheduler, HostSampling(stepper), head_for(route), head_for=head_for))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(
            "The model and its cache do not fit. Raise hardware.tensor_parallel, or use a smaller model.dtype or "
            "hardware.cache_memory."
        ) from None
    return_freed_memory()
    return engines[0] if len(engines) == 1 else Replicas(engines)


def device_grid(route: Route) -> np.ndarray:
    """[data, model]. On a CPU the devices are virtual, and JAX makes them when it is first used."""
    platform, count = route.devices[0], route.mesh[0] * route.mesh[1]
    os.environ["PJRT_NPROC"] = str(route.limits.threads)
    if platform == "cpu":
        with suppress(RuntimeError):  # It has been used already.
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", count)
    use_persistent_cache()
    return np.array(jax.devices(platform)[:count]).reshape(route.mesh)


def open_stepper(files: ModelFiles, facts: ModelFacts, route: Route, mesh: Mesh, counters: Counter[str]) -> JaxStepper:
    lora = Lora(files.adapter) if files.adapter else None
    if lora and (feature := lora.other_feature):
        raise JobError(f"model.adapter: the JAX back end merges plain LoRA, not {feature}. Use backend torch.")
    return JaxStepper(Checkpoint.open(files.weights, facts.config, route.dtype, lora), mesh, route, counters)


def _paging(architecture: Architecture, route: Route) -> Paging:
    values = sum(2 * max(shape.kv_heads, route.mesh[1]) * shape.head_size for shape in architecture.attentions)
    paging = Paging.of(route, BLOCK, values * DTYPE_BYTES[route.dtype], _AUTO_CACHE_TOKENS_PER_ROW[route.devices[0]])
    return replace(paging, long_above=architecture.long_above)
