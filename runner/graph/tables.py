"""Writes the rows of a step without a model as an ordinary output folder."""

import base64
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from loguru import logger

from rowmill.runner.graph.model_stage import RunOptions
from rowmill.runner.graph.result import RunResult, result_of
from rowmill.runner.graph.sources import RowSource
from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.splits import InputScan
from rowmill.runner.metrics import check_metrics, load_graders
from rowmill.runner.notices import Notices, log_notices, merge_notices, notice
from rowmill.runner.output.folder import PLAN, SUCCESS, OutputFolder
from rowmill.runner.output.manifest import commit, is_settled
from rowmill.runner.output.parts import count_errors, merge_errors
from rowmill.runner.output.publishing import publish
from rowmill.runner.part_format import PartWriter
from rowmill.runner.plan.parts import auto_rows_per_part
from rowmill.runner.plan.planner import check_replaceable
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.public import public_settings
from rowmill.schemas.retries import temporary_space
from rowmill.schemas.steps import TableJob
from rowmill.schemas.stored import (  # fmt: skip
    RULES_VERSION,
    Environment,
    ErrorCount,
    FileStamp,
    Fingerprint,
    Level,
    Manifest,
    ModelPin,
    PartFooter,
    Plan,
    RunRecord,
    Source,
)


@dataclass
class Made:
    """Its figures are final when the last batch has been taken."""

    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    rows_reused: int = 0
    notices: Notices = field(default_factory=dict)


class TableStep:
    level: ClassVar[Level]

    def __init__(self, job: TableJob) -> None:
        self.job, self.folder = job, OutputFolder(job.output.uri, job.output.storage_options)

    @property
    def sources(self) -> dict[str, RowSource]:
        raise NotImplementedError

    def definition(self) -> str:
        """Changes when the same rows may give others."""
        raise NotImplementedError

    def versions(self) -> dict[str, str]:
        """Of what computes it."""
        raise NotImplementedError

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> pa.Schema | None:
        """Makes the checks that need no row. `schemas` are by source, and None stands for one that is not known."""
        raise NotImplementedError

    def make(self, scratch: Path) -> Made:
        raise NotImplementedError

    def check(self, schemas: dict[str, pa.Schema | None], overwrite: bool) -> pa.Schema | None:
        if (earlier := self.folder.plan()) is None:
            self.folder.check_unplanned()
        elif earlier.runs_model:
            check_replaceable(self.folder, overwrite, "a model.")
        self._check_columns(schema := self.output_schema(schemas))
        load_graders(self.job)
        return schema

    def finished(self) -> Manifest | None:
        """None if there is something to do."""
        manifest = self.folder.last_manifest() if self.folder.exists(SUCCESS) and self.folder.exists(PLAN) else None
        is_ours = manifest and manifest.plan_id == self._plan_id
        return (
            manifest if manifest and is_ours and is_settled(self.job, self.folder, manifest, self._settings) else None
        )

    def run(self, options: RunOptions) -> RunResult:
        started, clock = datetime.now(UTC), time.monotonic()
        if (manifest := self.finished()) and not (options.retry_errors and manifest.rows_failed):
            logger.info("Nothing to do: the output is complete")
            run = RunRecord(started=started, seconds=time.monotonic() - clock)
            return result_of(self.job, self.folder, self.folder.require_plan(), manifest, run)
        schemas: dict[str, Any] = {name: source.scan.schema for name, source in self.sources.items()}
        options.before_work(self.check(schemas, options.overwrite))
        with tempfile.TemporaryDirectory(prefix="rowmill-") as scratch:
            made = self.make(Path(scratch))
            self._check_columns(made.schema)
            plan = self._plan(made, *_spool(made, spooled := Path(scratch, "rows.arrows")))
            for source in self.sources.values():
                source.inputs.check_unchanged()
            log_notices(plan.notices)
            self.folder.remove(SUCCESS)
            self.folder.write_record(PLAN, plan)
            sound = set(self._publish(plan, spooled))
        run = RunRecord(started=started, seconds=time.monotonic() - clock, rows_computed=plan.rows - made.rows_reused)
        return result_of(self.job, self.folder, plan, commit(self.job, self.folder, plan, run, sound, {}), run)

    def _check_columns(self, schema: pa.Schema | None) -> None:
        check_metrics(self.job, schema, pa.schema([]))
        for name in self.job.id_column if schema is not None else ():
            require_column("id_column", name, schema)
        try:
            PartWriter(schema or pa.schema({"any": pa.int8()}))
        except pa.ArrowException as error:
            raise JobError(f"Parquet cannot hold one of its columns: {describe(error)}. Make that text.") from None

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return public_settings(self.job)

    @cached_property
    def _plan_id(self) -> str:
        sources = {name: source.version for name, source in self.sources.items()}
        return digest(self.definition(), sources, self.job.output.prefix, self.job.output.rows_per_part)

    def _plan(self, made: Made, rows: int, size: int) -> Plan:
        kind, asked = self.job.model.uri, self.job.output.rows_per_part
        digests, pinned = {kind: self.definition()}, Source(uri=kind)
        notices = merge_notices([*(source.notices for source in self.sources.values()), made.notices])
        return Plan(
            id=self._plan_id,
            fingerprint=Fingerprint(id=digest(digests), digests=digests, shown={kind: self._settings[kind]}),
            model=ModelPin(weights=pinned, tokenizer=pinned, adapter=None, dtype=None),
            job=self._settings,
            clock=datetime.now(UTC),
            inputs=tuple(stamp for source in self.sources.values() for stamp in source.inputs.stamps),
            layout="",
            input_schema=base64.b64encode(made.schema.serialize()).decode(),
            input_rows=rows,
            results_per_row=1,
            rows_per_part=auto_rows_per_part(InputScan(rows, made.schema, size, [], {}, {}), 1, None)
            if asked == "auto"
            else asked,
            rules_version=RULES_VERSION,
            notices=notices if rows else notices | notice("empty_step", 0),
        )

    def _publish(self, plan: Plan, spooled: Path) -> Iterator[FileStamp]:
        prefix, environment = self.job.output.prefix, Environment(processor="any processor", versions=self.versions())
        with pa.OSFile(str(spooled)) as file, pa.ipc.open_stream(file) as reader:
            rest = None
            for index in range(plan.parts):
                writer, left = PartWriter(reader.schema), plan.rows_of(index)
                errors: dict[str, ErrorCount] = {}
                while left:
                    whole = rest or reader.read_next_batch()
                    batch, rest = whole.slice(0, left), whole.slice(min(left, len(whole)))
                    writer.add(pa.Table.from_batches([batch]))
                    left -= len(batch)
                    if self.job.python:
                        own = batch.select([f"{prefix}row", f"{prefix}error"]).rename_columns(["row", "error"])
                        errors = merge_errors([errors, count_errors(own.drop_null().to_pylist())])
                footer = PartFooter(
                    plan_id=plan.id, fingerprint=plan.fingerprint.id, index=index, rows=plan.rows_of(index),
                    prefix=prefix, input_digest="", level=self.level, engine=self.job.model.uri, accelerator=None,
                    environments=(environment,), errors=errors, rules_version=RULES_VERSION,
                )  # fmt: skip
                with writer.finish(footer) as data:
                    yield from filter(None, [publish(self.folder, plan, footer, data, None)])


def _spool(made: Made, path: Path) -> tuple[int, int]:
    """The plan needs the number of rows and their bytes. A step that fails also leaves its last table untouched."""
    rows = size = 0
    with pa.ipc.new_stream(str(path), made.schema) as writer:
        for batch in made.batches:
            with temporary_space():
                writer.write_batch(batch)
            rows, size = rows + len(batch), size + batch.nbytes
    return rows, size
