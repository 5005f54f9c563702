"""Seeds the global random generators of a tool's process, also those of libraries that are imported later."""

import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_SEEDERS: dict[str, Callable[[Any, int], Any]] = {
    "numpy.random": lambda module, seed: module.seed(seed % (1 << 32)),
    "torch": lambda module, seed: module.manual_seed(seed % (1 << 64)),
}


class Seeder:
    """A hook of `sys.meta_path` that seeds a library as soon as it is imported."""

    def __init__(self) -> None:
        self._seed = 0
        sys.meta_path.insert(0, self)

    def seed(self, seed: int) -> None:
        self._seed = seed
        random.seed(seed)
        for name in _SEEDERS.keys() & sys.modules.keys():
            _SEEDERS[name](sys.modules[name], seed)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _SEEDERS or not (spec := PathFinder.find_spec(name, path)) or not spec.origin:
            return None
        seeder = self

        class SeedingLoader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                _SEEDERS[name](module, seeder._seed)

        spec.loader = SeedingLoader(name, spec.origin)
        return spec
