"""Runs a job and then publishes its last table, if it has `output.publish`."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from loguru import logger

from rowmill.runner.execute.spool import scratch_folder
from rowmill.runner.graph.graph import JobGraph, folder_of
from rowmill.runner.graph.result import RunResult, located
from rowmill.runner.graph.stage import redacted
from rowmill.runner.graph.wiring import identity_after
from rowmill.runner.output.fencing import overtaken
from rowmill.runner.publish.publisher import Publisher
from rowmill.schemas.errors import JobError
from rowmill.schemas.steps import Step, TableJob, is_sql, nearest_of


def run_and_publish(graph: JobGraph) -> RunResult:
    """Run the graph. Its table is checked before any row is computed, and published if the result is ok."""
    if (publisher := _publisher_of(graph)) is None:
        return graph.run()
    last = _last_step(graph)

    def check(schema: pa.Schema | None) -> None:
        with redacted(last.job):
            publisher.check(schema)

    check(None)
    graph.check_result = check
    if not (result := graph.run()).complete:
        return result
    folder, own = folder_of(last), result.steps.get(last.name, result)
    with redacted(last.job), scratch_folder() as scratch:
        if result.ok:
            manifest = folder.last_manifest()
            ran = (own.fingerprint, own.rows, own.rows_failed)
            if manifest is None or (manifest.fingerprint.id, manifest.rows, manifest.rows_failed) != ran:
                raise overtaken(folder)
            record = publisher.publish(folder, manifest, str(scratch))
        else:
            record = publisher.withhold(folder)
            logger.error("{} is left as it was. The same command publishes to it once that is mended.", record.table)
    return located(replace(result, published=record.shown), graph.overview.folder if graph.overview else folder)


def check_publication(graph: JobGraph) -> dict[str, Any]:
    """What `plan` adds for `output.publish`. Call it when the graph has checked its steps."""
    if (publisher := _publisher_of(graph)) is None:
        return {}
    with redacted((last := _last_step(graph)).job):
        return {"publish": publisher.check(graph.schemas.get(last.name))}


def _last_step(graph: JobGraph) -> Step:
    return [*graph.steps.values()][-1]


def _publisher_of(graph: JobGraph) -> Publisher | None:
    last = _last_step(graph)
    if (settings := last.job.output.publish) is None:
        return None
    row_numbers = {f"{step.job.output.prefix}row" for step in graph.lineage(last) if not is_sql(step.job)}
    for prefix in (step.job.output.prefix for step in graph.lineage(last) if nearest_of(step.job)):
        row_numbers |= {prefix + name for name in ("corpus_row", *row_numbers)}
    identity = identity_after(last.job)
    if not identity or row_numbers.intersection(identity):
        if isinstance(last.job, TableJob):
            fix = f"Name the columns that identify one in steps.{last.name}.id_column."
        else:
            source = " In a step of SQL or Python, the key is id_column." if last.source else ""
            fix = f"Set input.id_column, and keep those columns in input.keep_columns.{source}"
        raise JobError(f"output.publish: a row needs an identity other than its position. {fix}")
    if settings.uri:
        _check_apart(graph, settings.uri)
    return Publisher(last.job, settings, identity, row_numbers, graph.options_for(last).overwrite)


def _check_apart(graph: JobGraph, uri: str) -> None:
    """Refuse a table whose files the job would take for its input or for parts, or that would hold the output."""
    table, jobs = _path(uri), [step.job for step in graph.steps.values()]
    output = _path((graph.overview.job if graph.overview else jobs[0]).output.uri)
    if table.is_relative_to(output) or output.is_relative_to(table):
        raise JobError("output.publish.uri: it overlaps with output.uri. Give each a folder of its own.")
    if any(table.is_relative_to(_path(source)) for job in jobs for source in job.input.uri):
        raise JobError("output.publish.uri: it is in input.uri, so the job would read it. Choose another folder.")


def _path(uri: str) -> PurePosixPath:
    return PurePosixPath(uri.removeprefix("file://"))
