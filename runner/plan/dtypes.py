"""Which `model.dtype` a job inherits from the folders whose rows it may keep."""

from collections.abc import Iterator

from rowmill.runner.output.folder import OutputFolder
from rowmill.schemas.digests import digest
from rowmill.schemas.job import Dtype, Job
from rowmill.schemas.stored import Manifest, Plan, Source


def kept_dtype(job: Job, weights: Source, record: Plan | Manifest | None) -> Dtype | None:
    """The type in the record of the job's own folder, if its rows are of this model and the job allows that type."""
    if not (record and _has_same_model(job, weights, record)):
        return None
    asked, pinned = job.model.dtype, record.model.dtype
    is_allowed = asked in (pinned, record.job["model"]["dtype"]) or (asked == "auto" and pinned in ("float32", "int16"))
    return pinned if is_allowed else None


def reusable_dtypes(job: Job, weights: Source) -> Iterator[Dtype]:
    """The types of the folders in `output.reuse_from` whose rows are of this model, as far as the job allows them."""
    for uri in job.output.reuse_from:
        plan = OutputFolder(uri, job.output.storage_options, key="output.reuse_from").plan()
        dtype = plan.model.dtype if plan and _has_same_model(job, weights, plan) else None
        if dtype and job.model.dtype in ("auto", dtype):
            yield dtype


def allows_int16(job: Job) -> bool:
    """False for a step or a combination of a job that an earlier release began."""
    overviews = (OutputFolder(uri, job.output.storage_options).overview() for uri in job._enclosing)
    return all(overview.allows_int16 for overview in overviews if overview)


def _has_same_model(job: Job, weights: Source, record: Plan | Manifest) -> bool:
    pinned, digests, quantize = record.model.weights, record.fingerprint.digests, job.model.quantize
    return (
        (pinned.commit, pinned.digests) == (weights.commit, weights.digests)
        and digests.get("hardware.backend") == digest(job.hardware.backend)
        and digests.get("model.quantize") == (quantize and digest(quantize))
    )
