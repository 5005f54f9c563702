"""Whether the parts that an earlier release wrote are what today's rules would give.

Most corrections change a row's key, so that its old result is simply not found. Those of a model change the
fingerprint. Only a server's replies can be wrong under the same key.
"""

from collections.abc import Mapping

from rowmill.backends.types.route import Route
from rowmill.runner.inputs.files import Inputs
from rowmill.runner.inputs.places import PlaceReader
from rowmill.runner.inputs.survey import Survey
from rowmill.runner.planning.preparer import Preparer
from rowmill.runner.tasks.base import RowWork, row_notices
from rowmill.schemas.digests import digest
from rowmill.schemas.stored import PartFooter


def has_wrong_old_result(row: RowWork, route: Route | None) -> bool:
    if not (route and route.server and row.request):
        return False
    from rowmill.backends.server.corrections import was_asked_wrongly  # Only a job with a server waits for aiohttp.

    return was_asked_wrongly(row.request, route)


def parts_still_hold(
    parts: Mapping[int, PartFooter],
    rows_per_part: int,
    inputs: Inputs,
    survey: Survey,
    preparer: Preparer,
    route: Route | None,
) -> bool:
    """False also where a part's footer lacks a notice. `route` is needed only for a server."""
    columns = preparer.binding.columns
    reader = PlaceReader(inputs.reader(survey.schema.names), columns)
    for place in inputs.places(survey, rows_per_part, parts):
        keys, position = [], place.first_row
        for batch in reader.batches(place):
            rows = preparer.prepare(batch.values(columns), range(position, position + len(batch)))
            if row_notices(rows) or any(has_wrong_old_result(row, route) for row in rows):
                return False
            keys += [slot.key for row in rows for slot in row.slots]
            position += len(rows)
        if digest(keys) != parts[place.index].input_digest:
            return False
    return True
