"""The job file and the stored formats, as frozen pydantic models."""

from rowmill.schemas.errors import JobError, RowmillError, RunError
from rowmill.schemas.job import Job
from rowmill.schemas.loader import load_job

__all__ = ["Job", "JobError", "RowmillError", "RunError", "load_job"]
