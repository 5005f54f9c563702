"""The columns that `hardware.server.price` adds to any task."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.backends.types.results import usage_of
from rowmill.schemas.hardware import Price
from rowmill.schemas.job import Job

# They describe one purchase, and so differ when a row is computed again.
COST_FIELDS = {"cached_tokens": pa.int32(), "cost": pa.float64()}


def price_of(job: Job) -> Price | None:
    return job.hardware.server.price if job.hardware.server else None


def may_be_billed(job: Job) -> bool:
    return bool(job.hardware.server and (job.hardware.server.price or job.hardware.server.api_key_env))


def cost_fields(job: Job) -> dict[str, pa.DataType]:
    return COST_FIELDS if price_of(job) else {}


def cost_cells(result: Any, job: Job) -> dict[str, Any]:
    """What a result has cost, even a failure. Nothing without a price, or where no request was billed."""
    if not ((price := price_of(job)) and (usage := usage_of(result))):
        return {}
    return {"cached_tokens": usage.billed_tokens[1], "cost": price.cost(usage)}


def with_each_cost_once(results: pa.Table) -> pa.Table:
    """The results with a cost of 0 for each row that shares an earlier row's request, so that costs add up."""
    if "cost" not in results.column_names:
        return results
    is_first = pc.index_in(results["key"], results["key"]).to_numpy() == np.arange(len(results))
    return results.set_column(results.column_names.index("cost"), "cost", pc.multiply(results["cost"], is_first * 1.0))
