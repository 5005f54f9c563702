"""Makes `out_cost` add up: of all rows that hold one paid reply, only the first is charged for it.

Parts are written at any time and by any task, so they begin with every row charged, and this pass precedes the commit.
The rows of earlier steps and combinations come before a table's own.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from rowmill.runner.output.fencing import overtaken, publish
from rowmill.runner.output.folder import OutputFolder, part_name
from rowmill.runner.output.footers import finished_parts
from rowmill.runner.output.key_index import is_among
from rowmill.runner.output.receipts import packed, receipts_in
from rowmill.runner.part_format import FOOTER_KEY, Part, PartWriter
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.retries import temporary_space
from rowmill.schemas.stored import FileStamp, PartFooter, Plan


def reply_ids_in(folder: OutputFolder) -> np.ndarray:
    """The sorted ids of the paid replies that a folder's parts hold."""
    ids = [np.empty(0, np.int64)]
    with suppress(JobError):  # The folder's own job reports that.
        ids += [receipts_in(footer)["reply_id"] for footer in folder.footers().values() if footer]
    return np.unique(np.concatenate(ids))


def mischarged_parts(
    folder: OutputFolder, plan: Plan, earlier: Sequence[np.ndarray]
) -> list[tuple[PartFooter, np.ndarray]]:
    """The parts whose costs must change, each with its new receipts. `earlier` are other tables' `reply_ids_in`."""
    footers = list(finished_parts(plan, folder.footers()).values())
    if len(footers) < plan.parts:
        return []
    stored = list(map(receipts_in, footers))
    receipts = np.concatenate(stored)
    ids, firsts = np.unique(receipts["reply_id"], return_index=True)
    receipts["is_charged"] = False
    receipts["is_charged"][firsts] = True
    for held in earlier:
        receipts["is_charged"][firsts[is_among(ids, held)]] = False
    wanted = np.split(receipts, np.cumsum(list(map(len, stored)))[:-1])
    parts = zip(footers, stored, wanted, strict=True)
    return [(footer, new) for footer, old, new in parts if not np.array_equal(old["is_charged"], new["is_charged"])]


def charge_each_reply_once(folder: OutputFolder, plan: Plan, earlier: Sequence[np.ndarray]) -> set[FileStamp]:
    """Write the mischarged parts again, and return their stamps. Other tasks may do the same meanwhile."""
    stamps: set[FileStamp | None] = set()
    for footer, receipts in mischarged_parts(folder, plan, earlier):
        name = part_name(footer.index)
        try:
            with temporary_space(), folder.open_part(name) as part:
                if not np.array_equal(receipts_in(part.footer)["reply_id"], receipts["reply_id"]):
                    raise overtaken(folder)
                footer = part.footer.model_copy(update={"receipts": packed([receipts])})
                data = _recharged(part, receipts).finish(footer)
        except ValueError as error:
            raise RunError(f"{folder.name}/{name} is damaged: {error}. Run the command again to mend it.") from None
        with data:
            stamps.add(publish(folder, plan, footer, data, None))
    return set(filter(None, stamps))


def _recharged(part: Part, receipts: np.ndarray) -> PartWriter:
    """A copy of the part's rows, with the costs that these receipts charge."""
    metadata = {key: value for key, value in (part.schema.metadata or {}).items() if key != FOOTER_KEY}
    column, rows = part.schema.get_field_index(f"{part.footer.prefix}cost"), part.footer.rows
    totals = np.bincount(receipts["row"], receipts["cost"] * receipts["is_charged"], rows)
    costs = pa.array(totals, mask=np.bincount(receipts["row"], minlength=rows) == 0)
    writer, start = PartWriter(part.schema.with_metadata(metadata)), 0
    for table in part.tables():
        writer.add(table.set_column(column, table.field(column), costs.slice(start, len(table))))
        start += len(table)
    return writer
