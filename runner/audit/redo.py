"""Holds the table of an SQL or Python step against what that step gives now."""

import posixpath
import random
import tempfile
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.graph.python import PythonStep, batch_of
from rowmill.runner.graph.sql import SqlStep
from rowmill.runner.output.results import Results
from rowmill.runner.output.rows import plain_tables
from rowmill.runner.user_code import may_run
from rowmill.schemas.errors import JobError
from rowmill.schemas.inputs import Input
from rowmill.schemas.steps import INPUT, TableJob


def redo_step(results: Results, count: int, generator: random.Random) -> tuple[list[str], dict[str, Any]]:
    """The mismatches, and what was done. It reads the steps that lie beside it, wherever they were written."""
    job, around = results.job, results.folder.member("..")
    assert isinstance(job, TableJob)
    # The stored job has no credentials.
    output = job.output.model_copy(update={"storage_options": results.folder.storage_options})
    job, overview = job.model_copy(update={"output": output}), around.overview()
    beside = {
        member.name: Input(uri=(around.member(member.name).given_uri,), storage_options=around.storage_options)
        for member in (overview.members if overview else ())
    }
    if job.python and not may_run(job, job.python):
        return [], {}
    try:
        if job.sql:
            return _redo_query(results, SqlStep(job, beside | {INPUT: job.input}))
        folder, name = posixpath.split(job.input.uri[0])
        if folder == posixpath.dirname(job.output.uri) and name in beside:
            place = beside[name].model_dump(include={"uri", "storage_options"})
            job = job.model_copy(update={"input": job.input.model_copy(update=place)})
        return _redo_function(results, PythonStep(job), count, generator)
    except JobError as error:
        if str(error).startswith("python:"):
            raise
        return [], {"unchecked": [f"its rows are not made again, since what it read is not here ({error})"]}


def _redo_query(results: Results, step: SqlStep) -> tuple[list[str], dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="rowmill-") as scratch:
        made = step.make(Path(scratch))
        fresh = (
            batch.cast(results.schema) if batch.schema.names == results.schema.names else batch
            for batch in made.batches
        )
        pairs = enumerate(zip_longest(_rows(plain_tables(results)), _rows(fresh)))
        problems = next(([f"row {at} is not what its query gives"] for at, (a, b) in pairs if a != b), [])
    return problems, {"rows_recomputed": results.plan.rows, "comparison": "bit for bit"}


def _redo_function(
    results: Results, step: PythonStep, count: int, generator: random.Random
) -> tuple[list[str], dict[str, Any]]:
    rows, first = step.sources[INPUT].scan.rows, 0
    # A row's pieces have its position, so they cannot be told apart.
    chosen = set(range(rows) if step.job.input.chunk else generator.sample(range(rows), min(count, rows)))
    outcomes, redone = [], []
    for batch, positions in step.batches():
        if own := [at for at in range(len(batch)) if first + at in chosen]:
            redone += [positions[at] for at in own]
            outcomes += step.outcomes(batch.take(own, {}), redone[-len(own) :], None)
        first += len(batch)
    wanted = pc.field(f"{step.job.output.prefix}row").isin(redone)
    stored = _rows(table.filter(wanted) for table in plain_tables(results))
    fresh = _rows([batch_of(outcomes, results.schema)])
    problems = [f"it has {a}, and its function gives {b}"[:500] for a, b in zip_longest(stored, fresh) if a != b]
    return problems[:1], {"rows_recomputed": len(outcomes), "comparison": "bit for bit"}


def _rows(tables: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[str]:
    """As text, in which a NaN equals itself."""
    return (repr(row) for table in tables for row in table.to_pylist())
