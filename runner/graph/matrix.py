"""Runs each combination of a matrix, and gathers their metrics."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from loguru import logger

from rowmill.runner.graph.chain import run_steps
from rowmill.runner.graph.checks import check_seeds
from rowmill.runner.graph.model_stage import RunOptions, run_single
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.whole import Whole
from rowmill.runner.output.comparison import pair_rows, paired_metrics
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.results import Results
from rowmill.runner.output.rows import MATRIX_RESULTS
from rowmill.runner.output.status import as_text, label_of
from rowmill.schemas.errors import JobError, RowmillError
from rowmill.schemas.loader import jobs_of
from rowmill.schemas.matrix import Combination, Matrix
from rowmill.schemas.steps import Steps
from rowmill.schemas.stored import Member

# The column of a key whose values have other types is text.
_TYPES = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
}
_FIGURES = dict.fromkeys(["value", "standard_error", "low", "high"], pa.float64()) | {"rows_cut": pa.int64()}


def run_matrix(matrix: Matrix, options: RunOptions) -> RunResult:
    """Raises only if every combination fails."""
    check_seeds(matrix, options)
    combinations = matrix.combinations
    whole = Whole(matrix.whole, "matrix", [Member(name=each.name, values=each.values) for each in combinations])
    own = replace(options, before_work=lambda _: whole.begin())
    done: dict[str, RunResult] = {}
    failed: dict[str, RowmillError] = {}
    for number, each in enumerate(_by_model(combinations), 1):
        logger.info("Combination {} of {}: {}", number, len(combinations), label_of(each.name, each.values))
        try:
            done[each.name] = run_steps(each.work, own) if isinstance(each.work, Steps) else run_single(each.work, own)
        except RowmillError as error:
            failed[each.name] = error
            if done or number < len(combinations):
                logger.error("{}", error)
    if not done:
        raise next(reversed(failed.values()))
    finished = [each for each in combinations if each.name in done]

    def files() -> dict[str, bytes]:
        pq.write_table(_results_table(matrix, done), sink := pa.BufferOutputStream())
        more = {"differences": list(_differences(whole.folder, finished)), "baseline": label_of("", finished[0].values)}
        title = "Matrix of " + ", ".join(combinations[0].values)
        return {MATRIX_RESULTS: sink.getvalue().to_pybytes()} | whole.report(jobs_of(matrix), title, **more)

    whole.finish({name: str(error) for name, error in failed.items()}, files)
    results = {each.name: done[each.name] for each in finished}
    failures = {name: {"error": str(error), "exit_status": error.exit_status} for name, error in failed.items()}
    return whole.result(results, combinations=results, failures=failures)


def _by_model(combinations: tuple[Combination, ...]) -> list[Combination]:
    """Those with the same models follow one another, so that each is loaded once."""
    groups: dict[str, list[Combination]] = {}
    for each in combinations:
        loaded = [job.model_dump_json(include={"model", "hardware", "xl_memory"}) for job in jobs_of(each.work)]
        groups.setdefault("".join(loaded), []).append(each)
    return [each for group in groups.values() for each in group]


def _results_table(matrix: Matrix, done: dict[str, RunResult]) -> pa.Table:
    rows = [(each, metric) for each in matrix.combinations if each.name in done for metric in done[each.name].metrics]
    columns = {}
    for key in matrix.combinations[0].values:
        kinds = {type(each.values[key]) for each in matrix.combinations} - {type(None)}
        kind = _TYPES.get(frozenset(kinds))
        cells = [each.values[key] for each, _ in rows]
        columns[key] = pa.array(
            [cell if kind or cell is None else as_text(cell) for cell in cells], kind or pa.string()
        )
    columns["metric"] = pa.array([metric["name"] for _, metric in rows], pa.string())
    columns |= {name: pa.array([metric[name] for _, metric in rows], kind) for name, kind in _FIGURES.items()}
    return pa.table(columns | {"output": pa.array([done[each.name].output for each, _ in rows], pa.string())})


def _differences(folder: OutputFolder, finished: list[Combination]) -> Iterator[dict[str, Any]]:
    """Each against the first. Those that have no row in common with it have none."""
    first, *others = finished
    places = [step.name for step in first.work.steps] if isinstance(first.work, Steps) else [""]
    for each, place in ((each, place) for each in others for place in places):
        with suppress(JobError):
            old, new = (Results.open(folder.member(f"{side.name}/{place}")) for side in (first, each))
            for found in paired_metrics(old, new, pair_rows(old, new)[0]) if old.job.metrics else ():
                name = f"{place}.{found['name']}" if place else found["name"]
                yield found | {"name": name, "label": label_of(each.name, each.values)}
