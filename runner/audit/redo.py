"""For `rowmill verify`: runs a step without a model again, and compares its rows with the stored table."""

import posixpath
import random
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.execute.spool import scratch_folder
from rowmill.runner.graph.dedupe import DedupeStage
from rowmill.runner.graph.nearest import NearestStage
from rowmill.runner.graph.python import PythonStage, to_batch
from rowmill.runner.graph.sql import SqlStage
from rowmill.runner.graph.table_stage import TableStage
from rowmill.runner.output.results import Results
from rowmill.runner.output.rows import plain_tables, rows_where
from rowmill.runner.part_format import read_parquet
from rowmill.runner.user_code import may_run
from rowmill.schemas.errors import JobError
from rowmill.schemas.inputs import Input
from rowmill.schemas.steps import INPUT, TableJob


def redo_step(results: Results, count: int, generator: random.Random) -> tuple[list[str], dict[str, Any]]:
    """The mismatches, and the fields of the verdict that say what was run. A function is called for `count` rows.

    Earlier steps are read from the folders beside this step's, so the output may have been moved.
    """
    job, parent = results.job, results.folder.member("..")
    assert isinstance(job, TableJob)
    # The stored job has no credentials.
    output = job.output.model_copy(update={"storage_options": results.folder.storage_options})
    job, overview = job.model_copy(update={"output": output}), parent.overview()
    steps = {
        member.name: Input(uri=(parent.member(member.name).given_uri,), storage_options=parent.storage_options)
        for member in (overview.members if overview else ())
    }
    if job.python and not may_run(job, job.python):
        return [], {}
    try:
        if job.sql:
            return _redo_table(results, SqlStage(job, steps | {INPUT: job.input}), "its query")
        if job.nearest:
            if missing := {job.nearest.queries, job.nearest.corpus} - {*steps, INPUT}:
                raise JobError(f"the folder of step {min(missing)} is not beside it")
            return _redo_table(results, NearestStage(job, steps | {INPUT: job.input}), "the search")
        folder, name = posixpath.split(job.input.uri[0])
        if folder == posixpath.dirname(job.output.uri) and name in steps:
            location = steps[name].model_dump(include={"uri", "storage_options"})
            job = job.model_copy(update={"input": job.input.model_copy(update=location)})
        if job.dedupe:
            return _redo_table(results, DedupeStage(job), "the search for repeats")
        return _redo_function(results, PythonStage(job), count, generator)
    except JobError as error:
        if str(error).startswith("python:"):
            raise
        return [], {"unchecked": [f"the step was not run again, since its input cannot be read here ({error})"]}


def _redo_table(results: Results, step: TableStage, what: str) -> tuple[list[str], dict[str, Any]]:
    with scratch_folder() as scratch:
        made = step.make(scratch)
        pairs = enumerate(zip_longest(_as_texts(plain_tables(results)), _as_texts(made.batches)))
        problems = next(([f"row {at} is not what {what} gives"] for at, (a, b) in pairs if a != b), [])
    for name, data in made.files.items():
        if (stored := results.read(name)) is None or read_parquet(stored) != read_parquet(data):
            problems.append(f"{name} is {'missing' if stored is None else f'not what {what} gives'}")
    return problems, {"rows_recomputed": results.plan.rows, "comparison": "bit for bit"}


def _redo_function(
    results: Results, step: PythonStage, count: int, generator: random.Random
) -> tuple[list[str], dict[str, Any]]:
    total, first = step.sources[INPUT].scan.rows, 0
    # The pieces of a text share one position, so a sample of them could not be found in the table.
    chosen = set(range(total) if step.job.input.chunk else generator.sample(range(total), min(count, total)))
    fresh, redone = [], set()
    for batch, positions in step.batches():
        if offsets := [offset for offset in range(len(batch)) if first + offset in chosen]:
            sample, sampled_positions = batch.take(offsets, {}), [positions[offset] for offset in offsets]
            rows = step.call(sample, sampled_positions, None)
            fresh.append(to_batch(rows, step.passed_on(sample, rows), results.schema))
            redone.update(sampled_positions)
        first += len(batch)
    column = f"{step.job.output.prefix}row"
    stored = (rows_where(table, np.isin(table[column], list(redone))) for table in plain_tables(results))
    pairs = zip_longest(_as_texts(stored), _as_texts(fresh))
    problems = [f"the table has {a}, and its function gives {b}"[:500] for a, b in pairs if a != b]
    return problems[:1], {"rows_recomputed": sum(map(len, fresh)), "comparison": "bit for bit"}


def _as_texts(tables: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[str]:
    """Each row as text, in which a NaN equals itself."""
    for table in tables:
        try:
            yield from map(repr, table.to_pylist())
        except (OverflowError, ValueError):  # A date that Python cannot hold.
            if len(table) > 1:
                yield from _as_texts(table.slice(row, 1) for row in range(len(table)))
            else:
                yield " ".join(str(column.combine_chunks()) for column in pa.table(table).columns)
