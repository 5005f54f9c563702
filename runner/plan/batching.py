"""The batching policy: what level `batch` freezes, so that a row meets the same neighbours in every run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loguru import logger

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request
from rowmill.schemas.stored import BatchLimits

if TYPE_CHECKING:  # Every replica imports this module, and would wait for the planner's libraries.
    from rowmill.runner.plan.model import ResolvedModel

# A back end that refills its batch needs more rows at hand than the batch holds.
_REFILLS = 4


@dataclass(frozen=True)
class BatchPolicy:
    """How requests are grouped for a back end. At levels `row` and `none`, any grouping will do."""

    execution: ExecutionConfig

    @property
    def is_fixed(self) -> bool:
        """Whether bits repeat only for whole groups. A group is then also the unit that is saved and verified."""
        return self.execution.level == "batch"

    @property
    def frozen_limits(self) -> BatchLimits | None:
        """The limits that plans and parts must record."""
        return self.execution.limits if self.is_fixed else None

    def groups(self, requests: list[Request]) -> list[list[Request]]:
        """Cut a shard's requests into groups. Only the requests and the frozen limits decide a fixed group."""
        if not self.is_fixed:
            return [requests] if requests else []
        if self.execution.limits.cache_bytes:
            ordered = sorted(requests, key=lambda request: tuple(request.prompt))
        else:
            ordered = sorted(requests, key=lambda request: -len(request.prompt))
        return [ordered[start : start + self._group_size] for start in range(0, len(ordered), self._group_size)]

    def without_idle_replicas(self, rows_by_shard: Iterable[int]) -> ExecutionConfig:
        """The configuration without the replicas that so many input rows would leave with no work."""
        groups = sum(-(-rows // self._group_size) if self.is_fixed else bool(rows) for rows in rows_by_shard)
        return replace(self.execution, devices=self.execution.devices[: max(1, groups)])

    @property
    def _group_size(self) -> int:
        return self.execution.limits.max_batch_rows * (_REFILLS if self.execution.limits.cache_bytes else 1)


def with_frozen_limits(model: "ResolvedModel", frozen: BatchLimits) -> ExecutionConfig:
    """The model's configuration with the engine and the limits of a plan that was begun at level `batch`."""
    hardware, is_paged = model.job.hardware, bool(frozen.cache_bytes)
    execution = model.execution if is_paged else model.execution_with(batching="left_pad", cache_memory="auto")
    if execution.level != "batch" or is_paged != bool(execution.limits.cache_bytes):
        return execution
    kept: dict[str, Any] = frozen.model_dump(include={"max_batch_rows", "max_batch_tokens", "threads"})
    if is_paged:
        size = "auto" if frozen.cache_is_ceiling else frozen.cache_bytes
        kept |= {"cache_memory": size, "prefix_sharing": frozen.prefix_sharing}
    else:
        kept |= {"cache_memory": "auto", "batching": "left_pad"}
        if hardware.batching != "left_pad":
            execution = replace(execution, note=model.facts.unpackable or "the plan was begun so")
    for key, value in kept.items():
        if getattr(hardware, key) not in ("auto", value):
            logger.warning(
                "hardware.{} stays {}: at level `batch` it decides bits, so the plan froze it. "
                "--overwrite takes the new value for the remaining parts, at level `none`.",
                key,
                str(value).lower(),
            )
    return replace(execution, limits=frozen)
