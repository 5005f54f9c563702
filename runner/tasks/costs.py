"""The columns that `hardware.server.price` adds to any task."""

import secrets
from typing import Any

import pyarrow as pa

from rowmill.backends.types.results import usage_of
from rowmill.schemas.attempts import attempt_jobs
from rowmill.schemas.hardware import Price
from rowmill.schemas.job import Job

# They describe one purchase, and so differ when a row is computed again.
COST_FIELDS = {"cached_tokens": pa.int32(), "cost": pa.float64()}


def price_of(job: Job) -> Price | None:
    return job.hardware.server.price if job.hardware.server else None


def has_costs(job: Job) -> bool:
    """Whether the job, or a fallback of it, has a price."""
    return any(map(price_of, attempt_jobs(job)))


def may_be_billed(job: Job) -> bool:
    return bool(job.hardware.server and (job.hardware.server.price or job.hardware.server.api_key_env))


def cost_fields(job: Job) -> dict[str, pa.DataType]:
    return COST_FIELDS if price_of(job) else {}


def cost_cells(result: Any, job: Job, reply_id: int | None) -> dict[str, Any]:
    """What a result has cost, even a failure. Nothing without a price, or where no request was billed.

    A reply that has just been bought has no `reply_id` yet, and gets one here.
    """
    if not ((price := price_of(job)) and (usage := usage_of(result))):
        return {}
    reply_id = secrets.randbits(63) if reply_id is None else reply_id
    return {"cached_tokens": usage.billed_tokens[1], "cost": price.cost(usage), "reply_id": reply_id}
