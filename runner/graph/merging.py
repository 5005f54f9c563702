"""Writes the table of a job with `errors.fallback`: the input's kept columns beside each row's latest result."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.execute.part_builder import beside_kept
from rowmill.runner.execute.spool import Spooled
from rowmill.runner.inputs.splits import InputSplit, SplitReader
from rowmill.runner.notices import Notices, counted
from rowmill.runner.output.attempts import PartHistory, StoredAttempt
from rowmill.runner.output.fencing import publish
from rowmill.runner.output.folder import part_name
from rowmill.runner.output.footers import environments_of, finished_parts, level_of
from rowmill.runner.output.parts import PartCounts
from rowmill.runner.output.receipts import packed
from rowmill.runner.part_format import PartWriter
from rowmill.runner.plan.attempts import PlannedTable
from rowmill.schemas.retries import temporary_space
from rowmill.schemas.stored import RULES_VERSION, FileStamp, PartFooter, Plan

_CUTS = ("cut_rows", "cut_tokens")


def merge_parts(
    table: PlannedTable,
    attempts: Sequence[StoredAttempt],
    share: Collection[int],
    footers: dict[str, PartFooter | None],
) -> Iterator[FileStamp | None]:
    """Publish the parts of `share` that the attempts have changed, and yield their stamps. `footers` are of data/."""
    plan, source, binding = table.plan, table.input, table.model.binding
    finished = finished_parts(plan, footers)
    stored = [index for index in share if index in finished]
    digests = table.folder.for_each(lambda index: PartHistory(attempts, index).digest, stored)
    current = {index for index, digest in zip(stored, digests, strict=True) if digest == finished[index].input_digest}
    if not (wanted := [index for index in share if index not in current]):
        return
    selection = source.scan.selection if table.job.input.selects else None
    with closing(SplitReader(source.files.reader(binding.schema.names), binding.kept.names, selection)) as reader:
        for split in source.files.splits(source.scan, plan.rows_per_part, wanted):
            history, old = PartHistory(attempts, split.index, whole=True), footers.get(part_name(split.index))
            footer, data = _build(table, history, split.index, _kept_columns(reader, split, binding.kept))
            # Another task's first attempt may yet need the rows of a part from before the job had a fallback.
            is_needed = old and not old.attempts and len(share) < plan.parts
            with data:
                yield publish(table.folder, plan, footer, data, old if is_needed else None)
    source.files.check_unchanged()


def _kept_columns(reader: SplitReader, split: InputSplit, kept: pa.Schema) -> Iterator[tuple[int, Spooled]]:
    for batch in reader.batches(split):
        columns = pa.table(batch.arrays(kept), schema=kept)
        yield len(batch), lambda columns=columns: columns  # type: ignore[misc]


@temporary_space()
def _build(
    table: PlannedTable, history: PartHistory, index: int, kept: Iterator[tuple[int, Spooled]]
) -> tuple[PartFooter, IO[bytes]]:
    schema, prefix, times = table.output_schema, table.job.output.prefix, table.plan.results_per_row
    fields = list(schema)[len(table.model.binding.kept) :]
    results = history.merged(pa.schema([field.with_name(field.name.removeprefix(prefix)) for field in fields]))
    writer = PartWriter(schema)
    for columns in beside_kept(results, kept, times):
        writer.add(pa.table(columns, schema=schema))
    footer = _footer(table.plan, index, history, results)
    return footer, writer.finish(footer)


def _footer(plan: Plan, index: int, history: PartHistory, results: pa.Table) -> PartFooter:
    """The counts are of the merged rows. The level is of all attempts, since each decides which rows the next gets."""
    footers = {number: part.footer for number, part in history.parts.items()}
    counts, level, first = PartCounts(plan.results_per_row), level_of(list(footers.values())), footers[0]
    counts.add(results)
    retryable: list[int] = []
    noted: dict[str, list[int]] = {}
    for number, footer in footers.items():
        retryable += [at for at in footer.retryable if history.latest[at] == number]
        for code, positions in footer.noted.items():
            noted[code] = sorted([*noted.get(code, ()), *(at for at in positions if history.latest[at] == number)])
    return PartFooter(
        plan_id=plan.id,
        fingerprint=plan.fingerprint.id,
        index=index,
        rows=len(results),
        prefix=first.prefix,
        input_digest=history.digest,
        level=level,
        engine=first.engine,
        accelerator=first.accelerator if len({footer.accelerator for footer in footers.values()}) == 1 else None,
        environments=tuple(environments_of(footers.values())),
        batch_limits=first.batch_limits if level == "batch" else None,
        rules_version=RULES_VERSION,
        retryable=tuple(sorted(retryable)),
        noted={code: tuple(positions) for code, positions in noted.items() if positions},
        notices=_notices(list(footers.values()), noted, results["truncated_tokens"][:: plan.results_per_row]),
        attempts=tuple(history.counts(len(plan.attempts))),
        receipts=packed(history.receipts()),
        **counts.fields,
    )


def _notices(footers: list[PartFooter], noted: dict[str, list[int]], truncated: pa.ChunkedArray) -> Notices:
    """The merged rows' notices. Where attempts have counted rows without naming them, the highest count stands."""
    cuts = [cut for cut in pc.drop_null(truncated).to_pylist() if cut]
    exact = dict(zip(_CUTS, (len(cuts), sum(cuts)), strict=True)) | {code: len(at) for code, at in noted.items()}
    others = sorted(
        (entry for footer in footers for entry in footer.notices.items() if entry[0] not in exact),
        key=lambda entry: entry[1].count,
    )
    return dict(others) | counted({(code, ""): count for code, count in exact.items()})
