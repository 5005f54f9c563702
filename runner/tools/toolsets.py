"""A job's toolset: from its code, or for a stored job from its plan."""

from typing import Any

from rowmill.runner.tools.inspection import Inspection, Toolset, inspect_tools
from rowmill.schemas.job import Job, for_one_run, read_once


def toolset_of(job: Job) -> Toolset | None:
    """None for a job that runs no tools."""
    return inspect_tools(job) if job.episode.has_tools else None


def with_stored_toolset(job: Job, stored: dict[str, Any] | None) -> Job:
    """A copy of the job that knows its tools as a plan has `stored` them, and has no code to run them with."""
    if stored:
        job = for_one_run(job)
        read_once(job, "episode", lambda: Inspection(Toolset(**stored), [], [], {}, []))
    return job
