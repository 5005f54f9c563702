"""A step that drops each row whose text or vector repeats that of an earlier row."""

from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from unicodedata import unidata_version

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.graph.embedders import Embedders
from rowmill.runner.graph.picked_rows import PickedRows, runs_of, with_positions
from rowmill.runner.graph.table_stage import Made, RowSource, TableStage
from rowmill.runner.graph.vector_columns import VectorColumn, holds_vectors
from rowmill.runner.inputs.columns import is_text, kept_columns, require_column
from rowmill.runner.inputs.readers.arrow import take_rows
from rowmill.runner.notices import counted
from rowmill.runner.output.folder import DROPPED
from rowmill.runner.search.cosines import Vectors
from rowmill.runner.search.neighbours import Pairs
from rowmill.runner.search.text_repeats import repeated_texts
from rowmill.runner.search.threads import parallel_map
from rowmill.runner.search.vector_repeats import repeated_vectors
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.steps import INPUT, TableJob

_RESULTS = pa.schema({"row": pa.int64(), "error": pa.string()})
# The columns in which the formats for documents, recordings and images say where a row comes from.
_ORIGINS = ("path", "page", "audio", "image")


class DedupeStage(TableStage):
    """Reads the compared column to find the repeats, and then copies the other rows."""

    level = "row"
    side_files = (DROPPED,)

    def __init__(self, job: TableJob, table: str = INPUT, embedders: Embedders | None = None) -> None:
        """`table` is the name of the step that it reads."""
        super().__init__(job)
        assert job.dedupe is not None
        self._dedupe, self._table, self._embedders = job.dedupe, table, embedders or Embedders()
        self._compared = 0

    @cached_property
    def sources(self) -> dict[str, RowSource]:
        return {INPUT: RowSource(self.job, self.job.input)}

    def definition(self) -> str:
        settings = self._dedupe.model_dump(mode="json", exclude_defaults=True, exclude={"mixed_models"})
        if self._dedupe.column == "text":  # Which is what the default takes.
            del settings["column"]
        return digest(settings, self.job.id_column)

    def versions(self) -> dict[str, str]:
        return {"numpy": version("numpy"), "regex": version("regex"), "unicode": unidata_version}

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> pa.Schema | None:
        if (schema := schemas[INPUT]) is None or not schema.names:
            return None
        kind = require_column("dedupe.column", column := self._column_in(schema), schema)
        if not (is_text(kind) or holds_vectors(kind) or pa.types.is_null(kind)):
            raise JobError(f"dedupe.column: {column!r} holds {kind}. Name a column of texts or of vectors.")
        if holds_vectors(kind) and "ngram" in self._dedupe.departures():
            raise JobError(f"dedupe.ngram: it applies to texts, and {column!r} holds vectors. Remove it.")
        if holds_vectors(kind) and not self._dedupe.mixed_models:
            self._embedders.check_same_model("dedupe", (self._table, column))
        for name in self.job.input.error_columns:
            require_column("input.error_column", name, schema)
        return self._with_results(kept_columns(self.job, schema, _RESULTS))

    def make(self, scratch: Path) -> Made:
        source = self.sources[INPUT]
        kept = kept_columns(self.job, source.scan.schema, _RESULTS) if source.scan.schema.names else pa.schema([])
        repeats = self._repeats(scratch) if source.scan.rows else Pairs.joined([])
        made = Made(self._with_results(kept), iter(()), files={DROPPED: self._dropped(repeats, kept)})
        made.batches = self._batches(repeats, kept, made)
        return made

    def _column_in(self, schema: pa.Schema) -> str:
        """The compared column. Without a name it is `text`, or else the only texts, if there are no vectors either."""
        if self._dedupe.column or "text" in schema.names:
            return self._dedupe.column or "text"
        texts = [field.name for field in schema if is_text(field.type) and not field.name.endswith(("_error", "_key"))]
        texts = [name for name in texts if name not in (*_ORIGINS, *self.job.input.id_column)]
        return texts[0] if len(texts) == 1 and not any(map(holds_vectors, schema.types)) else "text"

    @cached_property
    def _column(self) -> str:
        return self._column_in(self.sources[INPUT].scan.schema)

    def _with_results(self, kept: pa.Schema) -> pa.Schema:
        return pa.schema([*kept, *(field.with_name(self.job.output.prefix + field.name) for field in _RESULTS)])

    def _repeats(self, scratch: Path) -> Pairs:
        source, settings = self.sources[INPUT], self._dedupe
        with parallel_map() as mapped:
            if holds_vectors(source.scan.schema.field(self._column).type):
                return repeated_vectors(self._vectors(), settings.threshold, mapped)
            return repeated_texts(self._texts(), settings.threshold, settings.ngram, scratch, mapped)

    def _vectors(self) -> Iterator[Vectors]:
        column = VectorColumn(self.sources[INPUT], self._column, "dedupe.column")
        for tile in column.tiles(column.batches()):
            self._compared += len(tile)
            yield tile

    def _texts(self) -> Iterator[tuple[int, str]]:
        """The texts that are not null and have not failed, each after the index of its row."""
        source, first = self.sources[INPUT], 0
        schema = pa.schema([source.scan.schema.field(self._column)])
        for batch in source.logged_batches([*schema.names, *source.settings.error_columns]):
            texts, errors = batch.arrays(schema)[0].to_pylist(), source.errors_in(batch)
            entries = [(first + at, text) for at, text in enumerate(texts) if text is not None and at not in errors]
            self._compared += len(entries)
            yield from entries
            first += len(batch)

    def _batches(self, repeats: Pairs, kept: pa.Schema, made: Made) -> Iterator[pa.RecordBatch]:
        source, first, failed = self.sources[INPUT], 0, 0
        is_kept = np.ones(source.scan.rows, bool)
        is_kept[repeats.rows] = False
        for batch in source.batches([*kept.names, *source.settings.error_columns]):
            offsets, errors = np.flatnonzero(is_kept[first : first + len(batch)]), source.errors_in(batch)
            columns = take_rows(with_positions(batch, kept, first), offsets).columns
            messages = [str(errors[at]) if at in errors else None for at in offsets.tolist()]
            yield pa.record_batch([*columns, messages], schema=made.schema)
            first, failed = first + len(batch), failed + len(errors)
        uncompared = source.scan.rows - self._compared - failed
        made.notices |= counted(
            {("repeated_rows", DROPPED): len(repeats.rows), ("uncompared_rows", self._column): uncompared}
        )

    def _dropped(self, repeats: Pairs, kept: pa.Schema) -> bytes:
        """A Parquet file with the ids, origin and position of each dropped row and of the one that it repeats."""
        prefix = self.job.output.prefix
        names = {*self.job.id_column} & {*kept.names}
        columns = self.sources[INPUT].scan.schema
        ids = pa.schema([field for field in columns if field.name in names or _is_origin(field)])
        own = [*ids, pa.field(f"{prefix}row", pa.int64())]
        repeated = [field.with_name(f"kept_{field.name}") for field in own]
        schema = pa.schema([*own, *repeated, (f"{prefix}similarity", pa.float64())])
        rows = PickedRows(self.sources[INPUT].batches(ids.names), ids, np.append(repeats.rows, repeats.others))
        with pq.ParquetWriter(sink := pa.BufferOutputStream(), schema, compression="zstd") as writer:
            for run in runs_of(rows.sizes(repeats.rows) + rows.sizes(repeats.others)):
                arrays = [*rows.take(repeats.rows[run]), *rows.take(repeats.others[run]), repeats.similarities[run]]
                writer.write_batch(pa.record_batch(arrays, schema=schema))
        return sink.getvalue().to_pybytes()


def _is_origin(field: pa.Field) -> bool:
    return field.name in _ORIGINS and (is_text(field.type) or pa.types.is_integer(field.type))
