"""A matrix's figures: each combination's metrics or their averages, and the paired differences between those."""

import posixpath
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.graph.graph import JobGraph, folder_of
from rowmill.runner.graph.result import RunResult
from rowmill.runner.metrics import grade
from rowmill.runner.metrics.estimates import NumberedTerms, average, difference_of_averages
from rowmill.runner.output.comparison import RowNumbers, pair_rows, pair_step_rows
from rowmill.runner.output.folder import MATRIX_RESULTS, OutputFolder
from rowmill.runner.output.matrix_report import Difference, MatrixSummary, ReportEntry
from rowmill.runner.output.matrix_rows import key_columns
from rowmill.runner.output.results import Results
from rowmill.runner.part_format import read_parquet
from rowmill.schemas.errors import JobError
from rowmill.schemas.matrix import Combination, Matrix
from rowmill.schemas.steps import TableJob

_FIGURES = dict.fromkeys(["value", "standard_error", "low", "high"], pa.float64()) | {"rows_cut": pa.int64()}
_OF_AVERAGES = {"combinations": pa.int64(), "standard_deviation": pa.float64()}
# The pairs grow with the square of a matrix, so the report's differences may read only so many rows in all. Each
# counts as that many more, which also limits them to 50,000, or about 2 MB of the page.
_MAX_ROWS_COMPARED, _ROWS_PER_DIFFERENCE = 100_000_000, 2000

# By a metric's name: its terms in each combination of an entry.
TermsByMetric = dict[str, list[NumberedTerms]]


def summarise(matrix: Matrix, graphs: dict[str, JobGraph], done: dict[str, RunResult]) -> MatrixSummary:
    """The figures of the combinations that are `done`. An average needs all of its combinations."""
    groups: dict[tuple[int, ...], list[Combination]] = {}
    for combination in matrix.combinations:
        kept = tuple(at for key, at in combination.choices.items() if key not in matrix.over)
        groups.setdefault(kept, []).append(combination)
    finished = [group for group in groups.values() if all(one.name in done for one in group)]
    entries, grading = [], _Grading(graphs)
    # A lone average has no other to be compared with, so its combinations are.
    differences = _Differences(len(finished) if len(groups) > 1 else len(done), list(done.values()))
    for group in groups.values():
        values = {key: value for key, value in group[0].values.items() if key not in matrix.over}
        if any(one.name not in done for one in group):
            entries.append(ReportEntry(values, has_failed=True))
        elif not matrix.over:
            result = done[group[0].name]
            entries.append(ReportEntry(values, _by_name(result), result.rows, group[0].name, result.output))
            with suppress(JobError):  # Unlike an average, no figure of the table needs these grades.
                differences.add(values, grading.terms([group[0]]) if len(finished) > 1 else {})
        else:
            terms, results = grading.terms(group), [done[one.name] for one in group]
            figures = {name: _average(name, tables, results) for name, tables in terms.items()}
            entries.append(ReportEntry(values, figures, sum(result.rows for result in results)))
            if len(groups) > 1:
                differences.add(values, terms)
    for combination in matrix.combinations if matrix.over and len(groups) == 1 else ():
        if combination.name in done:
            differences.add(combination.values, grading.terms([combination]))
    return MatrixSummary(matrix.over, entries, differences.compared, differences.found)


def _by_name(result: RunResult) -> dict[str, dict[str, Any]]:
    return {metric["name"]: metric for metric in result.metrics}


def _average(name: str, tables: list[NumberedTerms], results: list[RunResult]) -> dict[str, Any]:
    metrics = [metric for result in results for metric in result.metrics if metric["name"] == name]
    values = [metric["value"] for metric in metrics]
    return average(tables) | {
        "rows_cut": sum(metric["rows_cut"] for metric in metrics),
        "combinations": len(tables),
        "standard_deviation": statistics.stdev(values) if len(values) > 1 and None not in values else None,
    }


class _Grading:
    """Grades the stored tables of combinations, and gives a step's row the same number in all of them."""

    def __init__(self, graphs: dict[str, JobGraph]) -> None:
        self._graphs = graphs
        self._numbers: dict[str, RowNumbers] = {}

    def terms(self, combinations: Sequence[Combination]) -> TermsByMetric:
        terms: TermsByMetric = {}
        for step in (step for one in combinations for step in self._graphs[one.name].steps.values()):
            if not step.job.metrics:
                continue
            # The stored job reads a Python metric's grades, where the running one would call the function again.
            results = Results.open(folder_of(step)).with_access_of(step.job)
            pair = pair_step_rows if step.source or isinstance(step.job, TableJob) else pair_rows
            numbers = self._numbers.setdefault(step.name, RowNumbers(pair)).of(results)
            for graded in grade(results, results.job.metrics):
                name = f"{step.name}.{graded.name}" if step.name else graded.name
                terms.setdefault(name, []).append(NumberedTerms.of(graded.terms, numbers))
        return terms


class _Differences:
    """The paired differences among `count` entries, which `results` make up. Only the baselines' terms are kept.

    A baseline is compared with every entry. All entries are baselines, or in a large matrix the first few.
    """

    def __init__(self, count: int, results: list[RunResult]) -> None:
        metrics = [metric for result in results for metric in result.metrics]
        rows = sum(metric["rows"] + _ROWS_PER_DIFFERENCE for metric in metrics)
        # One baseline reads every entry once, and each later one has one entry fewer left to read.
        self._max_baselines = count if rows * count <= 2 * _MAX_ROWS_COMPARED else max(1, _MAX_ROWS_COMPARED // rows)
        self._baselines: list[TermsByMetric] = []
        self.compared: list[dict[str, Any]] = []
        self.found: list[list[dict[str, Difference]]] = []

    def add(self, values: dict[str, Any], terms: TermsByMetric) -> None:
        self.compared.append(values)
        self.found.append(
            [
                {name: difference_of_averages(baseline[name], terms[name]) for name in terms if name in baseline}
                for baseline in self._baselines
            ]
        )
        if len(self._baselines) < self._max_baselines:
            self._baselines.append(terms)


def results_table(matrix: Matrix, entries: Sequence[ReportEntry]) -> pa.Table:
    """`results.parquet`: a row for each entry and metric."""
    rows = [(at, name, figures) for at, entry in enumerate(entries) for name, figures in entry.metrics.items()]
    positions = pa.array([at for at, _, _ in rows], pa.int64())
    columns = {key: cells.take(positions) for key, cells in key_columns([entry.values for entry in entries]).items()}
    columns["metric"] = pa.array([name for _, name, _ in rows], pa.string())
    for column, kind in (_FIGURES | (_OF_AVERAGES if matrix.over else {})).items():
        columns[column] = pa.array([figures[column] for _, _, figures in rows], kind)
    if not matrix.over:
        columns["output"] = pa.array([entries[at].output for at, _, _ in rows], pa.string())
    return pa.table(columns)


def relocate_results(folder: OutputFolder) -> None:
    """Make the `output` column of a matrix that was moved to `folder` name its combinations' new places."""
    table = read_parquet(folder.read(MATRIX_RESULTS) or b"")
    if "output" in table.column_names:
        places = [folder.member(posixpath.basename(old)).name for old in table["output"].to_pylist()]
        table = table.set_column(table.column_names.index("output"), "output", pa.array(places, pa.string()))
        pq.write_table(table, sink := pa.BufferOutputStream())
        folder.write(MATRIX_RESULTS, sink.getvalue().to_pybytes())
