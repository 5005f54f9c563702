"""Opens a back end by its name, and imports it only then."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from rowmill.backends.types.execution import DecoderBackend, ExecutionConfig, ModelFiles
from rowmill.backends.types.funds import Funds
from rowmill.backends.wrappers.bundles import BundlingBackend


def import_libraries(names: Iterable[str]) -> None:
    for name in names:
        import_module(name)


def open_backend(
    files: ModelFiles, execution: ExecutionConfig, replica: int, funds: Funds | None = None
) -> DecoderBackend:
    """Load the model. Only workers call this. A server that has a price is paid from `funds`."""
    module = import_module(f"rowmill.backends.{execution.backend}.backend")
    return BundlingBackend(module.open_backend(files, execution, replica, *[funds] * bool(execution.server)))


def reference_values(*arguments: Any) -> dict[str, Any]:
    """`torch.reference.reference_values`, with torch imported only in the process that calls this."""
    from rowmill.backends.torch import reference

    return reference.reference_values(*arguments)
