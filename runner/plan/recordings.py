"""Planning for recordings: the task that a folder of them implies, and parts that fit into memory."""

from contextlib import suppress

import numpy as np

from rowmill.runner.inputs.files import Inputs
from rowmill.runner.inputs.hub import is_in_repository
from rowmill.runner.inputs.iceberg_tables import IN_CATALOG
from rowmill.runner.inputs.listing import format_of, list_files
from rowmill.runner.inputs.snapshots import snapshots_of
from rowmill.runner.plan.binding import Binding
from rowmill.runner.tasks.transcribe import TranscribeTask
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import Job, Prompt
from rowmill.schemas.steps import TableJob

# A part's files are all in memory at once. This bounds them, apart from the largest.
_MAX_BYTES_PER_PART = 256 << 20
_ROWS_AT_ONCE = 4096


def with_default_task(job: Job) -> Job:
    """The job with `task.kind: transcribe`, if it reads recordings and has no setting of another task."""
    is_settled = isinstance(job, TableJob) or "kind" in job.task.model_fields_set or job.hardware.server
    if is_settled or job.prompt != Prompt() or job.sampling.departures() or job.episode.is_set or job.task.departures():
        return job
    if not (job.input.format == "audio" or (job.input.format == "auto" and _names_recordings(job))):
        return job
    return job.model_copy(update={"task": job.task.model_copy(update={"kind": "transcribe"})})


def _names_recordings(job: Job) -> bool:
    """Whether `input.uri` names audio files. It is listed only where its extensions do not tell, and that is cheap."""
    formats = {format_of(uri.partition("?")[0] if "://" in uri else uri) for uri in job.input.uri}
    is_remote = any(is_in_repository(uri) or uri.startswith((IN_CATALOG, "http")) for uri in job.input.uri)
    if "" in formats and formats <= {"", "audio"} and not is_remote:
        with suppress(RowmillError):  # The job's own stage reports that.
            formats = {format_of(file.plain_path) for file in list_files(job, job.output.uri, snapshots_of(job))[0]}
    return formats == {"audio"}


def rows_that_fit(binding: Binding, inputs: Inputs, rows: int, rows_per_part: int) -> int:
    """`rows_per_part`, halved until the recordings of every part fit into memory together."""
    assert isinstance(binding.task, TranscribeTask)
    shards = (shard.values(binding.columns) for shard in inputs.shards(_ROWS_AT_ONCE, rows, binding.columns))
    readable = ([row if isinstance(row, dict) else None for row in shard] for shard in shards)
    sizes = np.array(binding.task.recordings.sizes(readable), np.int64)
    while rows_per_part > 1:
        parts = np.pad(sizes, (0, -len(sizes) % rows_per_part)).reshape(-1, rows_per_part)
        if (parts.sum(1) - parts.max(1) <= _MAX_BYTES_PER_PART).all():
            break
        rows_per_part //= 2
    return rows_per_part
