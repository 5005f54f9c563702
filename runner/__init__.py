"""Plans a job, feeds its rows to workers, and writes the results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rowmill.runner.api import Engine, compare_outputs, open_output, plan_job, run_job, verify_output
    from rowmill.runner.graph.result import RunResult
    from rowmill.runner.prompts.packed_strings import decode_codes, decode_vector, encode_codes, encode_vector

__all__ = [
    "Engine", "RunResult", "compare_outputs", "decode_codes", "decode_vector", "encode_codes", "encode_vector",
    "open_output", "plan_job", "run_job", "verify_output",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `rowmill --help` and the workers need not wait for Arrow.
    if name in __all__:
        return getattr(import_module(f"{__name__}.{'prompts.packed_strings' if 'code_' in name else 'api'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
