"""Checks steps whose input does not exist yet, from the columns that it will have."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from rowmill.runner.execute import Executor, executor_of
from rowmill.runner.graph.model_stage import RunOptions
from rowmill.runner.graph.python import PythonStep
from rowmill.runner.graph.sql import SqlStep
from rowmill.runner.graph.tables import TableStep
from rowmill.runner.graph.wiring import wired, with_errors_in
from rowmill.runner.inputs.chunking import Chunker
from rowmill.runner.inputs.columns import ColumnNames, require_column
from rowmill.runner.inputs.conditions import check_condition
from rowmill.runner.inputs.selection import Selection
from rowmill.runner.metrics import load_graders
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.results import Results
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.fingerprint import differences
from rowmill.runner.plan.model import open_setup
from rowmill.runner.plan.planner import Preparation, check_replaceable
from rowmill.runner.prompts.named_columns import named_columns
from rowmill.schemas.errors import JobError, RowmillError
from rowmill.schemas.inputs import Input
from rowmill.schemas.job import Job, redact
from rowmill.schemas.loader import jobs_of
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import INPUT, Step, Steps, TableJob, is_sql
from rowmill.schemas.stored import ChatTraits


@contextmanager
def errors_of(step: Step) -> Iterator[None]:
    try:
        yield
    except RowmillError as error:
        message = redact(step.job, str(error))
        raise type(error)(message if message.startswith("step ") else f"step {step.name}: {message}") from None


def check_seeds(matrix: Matrix, options: RunOptions) -> None:
    """Refuses a matrix over seeds in which nothing samples: its runs would be one run, and seem to agree."""
    for key in (key for key in matrix.combinations[0].values if key.endswith("sampling.seed")):
        if len({each.values[key] for each in matrix.combinations}) > 1 and not any(
            _may_sample(job, options) for job in jobs_of(matrix)
        ):
            raise JobError(
                f"matrix.{key}: nothing samples, so every seed would give the same rows. "
                "Set sampling.temperature above 0, or take the seeds out of the matrix."
            )


def _may_sample(job: Job, options: RunOptions) -> bool:
    if isinstance(job, TableJob) or job.task.kind != "generate":
        return False
    if job.input.format == "openai_batch" or not job.sampling.is_left_to_model:
        return job.input.format == "openai_batch" or not job.sampling.is_greedy
    earlier = OutputFolder(job.output.uri, job.output.storage_options).plan()
    with closing(executor_of(job, options.warm_pool)) as executor:
        chat = earlier and earlier.model.chat
        return bool((chat and chat.sampling) or _chat_traits(job, executor).sampling)


def _chat_traits(job: Job, executor: Executor) -> ChatTraits:
    try:
        return open_setup(bind(job, pa.schema([]), has_rows=False), executor, None).pin.chat or ChatTraits()
    except RowmillError as error:
        raise type(error)(redact(job, str(error))) from None


class Chain:
    """The steps of a job, and the columns of those that have been checked."""

    def __init__(self, steps: Steps, options: RunOptions) -> None:
        self.steps, self._whole, self._options = wired(steps), steps.whole, options
        # None: not known before the step has run.
        self.schemas: dict[str, pa.Schema | None] = {}

    def table_step(self, step: Step) -> TableStep | None:
        if not isinstance(step.job, TableJob):
            return None
        if step.job.python:
            return PythonStep(step.job)
        earlier, options = self.steps[: self.steps.index(step)], self._whole.output.storage_options
        tables = {each.name: Input(uri=(each.job.output.uri,), storage_options=options) for each in earlier}
        return SqlStep(step.job, tables | {INPUT: step.job.input})

    def after_its_source(self, step: Step) -> Step:
        """Once that is finished. A query may have passed on an earlier step's errors, and the latest of them count."""
        earlier = {each.name: each.job for each in self.steps[: self.steps.index(step)]}
        if not (step.source and is_sql(source := earlier[step.source])):
            return step
        names = Results.open(OutputFolder(source.output.uri, source.output.storage_options)).schema.names
        passed = [column for job in earlier.values() if (column := f"{job.output.prefix}error") in names]
        return replace(step, job=with_errors_in(step.job, passed[-1])) if passed else step

    def sources_of(self, step: Step) -> list[str]:
        """The steps that it reads."""
        if isinstance(table_step := self.table_step(step), SqlStep):
            return [name for name in table_step.tables if name != INPUT]
        return [step.source] if step.source else []

    def check(self, step: Step) -> dict[str, Any]:
        """Any earlier step that has not been checked must be finished. Returns what `plan` shows of it."""
        with errors_of(step):
            found: dict[str, Any] = {"kind": step.job.model.uri if isinstance(step.job, TableJob) else "model"}
            if isinstance(table_step := self.table_step(step), SqlStep):
                own = {
                    name: table_step.input_schema() if name == INPUT else self._schema_of(name)
                    for name in table_step.tables
                }
                schema = table_step.check(own, self._options.overwrite)
            elif table_step:
                given = self._input_of(step) if step.source else table_step.sources[INPUT].scan.schema
                schema = table_step.check({INPUT: given}, self._options.overwrite)
            else:
                schema, found["route"] = self._check_model(step)
            self.schemas[step.name] = schema
            return found | {"reads": self.sources_of(step), "columns": None if schema is None else schema.names}

    def _schema_of(self, name: str) -> pa.Schema | None:
        if name not in self.schemas:
            output = next(step.job.output for step in self.steps if step.name == name)
            self.schemas[name] = Results.open(OutputFolder(output.uri, output.storage_options)).schema
        return self.schemas[name]

    def _input_of(self, step: Step) -> pa.Schema | None:
        job, schema = step.job, self._schema_of(step.source or "")
        if job.input.chunk:
            Chunker(job, None).check()
        if schema is None or not schema.names:
            if job.input.where:
                check_condition("input.where", job.input.where)
            return None
        names = ColumnNames(sorted(named_columns(job), reverse=True)).settle(schema.names, step.source or "")
        schema = pa.schema([field.with_name(name) for field, name in zip(schema, names, strict=True)])
        for column in job.input.id_column:
            require_column("input.id_column", column, schema)
        return Selection(job.input, schema, None).schema

    def _check_model(self, step: Step) -> tuple[pa.Schema | None, str]:
        job: Job = step.job
        load_graders(job)
        with closing(executor_of(job, self._options.warm_pool)) as executor:
            if step.source is None:
                preparation = Preparation(job, executor, self._options.overwrite)
                execution, preparer = preparation.execution, preparation.setup.preparer
                return preparer.binding.output_schema, execution.summary
            schema, folder = self._input_of(step), OutputFolder(job.output.uri, job.output.storage_options)
            if (earlier := folder.plan()) is None:
                folder.check_unplanned()
            setup = open_setup(bind(job, schema or pa.schema([]), has_rows=schema is not None), executor, earlier)
            is_changed = earlier and schema is not None and earlier.fingerprint.id != setup.fingerprint.id
            if earlier and is_changed and not setup.is_upgrade_of(earlier):
                changed = "\n  ".join(differences(earlier.fingerprint, setup.fingerprint))
                check_replaceable(folder, self._options.overwrite, f"other settings:\n  {changed}")
            binding = setup.preparer.binding
            return None if schema is None else binding.output_schema, setup.execution.summary
