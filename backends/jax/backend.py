"""Puts the mesh together: an engine for each row of devices."""

import os
from collections import Counter
from contextlib import suppress

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax.sharding import Mesh

from rowmill.backends.devices import return_freed_memory
from rowmill.backends.engine.loop import Engine
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.heads.opening import open_head
from rowmill.backends.jax.programs import use_persistent_cache
from rowmill.backends.jax.stepper import JaxStepper
from rowmill.backends.jax.traits import Traits, read_traits
from rowmill.backends.jax.weights import load_weights
from rowmill.backends.model.facts import read_facts
from rowmill.backends.types.route import Backend, ModelFiles, Route
from rowmill.backends.wrappers.replicas import Replicas
from rowmill.schemas.errors import JobError

# Unlike the packed engine's, this cache takes all of its memory at once.
_AUTO_CACHE_TOKENS_PER_ROW = {"cpu": 512, "cuda": 2048, "tpu": 2048}


def open_backend(files: ModelFiles, route: Route, replica: int) -> Backend:
    facts = read_facts(files)
    traits, grid = read_traits(facts.config), device_grid(route)
    numba.set_num_threads(1 if route.devices[0] == "cpu" else min(route.limits.threads, numba.config.NUMBA_NUM_THREADS))
    engines = []
    for row in grid:
        scheduler = _scheduler(traits, route)
        stepper = open_stepper(files, traits, route, Mesh(row, ("model",)), scheduler.counters)
        engines.append(Engine(scheduler, stepper, open_head(files, facts, route)))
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


def open_stepper(files: ModelFiles, traits: Traits, route: Route, mesh: Mesh, counters: Counter[str]) -> JaxStepper:
    try:
        weights = load_weights(files, traits, mesh, jnp.dtype(route.dtype))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise JobError(
            "The model does not fit. Raise hardware.tensor_parallel, or use a smaller model.dtype."
        ) from None
    return_freed_memory()
    return JaxStepper(traits, weights, mesh, route, counters)


def _scheduler(traits: Traits, route: Route) -> PagedScheduler:
    kv_heads = max(traits.kv_heads, route.mesh[1])
    token_bytes = 2 * len(traits.scales) * kv_heads * traits.head_size * jnp.dtype(route.dtype).itemsize
    return PagedScheduler.for_route(route, token_bytes, _AUTO_CACHE_TOKENS_PER_ROW[route.devices[0]])
