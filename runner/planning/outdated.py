"""Whether the parts that an earlier release wrote have the keys that today's rules would give."""

from collections.abc import Mapping

from rowmill.runner.inputs.files import Inputs
from rowmill.runner.inputs.places import PlaceReader
from rowmill.runner.inputs.survey import Survey
from rowmill.runner.planning.preparer import Preparer
from rowmill.runner.tasks.base import row_notices
from rowmill.schemas.digests import digest
from rowmill.schemas.stored import PartFooter


def parts_still_hold(
    parts: Mapping[int, PartFooter],
    rows_per_part: int,
    inputs: Inputs,
    survey: Survey,
    preparer: Preparer,
) -> bool:
    """False also where a part's footer lacks a notice."""
    columns = preparer.binding.columns
    reader = PlaceReader(inputs.reader(survey.schema.names), columns)
    for place in inputs.places(survey, rows_per_part, parts):
        keys, position = [], place.first_row
        for batch in reader.batches(place):
            rows = preparer.prepare(batch.values(columns), range(position, position + len(batch)))
            if row_notices(rows):
                return False
            keys += [slot.key for row in rows for slot in row.slots]
            position += len(rows)
        if digest(keys) != parts[place.index].input_digest:
            return False
    return True
