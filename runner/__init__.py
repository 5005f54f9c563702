"""Plans a job, feeds its rows to workers, and writes the results."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rowmill.runner.run import RunResult, run_job

__all__ = ["RunResult", "run_job"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `rowmill --help` and the workers need not wait for Arrow.
    if name in __all__:
        from rowmill.runner import run

        return getattr(run, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
