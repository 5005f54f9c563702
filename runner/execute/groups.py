"""Cuts a shard's requests into the groups that back ends get."""

from collections.abc import Iterable
from dataclasses import replace

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request

# A back end that refills its batch needs more rows at hand than the batch holds.
_REFILLS = 4


def cut_groups(execution: ExecutionConfig, requests: list[Request]) -> list[list[Request]]:
    """At level `batch` a group is what repeats, so it is also what is saved and verified. Only the requests and the
    frozen limits decide it."""
    if execution.level != "batch":
        return [requests] if requests else []
    size = _group_size(execution)
    if execution.limits.cache_bytes:
        ordered = sorted(requests, key=lambda request: tuple(request.prompt))
    else:
        ordered = sorted(requests, key=lambda request: -len(request.prompt))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def fit_replicas(execution: ExecutionConfig, rows_by_shard: Iterable[int]) -> ExecutionConfig:
    """Without the replicas that so many input rows would leave with no work."""
    groups = sum(
        -(-rows // _group_size(execution)) if execution.level == "batch" else bool(rows) for rows in rows_by_shard
    )
    return replace(execution, devices=execution.devices[: max(1, groups)])


def _group_size(execution: ExecutionConfig) -> int:
    return execution.limits.max_batch_rows * (_REFILLS if execution.limits.cache_bytes else 1)
