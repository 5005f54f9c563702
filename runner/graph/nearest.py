"""A step that finds the nearest rows of a corpus for each query, by the cosine of their vectors."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowmill.runner.graph.embedders import Embedders
from rowmill.runner.graph.picked_rows import PickedRows, runs_of
from rowmill.runner.graph.table_stage import Made, NamedTablesStage, RowSource
from rowmill.runner.graph.vector_columns import VectorColumn, fixed_width, holds_vectors
from rowmill.runner.inputs.columns import kept_columns
from rowmill.runner.inputs.readers.base import Batch
from rowmill.runner.inputs.splits import BatchCursor
from rowmill.runner.notices import Note, counted
from rowmill.runner.search.cosines import Vectors
from rowmill.runner.search.neighbours import Pairs, nearest_neighbours
from rowmill.runner.search.threads import parallel_map
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.inputs import Input
from rowmill.schemas.steps import TableJob

_RESULTS = pa.schema(
    {"rank": pa.int64(), "score": pa.float64(), "corpus_row": pa.int64(), "row": pa.int64(), "error": pa.string()}
)
# The queries of one pass over the corpus take at most these bytes, and have at most this many results.
_PASS_BYTES, _PASS_PAIRS = 64 << 20, 1 << 20
_NO_VECTOR = "bad_value: its vector is null, empty, all zeros or not finite, so it has no cosine. Mend that."
# The ends of the names of a model's other lists of numbers.
_NOT_VECTORS = ("_ids", "_mask", "_logprobs", "_probabilities", "_logits")


class _Side(NamedTuple):
    """What the step takes from the queries or from the corpus."""

    # None for a table that has neither rows nor vectors.
    vectors: pa.Field | None
    # The columns that are passed on.
    others: pa.Schema


class NearestStage(NamedTablesStage):
    """Holds a block of queries in memory, and streams the corpus past it."""

    level = "row"

    def __init__(self, job: TableJob, tables: dict[str, Input], embedders: Embedders | None = None) -> None:
        """`tables` are all that the step may name."""
        super().__init__(job)
        assert job.nearest is not None
        self._nearest, self._embedders = job.nearest, embedders or Embedders()
        self.tables = {name: tables[name] for name in (job.nearest.queries, job.nearest.corpus)}

    def definition(self) -> str:
        settings = self._nearest.model_dump(mode="json", exclude_defaults=True, exclude={"mixed_models"})
        return digest(settings, self.job._sampled_queries)

    def versions(self) -> dict[str, str]:
        return {"numpy": version("numpy")}

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> pa.Schema | None:
        queries, corpus = (
            None if (schema := schemas[table]) is None else self._side(side, schema)
            for side, table in (("query", self._nearest.queries), ("corpus", self._nearest.corpus))
        )
        if queries is None or corpus is None:
            return None
        assert queries.vectors is not None and corpus.vectors is not None
        if not self._nearest.mixed_models:
            columns = (self._nearest.queries, queries.vectors.name), (self._nearest.corpus, corpus.vectors.name)
            self._embedders.check_same_model("nearest", *columns)
        self._check_widths(fixed_width(queries.vectors.type), fixed_width(corpus.vectors.type))
        return self._schema(queries.others, corpus.others)

    def make(self, scratch: Path) -> Made:
        made = Made(self._schema(self._queries.others, self._corpus.others), iter(()))
        made.batches = self._batches(made)
        return made

    def _side(self, side: str, schema: pa.Schema, has_rows: bool = True) -> _Side:
        """`side` is `query` or `corpus`, as in the names of the settings."""
        table = self._nearest.queries if side == "query" else self._nearest.corpus
        try:
            vectors = _vector_field(f"nearest.{side}_column", getattr(self._nearest, f"{side}_column"), table, schema)
        except JobError:
            if has_rows:
                raise
            vectors = None
        for name in getattr(self._nearest, f"{side}_error_column") if has_rows else ():
            _field(f"nearest.{side}_error_column", name, table, schema)
        reader = self.job.model_copy(update={"input": self.tables[table]})
        kept = kept_columns(reader, schema, pa.schema([])) if schema.names else schema
        return _Side(vectors, pa.schema([field for field in kept if not vectors or field.name != vectors.name]))

    @cached_property
    def _query_source(self) -> RowSource:
        return self.sources[self._nearest.queries].with_errors_in(self._nearest.query_error_column)

    @cached_property
    def _corpus_source(self) -> RowSource:
        return self.sources[self._nearest.corpus].with_errors_in(self._nearest.corpus_error_column)

    @cached_property
    def _queries(self) -> _Side:
        return self._side("query", self._query_source.scan.schema, self._query_source.scan.rows > 0)

    @cached_property
    def _corpus(self) -> _Side:
        return self._side("corpus", self._corpus_source.scan.schema, self._corpus_source.scan.rows > 0)

    def _check_widths(self, of_queries: int | None, of_corpus: int | None) -> None:
        if of_queries and of_corpus and of_queries != of_corpus:
            raise JobError(
                f"nearest: the vectors of {self._nearest.queries} have {of_queries:,} numbers, and those of "
                f"{self._nearest.corpus} have {of_corpus:,}. Make both with the same model and task.dimensions."
            )

    def _schema(self, queries: pa.Schema, corpus: pa.Schema) -> pa.Schema:
        """The queries' columns, the corpus's, and the step's own. Spark and DuckDB ignore the case of names."""
        added, taken = [], {name.casefold() for name in [*corpus.names, *_RESULTS.names]}
        for field in corpus:
            name = field.name
            while name.casefold() in (_RESULTS.names if name == field.name else taken):
                name = f"corpus_{name}"
            taken.add(name.casefold())
            added.append(field.with_name(name))
        added = [field.with_name(self.job.output.prefix + field.name) for field in [*added, *_RESULTS]]
        names = {field.name.casefold() for field in added}
        if collisions := [name for name in queries.names if name.casefold() in names]:
            raise JobError(
                f"output.prefix: the queries' column {collisions[0]!r} collides with one that the step adds. "
                "Choose another prefix, or another name for the step."
            )
        return pa.schema([*queries, *added])

    def _batches(self, made: Made) -> Iterator[pa.RecordBatch]:
        if self._queries.vectors is None:
            return
        source, notes = self._query_source, Counter[Note]()
        column = VectorColumn(source, self._queries.vectors.name, "nearest.query_column")
        names = [*self._queries.others.names, self._queries.vectors.name, *source.settings.error_columns]
        cursor, k = BatchCursor(source.batches(names), "The queries"), self._nearest.k
        total = min(source.scan.rows, self.job._sampled_queries or source.scan.rows)
        most = max(1, _PASS_PAIRS // max(1, min(k, self._corpus_source.scan.rows)))
        while (first := cursor.row) < total:
            block, size = [], 0
            for batch in cursor.up_to(min(total, first + most)):
                block.append(batch)
                if (size := size + batch.size) >= _PASS_BYTES:
                    break
            queries = Vectors.joined(list(column.tiles(block)))
            with parallel_map() as mapped:
                pairs = nearest_neighbours(queries, self._tiles(column.width, notes) if queries else (), k, mapped)
            yield from self._rows(block, first, queries, pairs, made.schema)
        made.notices |= counted(notes)

    def _tiles(self, width: int | None, notes: Counter[Note]) -> Iterator[Vectors]:
        """The corpus's vectors. `notes` is told how many rows have none."""
        if self._corpus.vectors is None:
            return
        column = VectorColumn(self._corpus_source, self._corpus.vectors.name, "nearest.corpus_column")
        left_out = self._corpus_source.scan.rows
        for tile in column.tiles(column.batches()):
            self._check_widths(width, column.width)
            left_out -= len(tile)
            yield tile
        notes["unsearched_rows", self._nearest.corpus] = left_out

    def _rows(
        self, block: list[Batch], first: int, queries: Vectors, pairs: Pairs, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """The output rows of a block of queries, which begins at the row `first`. A failed query gets one."""
        errors: dict[int, str] = {}
        count = 0
        for batch in block:
            errors |= {count + at: str(error) for at, error in self._query_source.errors_in(batch).items()}
            count += len(batch)
        failed = np.setdiff1d(np.arange(count), queries.positions)
        pairs = Pairs.joined([pairs, Pairs(failed, np.full(len(failed), -1), np.zeros(len(failed)))])
        pairs = pairs.take(np.argsort(pairs.rows, kind="stable"))
        ranks, has_failed = pairs.ranks() + 1, pairs.others < 0
        asked = PickedRows(block, self._queries.others, pairs.rows, first)
        hits = PickedRows(self._corpus_source.batches(self._corpus.others.names), self._corpus.others, pairs.others)
        for run in runs_of(asked.sizes(pairs.rows) + hits.sizes(pairs.others)):
            (*own, row), (*theirs, corpus_row) = asked.take(pairs.rows[run]), hits.take(pairs.others[run])
            rank, score = (pa.array(values[run], mask=has_failed[run]) for values in (ranks, pairs.similarities))
            messages = np.full(len(row), None)
            messages[has_failed[run]] = [errors.get(at, _NO_VECTOR) for at in pairs.rows[run][has_failed[run]].tolist()]
            error = pa.array(messages, pa.string())
            yield pa.record_batch([*own, *theirs, rank, score, corpus_row, row, error], schema=schema)


def _field(key: str, name: str, table: str, schema: pa.Schema) -> pa.Field:
    if name not in schema.names:
        raise JobError(f"{key}: {table} has no column {name!r}. {suggest(name, schema.names)}")
    return schema.field(name)


def _vector_field(key: str, name: str | None, table: str, schema: pa.Schema) -> pa.Field:
    """The column that `key` names. Without a name: the table's own embedding, its only one, or its only vectors."""
    if name:
        if not holds_vectors((field := _field(key, name, table, schema)).type):
            raise JobError(f"{key}: {name!r} holds {field.type}. Name a column of lists of numbers.")
        return field
    vectors = [field for field in schema if holds_vectors(field.type)]
    embeddings = [field for field in vectors if field.name.endswith("embedding")]
    others = [field for field in vectors if not field.name.endswith(_NOT_VECTORS)]
    candidates = [field for field in embeddings if field.name == f"{table}_embedding"] or embeddings or others
    if not candidates:
        raise JobError(f"{key}: {table} has no embedding. Give that step task.kind: embed, or name a column here.")
    if len(candidates) > 1:
        raise JobError(f"{key}: {table} has {' and '.join(repr(field.name) for field in candidates)}. Name one.")
    return candidates[0]
