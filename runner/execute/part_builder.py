"""Puts a shard's kept columns and results together as a part."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.pieces import Piece
from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.inputs.readers.base import BATCH_BYTES, Batch
from rowmill.runner.notices import merge_notices, notice
from rowmill.runner.output.parts import PartCounts, noted_positions, repeat_rows, result_schema
from rowmill.runner.output.receipts import packed, take_receipts
from rowmill.runner.part_format import PartWriter
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.schemas.retries import temporary_space
from rowmill.schemas.stored import RULES_VERSION, Environment, PartFooter, combined_level


class PartBuilder:
    """One part under way. Kept columns and finished pieces wait in the spool until it can be written."""

    def __init__(self, assignment: Assignment, index: int, spool: Spool) -> None:
        self._plan, self._execution, self._binding = assignment.plan, assignment.execution, assignment.builder.binding
        self.index, self._spool = index, spool
        # For each batch of input rows: their number, and their kept columns.
        self._kept: list[tuple[int, Spooled]] = []
        self._pieces: list[Piece] = []
        self._reused_parts: dict[int, PartFooter] = {}
        self._environments: list[Environment] = []
        # The files that hold its finished rows until it is published.
        self.saved_files: list[str] = []
        self._digest, self._uses_model, self.degraded = "", False, False

    @property
    def done(self) -> bool:
        return bool(self._digest) and all(piece.table for piece in self._pieces)

    @property
    def rows_computed(self) -> int:
        return sum(piece.num_rows - piece.rows_reused for piece in self._pieces)

    @property
    def origins(self) -> bytes:
        return np.concatenate([piece.origins for piece in self._pieces]).tobytes()

    def keep(self, batch: Batch) -> None:
        kept = self._binding.kept
        self._kept.append((len(batch), self._spool.put(pa.table(batch.arrays(kept), schema=kept))))

    def add(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._reused_parts |= {id(footer): footer for footer in piece.reused_parts}
        self._uses_model |= bool(piece.groups)
        self.degraded |= piece.splits_a_group
        self._digest = piece.input_digest

    def note_environment(self, environment: Environment | None) -> None:
        if environment and environment not in self._environments:
            self._environments.append(environment)

    @temporary_space()
    def build(self) -> tuple[PartFooter, IO[bytes]]:
        """The finished part's footer and file."""
        schema, times = self._binding.output_schema, self._plan.results_per_row
        writer, counts, kept = PartWriter(schema), PartCounts(times), iter(self._kept)
        retryable: list[int] = []
        rows, notes, receipts = 0, [], []
        for piece in self._pieces:
            assert piece.table is not None
            results, paid = take_receipts(piece.table(), rows)
            receipts.append(paid)
            notes += results["notes"].chunks
            results = results.drop_columns("notes")
            counts.add(results)
            failed = pc.is_in(results["key"], pa.array(piece.retryable, pa.string()))
            # Before pyarrow 27, `indices_nonzero` crashes on a column without rows.
            retryable += (rows + np.flatnonzero(failed.to_numpy())).tolist()
            rows += len(results)
            for columns in beside_kept(results, kept, times):
                writer.add(pa.table(columns, schema=schema))
        noted = noted_positions(pa.chunked_array(notes, pa.string()))
        notices = [piece.notices for piece in self._pieces] + [notice(code, len(at)) for code, at in noted.items()]
        details = {"retryable": retryable, "noted": noted, "receipts": packed(receipts)}
        footer = self._footer(rows, notices=merge_notices(notices), **details, **counts.fields)
        return footer, writer.finish(footer)

    def take_unsaved(self) -> IO[bytes] | None:
        """The results since the last call, as a file."""
        if not (tables := [table for piece in self._pieces if (table := piece.take_unsaved())]):
            return None
        prefix, fields = self._binding.job.output.prefix, result_schema(self._binding.task)
        schema = pa.schema([field.with_name(prefix + field.name) for field in fields])
        writer = PartWriter(schema)
        for table in tables:
            writer.add(table.select(fields.names).rename_columns(schema.names))
        results, receipts = take_receipts(pa.concat_tables(tables))
        noted = noted_positions(results["notes"])
        return writer.finish(self._footer(len(results), noted=noted, receipts=packed([receipts])))

    def _footer(self, rows: int, **details: Any) -> PartFooter:
        plan = self._plan
        return PartFooter(
            plan_id=plan.id,
            fingerprint=plan.fingerprint.id,
            index=self.index,
            rows=rows,
            prefix=self._binding.job.output.prefix,
            input_digest=self._digest,
            rules_version=RULES_VERSION,
            **self._provenance(),
            **details,
        )

    def _provenance(self) -> dict[str, Any]:
        """How the results were made, by this run and by the runs whose results it reuses."""
        execution, reused = self._execution, list(self._reused_parts.values())
        methods = [footer.method for footer in reused]
        accelerators = {footer.accelerator for footer in reused}
        environments = [environment for footer in reused for environment in footer.environments]
        if self._uses_model or not reused:
            methods.insert(0, (execution.level, execution.engine, BatchPolicy(execution).frozen_limits))
            accelerators.add(execution.accelerator)
            environments += self._environments or [execution.environment]
        level, (_, engine, limits) = combined_level(methods), methods[0]
        # At level `batch`, only whole groups of the very same rows repeat.
        if level == "batch" and (self.degraded or any(footer.input_digest != self._digest for footer in reused)):
            level = "none"
        return {
            "level": level,
            "engine": engine,
            "accelerator": accelerators.pop() if len(accelerators) == 1 else None,
            "environments": [one for at, one in enumerate(environments) if one not in environments[:at]],
            "batch_limits": limits if level == "batch" else None,
        }


def beside_kept(results: pa.Table, kept: Iterator[tuple[int, Spooled]], times: int) -> Iterator[list[pa.ChunkedArray]]:
    """All columns of a piece's output rows, a few rows at a time, since each input row is there `times` times."""
    done = 0
    while done < len(results):
        count, spooled = next(kept)
        table = spooled()
        step = max(1, BATCH_BYTES * count // max(1, table.nbytes * times))
        for start in range(0, count, step):
            rows = results.slice(done, min(step, count - start) * times)
            yield [*(repeat_rows(column.slice(start, step), times) for column in table.columns), *rows.columns]
            done += len(rows)
