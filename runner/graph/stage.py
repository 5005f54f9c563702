"""A stage writes one table: from a model, an SQL query, a Python function or a search."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
from loguru import logger

from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.graph.result import RunResult, result_of
from rowmill.runner.inputs.chunking import Chunker
from rowmill.runner.inputs.columns import ColumnNames, require_column
from rowmill.runner.inputs.conditions import check_condition
from rowmill.runner.inputs.selection import Selection
from rowmill.runner.output.accounts import Payer
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.plan.planner import PlanOptions
from rowmill.runner.prompts.named_columns import named_columns
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.stored import Manifest, Plan, RunRecord


@dataclass(frozen=True, kw_only=True)
class RunOptions(PlanOptions):
    """How a job is run, beside its own settings."""

    retry_errors: bool = False
    shard: tuple[int, int] | None = None
    # For an attempt of a fallback: the id of the merged table's plan. All attempts share its shards' budgets.
    table_plan_id: str = ""
    # Whether to wait for a provider's batches. Otherwise the run ends with PendingError while any is out.
    wait: bool = True
    warm_pool: WarmPool | None = None
    # Holds the whole run's claim and accounts.
    payer: Payer | None = None
    # The steps that may be overwritten, with those that follow from them.
    overwrite_only: tuple[str, ...] = ()
    # A model reads this stage's rows, at once or through other stages.
    feeds_model: bool = False
    # The columns of errors that mark a row as failed in the steps that this stage reads.
    upstream_errors: tuple[str, ...] = ()
    # Given the stage's fingerprint: other folders of the same stage, whose rows it may reuse.
    shared_folders: Callable[[str], Sequence[OutputFolder]] = lambda _: ()
    # In steps or a matrix: the ids of the paid replies in each table before this one, which is charged for them.
    earlier_replies: Callable[[], list[np.ndarray]] | None = None
    # Called with the output's columns before anything is written, and not at all if there is nothing to do.
    before_write: Callable[[pa.Schema | None], None] = lambda _: None


# The columns of the steps that a stage reads, by name. None where they are not known before that step has run.
Upstream = dict[str, pa.Schema | None]


class Stage(ABC):
    """A job with its output folder. All kinds of stage go through `begin`, `publish` and `commit`."""

    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, OutputFolder(job.output.uri, job.output.storage_options)
        self._started, self._clock = datetime.now(UTC), time.monotonic()

    @abstractmethod
    def check(self, upstream: Upstream, options: RunOptions) -> tuple[str, pa.Schema | None]:
        """Make every check that needs no row of an earlier step. Returns what the stage runs on, and its columns."""

    @abstractmethod
    def is_finished(self, options: RunOptions) -> bool:
        """Whether `run` would find nothing to do. The steps that the stage reads must be finished."""

    @abstractmethod
    def run(self, options: RunOptions) -> RunResult:
        """Bring the folder up to date."""

    def _record(self, **figures: Any) -> RunRecord:
        return RunRecord(started=self._started, seconds=time.monotonic() - self._clock, **figures)

    def _nothing_to_do(self, plan: Plan, manifest: Manifest) -> RunResult:
        logger.info("Nothing to do: the output is complete")
        return result_of(self.job, self.folder, plan, manifest, self._record())

    def _selected_schema(self, upstream: Upstream) -> pa.Schema | None:
        """The columns that the job's `input` settings make of the one step that it reads."""
        job, ((source, schema),) = self.job, upstream.items()
        if job.input.chunk:
            Chunker(job, None).check()
        if schema is None or not schema.names:
            if job.input.where:
                check_condition("input.where", job.input.where)
            return None
        names = ColumnNames(sorted(named_columns(job), reverse=True)).settle(schema.names, source)
        schema = pa.schema([field.with_name(name) for field, name in zip(schema, names, strict=True)])
        for column in job.input.id_column:
            require_column("input.id_column", column, schema)
        return Selection(job.input, schema, None).schema


@contextmanager
def redacted(job: Job, step: str = "") -> Iterator[None]:
    """Take the job's secrets out of an error, and name the `step` that it arose in."""
    try:
        yield
    except RowmillError as error:
        message = redact(job, str(error))
        raise type(error)(f"step {step}: {message}" if step and not message.startswith("step ") else message) from None
