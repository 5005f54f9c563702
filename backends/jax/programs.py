"""Compiles each function once for each shape, through JAX's persistent cache."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from rowmill.backends.filesystems import cache_folder

_COMPILING = threading.Lock()


def use_persistent_cache() -> None:
    jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Programs:
    """The compiled programs of one mesh."""

    def __init__(self, mesh: Mesh, counters: Counter[str]) -> None:
        self._mesh, self._counters = mesh, counters
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def call(
        self, key: tuple[Any, ...], function: Callable[..., Any], outputs: Any, *arguments: Any, donate: int = 0
    ) -> Any:
        """Run `function` on each shard, compiling it the first time that `key` is seen.

        `key` is a name, followed by whatever decides the arguments' shapes. `outputs` says how the results are split.
        The first `donate` arguments are overwritten by the results.
        """
        if key not in self.compiled:
            specs = jax.tree.map(lambda array: array.sharding.spec, arguments)
            sharded = jax.shard_map(function, mesh=self._mesh, in_specs=specs, out_specs=outputs, check_vma=False)

            def named(*values: Any) -> Any:
                return sharded(*values)

            named.__name__ = key[0]
            self.compiled[key] = _compile(key[0], jax.jit(named, donate_argnums=range(donate)).lower(*arguments))
            self._counters["programs"] += 1
        return self.compiled[key](*arguments)


def _compile(name: str, lowered: Any) -> Any:
    """Compile, dropping damaged cache entries.

    JAX writes them in place, and never replaces one that a kill cut short.
    """
    with _COMPILING:
        try:
            jax.config.update("jax_raise_persistent_cache_errors", True)
            return lowered.compile()
        except Exception:
            jax.config.update("jax_raise_persistent_cache_errors", False)
            for entry in (cache_folder() / "jax").glob(f"jit_{name}-*"):
                entry.unlink(missing_ok=True)
            return lowered.compile()
