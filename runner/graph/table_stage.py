"""A stage without a model, whose rows are written as an ordinary output folder."""

import base64
import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from loguru import logger

from rowmill.runner.execute.progress import LOG_SECONDS
from rowmill.runner.execute.spool import Spool, Spooled, scratch_folder
from rowmill.runner.graph.result import RunResult, result_of
from rowmill.runner.graph.stage import RunOptions, Stage, Upstream
from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.identity import check_upstream
from rowmill.runner.inputs.readers.arrow import ArrowBatch
from rowmill.runner.inputs.readers.base import Batch
from rowmill.runner.inputs.splits import InputScan, SplitReader
from rowmill.runner.metrics import check_metrics, load_graders
from rowmill.runner.notices import Notices, log_notices, merge_notices, notice
from rowmill.runner.output.fencing import begin, publish
from rowmill.runner.output.folder import PLAN, OutputFolder
from rowmill.runner.output.footers import finished_parts, sound_footers
from rowmill.runner.output.manifest import commit, is_settled
from rowmill.runner.output.parts import count_errors
from rowmill.runner.part_format import PartWriter
from rowmill.runner.plan.planner import check_downstream_shrinkage, check_replaceable, has_shrunk, shrinkage
from rowmill.runner.plan.scanning import auto_rows_per_part
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.schemas.digests import digest, file_digest
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.inputs import ACCESS_KEYS, Input
from rowmill.schemas.job import Job
from rowmill.schemas.public import public_settings
from rowmill.schemas.resolving import NOWHERE
from rowmill.schemas.steps import INPUT, TableJob
from rowmill.schemas.stored import (
    RULES_VERSION,
    Environment,
    FileStamp,
    Fingerprint,
    Level,
    ModelPin,
    PartFooter,
    Plan,
    RunRecord,
    Snapshot,
    Source,
)


class RowSource:
    """A table that a stage without a model reads: the job's input, or an earlier step's folder."""

    def __init__(self, job: Job, settings: Input) -> None:
        """`job` is the step that reads the table."""
        if settings.uri == (NOWHERE,):
            raise JobError("input.uri: it is required. Add it at the top of the file.")
        if settings.chunk and not settings.chunk.tokenizer:
            raise JobError("input.chunk.tokenizer: this step has no model to count tokens. Name one.")
        self.settings = settings
        self.inputs = open_inputs(job.model_copy(update={"input": settings, "metrics": ()}), job.output.uri)

    @property
    def version(self) -> Any:
        """Data that changes whenever the table's rows may."""
        layout = self.settings.model_dump(mode="json", exclude=ACCESS_KEYS, exclude_defaults=True)
        chunker, stamps = self.inputs.chunker, [stamp.model_dump() for stamp in self.inputs.stamps]
        return stamps, layout, chunker and chunker.version

    @cached_property
    def scan(self) -> InputScan:
        return self.inputs.scan()

    @property
    def known_schema(self) -> pa.Schema | None:
        """None for a table without rows, which may lack columns that only a row would have shown."""
        return self.scan.schema if self.scan.rows else None

    @property
    def notices(self) -> Notices:
        return self.inputs.notices | self.scan.notices

    def batches(self, columns: list[str]) -> Iterator[Batch]:
        scan = self.scan
        reader = SplitReader(self.inputs.reader(scan.schema.names), columns, scan.selection)
        for split in self.inputs.splits(scan, max(1, scan.rows), [0]):
            yield from reader.batches(split)

    def logged_batches(self, columns: list[str]) -> Iterator[Batch]:
        """`batches`, with a line in the log now and then on how many rows are done."""
        logged, done = time.monotonic(), 0
        for batch in self.batches(columns):
            yield batch
            done += len(batch)
            if time.monotonic() - logged >= LOG_SECONDS:
                logged = time.monotonic()
                logger.info("{:,}/{:,} rows", done, self.scan.rows)

    def with_errors_in(self, columns: tuple[str, ...]) -> "RowSource":
        """The same rows, of which those with an error in one of these further columns have failed."""
        self.scan  # noqa: B018  The copy shares it.
        source = copy.copy(self)
        source.settings = self.settings.model_copy(update={"error_column": (*self.settings.error_columns, *columns)})
        return source

    def errors_in(self, batch: Batch) -> dict[int, RowError]:
        """By offset, the errors of rows that failed earlier or could not be read. `batch` has the columns of errors."""
        columns, errors = self.settings.error_columns, {}
        if isinstance(batch, ArrowBatch):
            arrays = (batch.rows[name] for name in columns if name in batch.rows.schema.names)
            if all(array.null_count == len(array) for array in arrays):
                return {}
        for offset, values in enumerate(batch.values(columns)):
            try:
                if isinstance(values, RowError):
                    raise values
                check_upstream(values, self.settings)
            except RowError as error:
                errors[offset] = error
        return errors


@dataclass
class Made:
    """The rows that a stage has made. The counts are final when the last batch has been taken."""

    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    rows_reused: int = 0
    notices: Notices = field(default_factory=dict)
    # The contents of the stage's `side_files`.
    files: dict[str, bytes] = field(default_factory=dict)


class TableStage(Stage):
    """What the stages without a model have in common. A subclass says what it reads, and makes the rows."""

    level: ClassVar[Level]
    # The files that belong to the result beside the table's parts.
    side_files: ClassVar[tuple[str, ...]] = ()
    job: TableJob
    # Other folders of the same stage, whose stored work `make` may reuse.
    shared_folders: Sequence[OutputFolder] = ()
    # Whether a limit hides some input rows for now, so that `make` must keep what it has stored for them.
    is_limited = False

    @property
    def sources(self) -> dict[str, RowSource]:
        raise NotImplementedError

    def definition(self) -> str:
        """A digest that changes when the same input rows may give other output rows."""
        raise NotImplementedError

    def versions(self) -> dict[str, str]:
        """The versions of the programs that compute the rows."""
        raise NotImplementedError

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> pa.Schema | None:
        """The stage's columns, if they can be known without a row. `schemas` are by source; None is not known."""
        raise NotImplementedError

    def make(self, scratch: Path) -> Made:
        """Compute the rows. The empty folder `scratch` lasts until the last batch has been taken."""
        raise NotImplementedError

    def failures(self, rows: pa.Table, first: int, upstream_errors: Sequence[str]) -> list[dict[str, Any]]:
        """The `row` and `error` of each failed row among `rows`, which begin at the position `first`."""
        names = ["row", "error"]
        return (
            rows.select([self.job.output.prefix + name for name in names]).rename_columns(names).drop_null().to_pylist()
        )

    def unmarked_failures(self, schema: pa.Schema, upstream_errors: Sequence[str]) -> Notices:
        """A notice of the rows that failed earlier, if a table with these columns no longer says so."""
        return {}

    def source_schemas(self, upstream: Upstream) -> Upstream:
        """The columns of each source, of which only the job's own input need exist."""
        return {INPUT: self._selected_schema(upstream) if upstream else self.sources[INPUT].scan.schema}

    def check(self, upstream: Upstream, options: RunOptions) -> tuple[str, pa.Schema | None]:
        return self.job.model.uri, self._check(self.source_schemas(upstream), options)

    def is_finished(self, options: RunOptions) -> bool:
        manifest = self.folder.readable_manifest() if self.folder.exists(PLAN) else None
        if not manifest or manifest.snapshots != self._snapshots:
            return False
        if self.folder.require_plan().encodings is None:
            return False
        if manifest.plan_id != self._plan_id or (options.retry_errors and manifest.rows_failed):
            return False
        has_files = all(map(self.folder.exists, self.side_files))
        return has_files and is_settled(self.job, self.folder, manifest, self._settings)

    def run(self, options: RunOptions) -> RunResult:
        if self.is_finished(options) and (manifest := self.folder.last_manifest()):
            return self._nothing_to_do(self.folder.require_plan(), manifest)
        schema = self._check({name: source.known_schema for name, source in self.sources.items()}, options)
        earlier = self.folder.plan()
        reads_input = INPUT in self.sources and not options.reads_step
        rows_read = self.sources[INPUT].scan.rows if reads_input else 0
        # Later steps may shrink at will, so their results are protected where the job's input comes in.
        is_protected = options.feeds_model and all(source.inputs.stamps for source in self.sources.values())
        if earlier and is_protected and has_shrunk(self.job, earlier.rows_read, rows_read):
            check_replaceable(self.folder, options, shrinkage(earlier.rows_read, rows_read))
        if not earlier and is_protected and reads_input:
            check_downstream_shrinkage(self.job, options, rows_read)
        options.before_write(schema)
        files = self._stored_side_files()
        if earlier and earlier.id == self._plan_id and files is not None and not options.retry_errors:
            footers, sound = sound_footers(self.folder, earlier, (), range(earlier.parts))
            if len(finished_parts(earlier, footers)) == earlier.parts:
                current = {"job": self._settings, "snapshots": self._snapshots, "encodings": self._encodings}
                begin(self.folder, plan := earlier.model_copy(update=current))
                return self._commit(plan, self._record(), sound, files)
        self.folder.mark_stale()
        self.shared_folders, self.is_limited = options.shared_folders(self._fingerprint.id), options.is_limited
        with scratch_folder() as scratch:
            began, made = time.monotonic(), self.make(scratch)
            spooled, rows, size = _spool(made)
            self._check_columns(made.schema, has_rows=rows > 0)
            made.notices |= self.unmarked_failures(made.schema, options.upstream_errors)
            plan = self._plan(made, rows, size, rows_read)
            seconds = time.monotonic() - began
            for source in self.sources.values():
                source.inputs.check_unchanged()
            log_notices(plan.notices)
            begin(self.folder, plan)
            sound = set(self._publish(plan, made.schema, spooled, options.upstream_errors))
        run = self._record(rows_computed=plan.rows - made.rows_reused, inference_seconds=seconds)
        return self._commit(plan, run, sound, made.files)

    def _commit(self, plan: Plan, run: RunRecord, sound: set[FileStamp], files: dict[str, bytes]) -> RunResult:
        return result_of(self.job, self.folder, plan, commit(self.job, self.folder, plan, run, sound, files), run)

    def _stored_side_files(self) -> dict[str, bytes] | None:
        """The side files that a commit of this plan wrote, or None if one is missing or has changed since."""
        manifest = self.folder.last_manifest() if self.side_files else None
        digests = manifest.files if manifest and manifest.plan_id == self._plan_id else {}
        files = {name: self.folder.read(name) or b"" for name in self.side_files}
        return files if all(file_digest(data) == digests.get(name) for name, data in files.items()) else None

    def _check(self, schemas: Upstream, options: RunOptions) -> pa.Schema | None:
        if (earlier := self.folder.plan()) is None:
            self.folder.check_unplanned()
        elif earlier.runs_model:
            check_replaceable(self.folder, options, "a model.")
        self._check_columns(schema := self.output_schema(schemas))
        load_graders(self.job)
        return schema

    def _check_columns(self, schema: pa.Schema | None, has_rows: bool = True) -> None:
        check_metrics(self.job, schema if has_rows else None, pa.schema([]))
        for name in self.job.id_column if schema is not None and has_rows else ():
            require_column("id_column", name, schema)
        try:
            PartWriter(schema or pa.schema({"any": pa.int8()}))
        except pa.ArrowException as error:
            raise JobError(f"Parquet cannot hold one of its columns: {describe(error)}. Make that text.") from None

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return public_settings(self.job)

    @property
    def _snapshots(self) -> tuple[Snapshot, ...]:
        return tuple(snapshot for source in self.sources.values() for snapshot in source.inputs.snapshots)

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        kind = self.job.model.uri
        digests = {kind: self.definition()}
        return Fingerprint(id=digest(digests), digests=digests, shown={kind: self._settings[kind]})

    @cached_property
    def _encodings(self) -> tuple[str, ...]:
        """See `InputScan.encodings`. The sources are not read if the folder's plan is of the same files."""
        earlier = self.folder.plan()
        if earlier and earlier.encodings is not None and earlier.id == self._id_under(earlier.encodings):
            return earlier.encodings
        return tuple(encoding for source in self.sources.values() for encoding in source.scan.encodings)

    @cached_property
    def _plan_id(self) -> str:
        return self._id_under(self._encodings)

    def _id_under(self, encodings: tuple[str, ...]) -> str:
        sources, output = {name: source.version for name, source in self.sources.items()}, self.job.output
        return digest(self.definition(), sources, output.prefix, output.rows_per_part, RULES_VERSION, *encodings)

    @property
    def _reads_nothing(self) -> bool:
        """Whether its tables are empty before its own filter, and are steps' or a kind of file that is absent."""
        return bool(self.sources) and all(
            not (source.scan.rows or "filtered_rows" in source.notices)
            and ((first := source.inputs.first_file) is None or first.is_part)
            for source in self.sources.values()
        )

    def _plan(self, made: Made, rows: int, size: int, rows_read: int) -> Plan:
        kind, asked = self.job.model.uri, self.job.output.rows_per_part
        pinned = Source(uri=kind)
        notices = merge_notices([*(source.notices for source in self.sources.values()), made.notices])
        return Plan(
            id=self._plan_id,
            fingerprint=self._fingerprint,
            model=ModelPin(weights=pinned, tokenizer=pinned, adapter=None, dtype=None),
            job=self._settings,
            clock=datetime.now(UTC),
            inputs=tuple(stamp for source in self.sources.values() for stamp in source.inputs.stamps),
            snapshots=self._snapshots,
            layout="",
            input_schema=base64.b64encode(made.schema.serialize()).decode(),
            input_rows=rows,
            results_per_row=1,
            rows_per_part=auto_rows_per_part(rows, size) if asked == "auto" else asked,
            rows_read=rows_read,
            encodings=self._encodings,
            rules_version=RULES_VERSION,
            notices=notices if rows or self._reads_nothing else notices | notice("empty_step", 0),
        )

    def _publish(
        self, plan: Plan, schema: pa.Schema, spooled: list[Spooled], upstream_errors: Sequence[str]
    ) -> Iterator[FileStamp]:
        tables, rest = (read() for read in spooled), None
        environment = Environment(processor="any processor", versions=self.versions())
        for index in range(plan.parts):
            writer, first = PartWriter(schema), index * plan.rows_per_part
            stop, failures = first + plan.rows_of(index), []
            while first < stop:
                table = rest or next(tables)
                rows, rest = table.slice(0, stop - first), table.slice(min(stop - first, len(table)))
                writer.add(rows)
                failures += self.failures(rows, first, upstream_errors)
                first += len(rows)
            footer = PartFooter(
                plan_id=plan.id,
                fingerprint=plan.fingerprint.id,
                index=index,
                rows=plan.rows_of(index),
                prefix=self.job.output.prefix,
                input_digest="",
                level=self.level,
                engine=self.job.model.uri,
                environments=(environment,),
                errors=count_errors(failures),
                rules_version=RULES_VERSION,
            )
            with writer.finish(footer) as data:
                yield from filter(None, [publish(self.folder, plan, footer, data, None)])


class NamedTablesStage(TableStage):
    """A stage that names the tables which it reads: earlier steps, and `input`."""

    tables: dict[str, Input]

    @cached_property
    def sources(self) -> dict[str, RowSource]:
        return {name: RowSource(self.job, settings) for name, settings in self.tables.items()}

    def source_schemas(self, upstream: Upstream) -> Upstream:
        if INPUT not in self.tables:
            return upstream
        return upstream | {INPUT: RowSource(self.job, self.tables[INPUT]).known_schema}


def _spool(made: Made) -> tuple[list[Spooled], int, int]:
    """Set the rows aside, and count them and their bytes, which the plan needs before a part is written."""
    spool, spooled, rows, size = Spool(), [], 0, 0
    for batch in made.batches:
        spooled.append(spool.put(pa.table(batch)))
        rows, size = rows + len(batch), size + batch.nbytes
    return spooled, rows, size
