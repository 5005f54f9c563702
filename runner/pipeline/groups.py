"""Cuts a shard's requests into the groups that back ends get."""

from rowmill.backends.types.requests import Request
from rowmill.backends.types.route import Route

# A back end that refills its batch needs more rows at hand than the batch holds.
_REFILLS = 4


def cut_groups(route: Route, requests: list[Request]) -> list[list[Request]]:
    """At level `batch` a group is what repeats, so it is also what is saved and verified. Only the requests and the
    frozen limits decide it."""
    if route.level != "batch":
        return [requests] if requests else []
    if route.limits.cache_bytes:
        size, ordered = _REFILLS * route.limits.max_batch_rows, sorted(requests, key=lambda request: request.prompt)
    else:
        size, ordered = route.limits.max_batch_rows, sorted(requests, key=lambda request: -len(request.prompt))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
