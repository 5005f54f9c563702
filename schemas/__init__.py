"""The job file and the stored formats, as frozen pydantic models."""

from rowmill.schemas.errors import BudgetError, JobError, PendingError, RowmillError, RunError
from rowmill.schemas.job import Job
from rowmill.schemas.loader import load_job

__all__ = ["BudgetError", "Job", "JobError", "PendingError", "RowmillError", "RunError", "load_job"]
