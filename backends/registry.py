"""Opens a back end by its name. Nothing of a back end is imported before that."""

from importlib import import_module
from typing import Any

from rowmill.backends.types.route import Backend, ModelFiles, Route
from rowmill.backends.wrappers.bundles import Bundling

_SLOW_IMPORTS = {
    "torch": ("transformers.modeling_utils", "transformers.generation.utils"),
    "jax": ("jax", "transformers.models.auto.tokenization_auto"),
    "server": (),
}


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
