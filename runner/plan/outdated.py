"""Whether the parts that an earlier release wrote have the keys that today's rules would give."""

from collections.abc import Mapping

from rowmill.runner.inputs.files import Inputs
from rowmill.runner.inputs.splits import InputScan, SplitReader
from rowmill.runner.plan.requests import RequestBuilder
from rowmill.runner.tasks.base import row_notices
from rowmill.schemas.digests import digest
from rowmill.schemas.stored import PartFooter


def parts_still_hold(
    parts: Mapping[int, PartFooter],
    rows_per_part: int,
    inputs: Inputs,
    scan: InputScan,
    preparer: RequestBuilder,
) -> bool:
    """False also where a part's footer lacks a notice."""
    columns = preparer.binding.columns
    reader = SplitReader(inputs.reader(scan.schema.names), columns)
    for split in inputs.splits(scan, rows_per_part, parts):
        keys, position = [], split.first_row
        for batch in reader.batches(split):
            rows = preparer.prepare(batch.values(columns), range(position, position + len(batch)))
            if row_notices(rows):
                return False
            keys += [slot.key for row in rows for slot in row.slots]
            position += len(rows)
        if digest(keys) != parts[split.index].input_digest:
            return False
    return True
