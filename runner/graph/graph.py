"""The graph of a job's stages: checks them all, runs them in order, and never leaves an old table standing as new."""

import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from loguru import logger

from rowmill.runner.graph.dedupe import DedupeStage
from rowmill.runner.graph.embedders import Embedders
from rowmill.runner.graph.fallback_stage import FallbackStage
from rowmill.runner.graph.model_stage import ModelStage
from rowmill.runner.graph.nearest import NearestStage
from rowmill.runner.graph.overview import OverviewFolder
from rowmill.runner.graph.python import PythonStage
from rowmill.runner.graph.removed import withdraw_readers
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.sql import SqlStage
from rowmill.runner.graph.stage import RunOptions, Stage, redacted
from rowmill.runner.graph.stored_steps import input_readers, plans_in
from rowmill.runner.graph.table_stage import NamedTablesStage
from rowmill.runner.graph.wiring import error_columns, upstream_error_columns, wired, with_errors_in
from rowmill.runner.output.charging import mischarged_parts, reply_ids_in
from rowmill.runner.output.fencing import overtaken
from rowmill.runner.output.folder import DATA, SUCCESS, OutputFolder
from rowmill.runner.output.head import first_rows
from rowmill.runner.output.results import Results
from rowmill.runner.plan.recordings import with_default_task
from rowmill.runner.tasks.costs import has_costs
from rowmill.schemas.errors import BudgetError, ClaimError, JobError, PendingError, RowmillError, RunError
from rowmill.schemas.inputs import Input
from rowmill.schemas.job import Job
from rowmill.schemas.steps import INPUT, Step, Steps, TableJob, is_sql, names_tables, nearest_of
from rowmill.schemas.stored import FileStamp, Member

_SAMPLE_ROWS = 10
# How often a run begins again because another run of the same job has touched its tables.
_MAX_RESTARTS = 5


class JobGraph:
    """A job's steps in order. A job without `steps` is one step with no name, whose folder is the job's own."""

    def __init__(self, steps: Sequence[Step], options: RunOptions, overview: OverviewFolder | None = None) -> None:
        self.steps, self.options, self.overview = {step.name: step for step in steps}, options, overview
        # Given a step and its fingerprint: other folders of the same step, whose rows it may reuse.
        self.shared_folders: Callable[[Step, str], Sequence[OutputFolder]] = lambda *_: ()
        # In a matrix: the graphs of the combinations before this one.
        self.earlier: Sequence[JobGraph] | None = None
        # Given the last step's columns, or None if they are not known, before a step computes anything.
        self.check_result: Callable[[pa.Schema | None], None] = lambda _: None
        # The columns of the steps that have been checked. None where they are not known before the step has run.
        self.schemas: dict[str, pa.Schema | None] = {}
        # They outlast a run that has ended to wait for a batch, so that the next one counts their rows as computed.
        self._results: dict[str, RunResult] = {}
        self._reads: dict[str, list[str]] = {}
        self._reply_ids: dict[str, np.ndarray] = {}

    @classmethod
    def of(cls, work: Job | Steps, options: RunOptions) -> "JobGraph":
        if isinstance(work, Job):
            return cls([Step("", with_default_task(work), None, False)], options)
        return cls(
            wired(work), options, OverviewFolder(work.whole, "steps", [Member(name=step.name) for step in work.steps])
        )

    def stage(self, step: Step) -> Stage:
        """A new stage, which sees storage as it is now."""
        if not isinstance(step.job, TableJob):
            return model_stage_of(step.job)
        if step.job.python:
            return PythonStage(step.job)
        if step.job.dedupe:
            return DedupeStage(step.job, step.source or INPUT, Embedders(self._before(step), self.reads))
        outputs = {earlier.name: earlier.job.output for earlier in self._before(step)}
        tables = {name: Input(uri=(out.uri,), storage_options=out.storage_options) for name, out in outputs.items()}
        tables[INPUT] = step.job.input
        if step.job.nearest:
            return NearestStage(step.job, tables, Embedders(self._before(step), self.reads))
        return SqlStage(step.job, tables)

    def reads(self, step: Step) -> list[str]:
        """The names of the steps whose tables `step` reads."""
        if step.name not in self._reads:
            with redacted(step.job, step.name):
                stage = self.stage(step) if names_tables(step.job) else None
            names = stage.tables if isinstance(stage, NamedTablesStage) else filter(None, [step.source])
            self._reads[step.name] = [name for name in names if name != INPUT]
        return self._reads[step.name]

    def lineage(self, step: Step) -> list[Step]:
        """The steps that `step` depends on, in order, and then the step itself."""
        needed = {step.name, *self.reads(step)}
        for earlier in reversed(self._before(step)):
            needed.update(self.reads(earlier) if earlier.name in needed else ())
        return [other for other in self.steps.values() if other.name in needed]

    def options_for(self, step: Step) -> RunOptions:
        lineage, options = self.lineage(step), self.options
        stands_alone = self.overview is None and self.earlier is None
        return replace(
            options,
            overwrite=options.overwrite or any(other.name in options.overwrite_only for other in lineage),
            step=step.name,
            reads_step=bool(step.source),
            is_limited=any(other.job.input.limit is not None for other in lineage),
            feeds_model=isinstance(step.job, TableJob) and any(self._models_fed_by(step)),
            downstream_input_rows=partial(self._downstream_input_rows, step),
            upstream_errors=upstream_error_columns(lineage, self.reads),
            shared_folders=partial(self.shared_folders, step),
            earlier_replies=None if stands_alone else partial(self._earlier_replies, step),
        )

    def check(self, step: Step) -> str:
        """Check a step by its columns, and return what it runs on. Earlier steps must be checked or finished."""
        with redacted(step.job, step.name):
            upstream = {name: self._schema_of(name) for name in self.reads(step)}
            runs_on, self.schemas[step.name] = self.stage(step).check(upstream, self.options_for(step))
            return runs_on

    def outdated(self, steps: Iterable[Step], changing: Collection[str] = ()) -> list[Step]:
        """The steps among `steps` that a run would change, if it changes the `changing` ones. `steps` are in order."""
        outdated: dict[str, Step] = {}
        for step in steps:
            with suppress(RowmillError):  # A step that will be refused is not current either.
                is_settled = {*changing, *outdated}.isdisjoint(self.reads(step))
                if is_settled and self.stage(self.with_upstream_errors(step)).is_finished(self.options_for(step)):
                    continue
            outdated[step.name] = step
        return list(outdated.values())

    def withdraw(self, steps: Sequence[Step]) -> None:
        """Mark the tables of these steps as out of date, the last first, so that a kill leaves none in between."""
        if self.overview:
            self.overview.folder.remove(SUCCESS)
        for step in reversed(steps):
            folder_of(step).mark_stale()

    def run_step(self, step: Step) -> RunResult:
        """Bring one step up to date. The steps that it reads must be finished."""
        with redacted(step.job, step.name):
            options = replace(self.options_for(step), before_write=partial(self._before_write, step))
            try:
                return self.stage(self.with_upstream_errors(step)).run(options)
            finally:
                self._reply_ids.pop(step.name, None)

    def is_mischarged(self) -> bool:
        """Whether a finished step's costs do not fit the replies that the tables before it hold now."""
        priced = ((folder_of(step), self._earlier_replies(step)) for step in self._priced_steps)
        return any(mischarged_parts(folder, folder.require_plan(), earlier) for folder, earlier in priced)

    def run(self) -> RunResult:
        """Run all steps. The first that has work waits until the later ones are checked."""
        if self.overview is None:
            return self._run_and_note(self.steps[""])
        results = self._results
        for restarts in range(_MAX_RESTARTS + 1):
            if self._run_steps(self.overview, results):
                of_python = [name for name, step in self.steps.items() if getattr(step.job, "python", None)]
                return self.overview.result(results, of_python, steps=results, rows=[*results.values()][-1].rows)
            logger.info("Another run of this job is at work in {}; checking its steps again", self.overview.folder.name)
            time.sleep(random.uniform(0, 0.1 * 2**restarts))
        raise RunError(f"Another run keeps writing to {self.overview.folder.name}. Let it end, and run this again.")

    def _run_and_note(self, step: Step) -> RunResult:
        """Run a step. If that computes nothing, the counts of its last run by this graph stand."""
        if (result := self.run_step(step)).rows_computed or step.name not in self._results:
            self._results[step.name] = result
        self._results[step.name].metrics[:] = result.metrics
        return self._results[step.name]

    def _run_steps(self, overview: OverviewFolder, results: dict[str, RunResult]) -> bool:
        """Fill `results`. Returns False if another run has touched a finished step meanwhile."""
        overview.has_begun = False
        committed: dict[str, Any] = {}
        try:
            for number, step in enumerate(self.steps.values(), 1):
                logger.info("Step {} of {}: {}", number, len(self.steps), step.name)
                self._run_and_note(step)
                committed[step.name] = _commit_stamps(step)
            if self._is_disturbed(committed, results):
                return False
            overview.finish({}, partial(self._report, overview))
        except (BudgetError, ClaimError, PendingError):
            raise
        except RowmillError as error:
            if self._is_disturbed(committed, results):
                return False
            if isinstance(error, JobError) and overview.has_begun:
                overview.note_failure(step.name, str(error).removeprefix(f"step {step.name}: "))
            # A Python step in which every row failed has none of the columns that later steps expect.
            if spoilt := [name for name, result in results.items() if result.rows_failed == result.rows > 0]:
                cause = f"Every row of step {spoilt[0]} failed, which may be the cause. See `rowmill show --errors`."
                raise type(error)(f"{error}\n{cause}") from None
            raise
        # The other run may have withdrawn `_SUCCESS` just before this one wrote it.
        return not self._is_disturbed(committed, results, withdraw=overview.folder)

    def _is_disturbed(
        self, committed: dict[str, Any], results: dict[str, RunResult], withdraw: OutputFolder | None = None
    ) -> bool:
        """Whether a step is no longer as this run left it. If so, `withdraw` loses its `_SUCCESS`.

        Raises RunError if the other run has other settings.
        """
        touched = [
            name for name, stamps in committed.items() if not stamps or stamps != _commit_stamps(self.steps[name])
        ]
        if touched and withdraw:
            withdraw.remove(SUCCESS)
        for name in touched:
            folder = folder_of(self.steps[name])
            if (plan := folder.plan()) and plan.fingerprint.id != results[name].fingerprint:
                raise overtaken(folder)
        return bool(touched)

    def _before_write(self, step: Step, schema: pa.Schema | None) -> None:
        if self.overview is None:
            self.check_result(schema)
            return self.options.before_write(None)
        # After a Python step, the later ones are checked again, with the columns that it turned out to give.
        if step.name not in self.schemas or any(known is None for known in self.schemas.values()):
            self.schemas = {step.name: schema}
            for later in self._after(step):
                self.check(later)
            self.check_result(self.schemas[[*self.steps][-1]])
        if not self.overview.has_begun:
            outdated = self.outdated(self._after(step), [step.name])
            self.options.before_write(None)
            self.overview.begin()
            self.withdraw(outdated)
            withdraw_readers(self.overview.folder, self.steps, [step.name, *(later.name for later in outdated)])
        return None

    def _report(self, overview: OverviewFolder) -> dict[str, bytes]:
        self.options.before_write(None)
        rows = first_rows(last := overview.folder.final(), last.require_plan(), _SAMPLE_ROWS)
        return overview.report([step.job for step in self.steps.values()], "Steps: " + ", ".join(self.steps), rows=rows)

    def with_upstream_errors(self, step: Step) -> Step:
        """The step with its `input.error_column`, which depends on the columns of the finished step that it reads."""
        if nearest := nearest_of(step.job):
            tables = {"query_error_column": nearest.queries, "corpus_error_column": nearest.corpus}
            unset = {key: name for key, name in tables.items() if key not in nearest.model_fields_set and name != INPUT}
            nearest = nearest.model_copy(update={key: self._error_columns_of(name) for key, name in unset.items()})
            return replace(step, job=step.job.model_copy(update={"nearest": nearest}))
        if not step.source:
            return step
        columns = upstream_error_columns(self.lineage(step), self.reads)
        source = self.steps[step.source]
        may_lack_some = is_sql(source.job) or step.job.input.where
        kept = Results.open(folder_of(source)).schema.names if may_lack_some else columns[-1:]
        return replace(step, job=with_errors_in(step.job, source.job, [name for name in columns if name in kept]))

    def _error_columns_of(self, name: str) -> tuple[str, ...]:
        """The columns that mark a row of a finished step as failed. A step's own errors include those before it."""
        step = self.steps[name]
        columns = error_columns(self.lineage(step), self.reads)[name]
        if not is_sql(step.job):
            return tuple(columns[-1:])
        kept = Results.open(folder_of(step)).schema.names
        return tuple(column for column in columns if column in kept)

    @cached_property
    def _priced_steps(self) -> list[Step]:
        return [step for step in self.steps.values() if not isinstance(step.job, TableJob) and has_costs(step.job)]

    def _earlier_replies(self, step: Step) -> list[np.ndarray]:
        before = {other.name for other in self._before(step)}
        ids = [graph._replies_of(other) for graph in self.earlier or () for other in graph._priced_steps]
        return ids + [self._replies_of(other) for other in self._priced_steps if other.name in before]

    def _replies_of(self, step: Step) -> np.ndarray:
        if step.name not in self._reply_ids:
            self._reply_ids[step.name] = reply_ids_in(folder_of(step))
        return self._reply_ids[step.name]

    def _schema_of(self, name: str) -> pa.Schema | None:
        if name not in self.schemas:
            results = Results.open(folder_of(self.steps[name]))
            self.schemas[name] = results.schema if results.plan.rows else None
        return self.schemas[name]

    def _models_fed_by(self, step: Step) -> Iterator[Step]:
        models = (later for later in self._after(step) if not isinstance(later.job, TableJob))
        return (later for later in models if any(step.name == other.name for other in self.lineage(later)))

    def _downstream_input_rows(self, step: Step) -> Iterator[tuple[OutputFolder, int]]:
        """The folder of each model step that `step` feeds, with the count of input rows that its table came from.

        Rows that came in through a step which still reads the input are left out, since that step checks them itself.
        """
        if not (self.overview and (models := list(self._models_fed_by(step)))):
            return
        plans = plans_in(self.overview.folder, self.overview.folder.subfolders())
        guarded = {name for name, other in self.steps.items() if not other.source}
        for later in models:
            for plan in (plans[name] for name in input_readers(plans, later.name) - guarded):
                if bool(plan.job["input"].get("chunk")) == bool(step.job.input.chunk):  # Or else the counts differ.
                    yield folder_of(later), plan.input_rows if plan.runs_model else plan.rows_read

    def _before(self, step: Step) -> list[Step]:
        return [*self.steps.values()][: [*self.steps].index(step.name)]

    def _after(self, step: Step) -> list[Step]:
        return [*self.steps.values()][[*self.steps].index(step.name) + 1 :]


def model_stage_of(job: Job) -> ModelStage:
    return FallbackStage(job) if job.errors.fallback else ModelStage(job)


def folder_of(step: Step) -> OutputFolder:
    return OutputFolder(step.job.output.uri, step.job.output.storage_options)


def _commit_stamps(step: Step) -> tuple[FileStamp, ...]:
    """The stamps of a step's `_SUCCESS` and parts. Empty if its table is not complete."""
    folder = folder_of(step)
    return (success, *folder.listing(DATA)) if (success := folder.stamp(SUCCESS)) else ()
