"""What a run gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from loguru import logger

from rowmill.runner.notices import as_data, log_notices
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.footers import level_of, notices_of
from rowmill.runner.output.parts import merge_errors
from rowmill.runner.output.reader import OutputReader, as_pandas
from rowmill.schemas.job import Job, redact
from rowmill.schemas.loader import Work
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import INPUT, Steps, is_sql, names_tables, nearest_of
from rowmill.schemas.stored import Manifest, PartFooter, Plan, RunRecord


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What a run did. Rows are output rows: with `n` samples, `n` for each input row."""

    output: str
    # False for a shard that is done while others are not. Its counts are then those of its own share.
    complete: bool
    # False if more rows failed than errors.max_fraction allows, or a metric could grade none. Every row is written.
    ok: bool
    rows: int
    rows_computed: int
    rows_reused: int
    rows_failed: int
    # Failed rows by error code.
    errors: dict[str, int]
    seconds: float
    # Without loading the model.
    inference_seconds: float
    reproducibility: str
    fingerprint: str
    # As in the manifest: name, value, standard_error, low, high, rows, rows_failed, rows_left_out, rows_cut, groups.
    metrics: list[dict[str, Any]]
    workers: int
    # The engine's own counts, for tuning. Their names may change.
    counters: dict[str, int]
    # What was cut, skipped, replaced or left out: a count and a message, by code.
    notices: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The tokens of all thoughts in the table.
    reasoning_tokens: int = 0
    # With a price, over all runs: cost, unconfirmed, reserved, requests, prompt_tokens, cached_tokens, new_tokens and
    # thought_tokens. The outermost result also has this_run, the cost that this run has added.
    spending: dict[str, Any] = field(default_factory=dict)
    # The results of steps or combinations, by name. The figures above are their sums, but `rows` is the last step's.
    steps: dict[str, "RunResult"] = field(default_factory=dict)
    combinations: dict[str, "RunResult"] = field(default_factory=dict)
    # The combinations that failed, each with its `error` and `exit_status`.
    failures: dict[str, dict[str, Any]] = field(default_factory=dict)
    # With `summary.over`: the rows of results.parquet.
    averages: list[dict[str, Any]] = field(default_factory=list)
    # With `output.publish`: format, table, version (None if it was withheld), committed, and counts of rows and files.
    published: dict[str, Any] | None = None

    def table(self, columns: Sequence[str] = (), where: str | None = None) -> pa.Table:
        """The output as an Arrow table: for steps the last step's, and for a matrix its table of results."""
        return self._opened().table(columns, where)

    def grades(self, columns: Sequence[str] = (), where: str | None = None) -> pa.Table:
        """The table, with each metric's answer and verdict. For a matrix, every combination's rows and keys."""
        return self._opened().grades(columns, where)

    def to_pandas(self, columns: Sequence[str] = (), where: str | None = None) -> Any:
        """The table as a pandas frame. If `data` was one, each row has the index of the row that it came from.

        Rows that a query has made get an index of two levels, so that pandas aligns none with a row of `data`.
        """
        if (origin := vars(self).get("_origin")) is None:
            return self._opened().to_pandas(columns, where)
        wanted, table = [columns] if isinstance(columns, str) else list(columns), self.table(where=where)
        if (positions := origin.positions(table)) is None:
            frame = as_pandas(table.select(wanted) if wanted else table)
            return frame.set_axis([[origin.step] * len(frame), frame.index]).rename_axis(["step", "row"])
        names = wanted or [name for name in table.column_names if name not in origin.index.names]
        return as_pandas(table.select(names)).set_axis(origin.index.take(positions))

    def _opened(self) -> OutputReader:
        return OutputReader(vars(self).get("_folder") or OutputFolder(self.output))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_folder"}


@dataclass(frozen=True)
class _Origin:
    """How a table's rows lead back to the pandas frame that was the job's input."""

    index: Any
    step: str
    # By a column of positions: the result whose rows it counts, or None for those of the frame.
    links: dict[str, RunResult | None]

    def positions(self, table: pa.Table) -> Any:
        """Each row's position in the frame, or None if no column tells."""
        for column, source in self.links.items():
            if (
                column in table.column_names
                and pa.types.is_integer(table[column].type)
                and not table[column].null_count
            ):
                positions = table[column].to_numpy()
                if source is None:
                    return positions
                if (earlier := vars(source)["_origin"].positions(source.table())) is not None:
                    return earlier[positions]
        return None


def located(result: RunResult, folder: OutputFolder) -> RunResult:
    """Attach a result's folder. That is no field, since it may hold secrets and a result is often printed."""
    vars(result)["_folder"] = folder
    return result


def indexed(result: RunResult, work: Work, index: Any) -> RunResult:
    """Give a result, and those of its steps or combinations, the index of the pandas frame that was its input."""
    if index is None:
        return result
    if isinstance(work, Matrix):
        for combination in work.combinations:
            if combination.name in result.combinations:
                indexed(result.combinations[combination.name], combination.work, index)
        return result
    if not isinstance(work, Steps):
        vars(result)["_origin"] = _Origin(index, "", {f"{work.output.prefix}row": None})
        return result
    links: dict[str, RunResult | None] = {}
    for step in work.steps:
        source = nearest.queries if (nearest := nearest_of(step.job)) and nearest.queries != INPUT else step.source
        if not is_sql(step.job) and (source or step.job.input.uri == work.whole.input.uri):
            links = links | {f"{step.job.output.prefix}row": result.steps[source] if source else None}
        vars(result.steps[step.name])["_origin"] = vars(result)["_origin"] = _Origin(index, step.name, links)
    return result


def result_of(
    job: Job, folder: OutputFolder, plan: Plan, written: Manifest | list[PartFooter], run: RunRecord
) -> RunResult:
    """A stage's result, from its manifest or else from one shard's parts. Logs its failed rows and notices."""
    if isinstance(written, Manifest):
        rows, errors, level, metrics = written.rows, written.errors, written.reproducibility, written.metrics
    else:
        rows, level, metrics = sum(part.rows for part in written), level_of(written), ()
        errors = merge_errors(part.errors for part in written)
    for code, count in errors.items():
        logger.warning("{:,} rows failed with {}; the first is row {}: {}", count.rows, code, count.row, count.example)
    failed = sum(count.rows for count in errors.values())
    notices = written.notices if isinstance(written, Manifest) else notices_of(plan, written)
    log_notices({code: counted for code, counted in notices.items() if code not in plan.notices})
    problems = [
        f"{metric.name} has no value: every row was left out of it. The warnings above say why."
        for metric in metrics
        if metric.rows_left_out == metric.rows > metric.rows_failed
    ]
    # A row that failed upstream counts only against the job where it first failed.
    passes_failures_on = job.input.error_column or names_tables(job)
    own_failures = failed - (errors["upstream"].rows if passes_failures_on and "upstream" in errors else 0)
    own_failures += notices["grader_failed"].count if "grader_failed" in notices else 0
    if isinstance(written, Manifest) and own_failures / max(1, rows) > (allowed := job.errors.max_fraction):
        problems.append(f"More rows failed than errors.max_fraction ({allowed}) allows. Mend them, or raise it.")
    for problem in problems:
        logger.error("{}", problem)
    result = RunResult(
        output=redact(job, job.output.uri),
        complete=isinstance(written, Manifest),
        ok=not problems,
        rows=rows,
        rows_computed=run.rows_computed,
        rows_reused=rows - run.rows_computed,
        rows_failed=failed,
        errors={code: count.rows for code, count in errors.items()},
        seconds=run.seconds,
        inference_seconds=run.inference_seconds,
        reproducibility=level,
        fingerprint=plan.fingerprint.id,
        metrics=[metric.model_dump() for metric in metrics],
        workers=run.workers,
        counters=run.counters,
        notices=as_data(notices),
        reasoning_tokens=written.reasoning_tokens
        if isinstance(written, Manifest)
        else sum(part.reasoning_tokens for part in written),
    )
    return located(result, folder)
