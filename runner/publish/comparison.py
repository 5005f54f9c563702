"""Compares an output with a table by digests of their rows, to find the files that can stay."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.sql import sql_errors
from rowmill.runner.publish.target import KEY

# Rows of equal content are numbered, so that each is matched once.
_MATCH = """
create or replace table pairs as
with f as (select *, row_number() over (partition by content order by place) as nth from fresh),
     s as (select *, row_number() over (partition by content order by place) as nth from stored)
select f.place as position, f.id, s.place as file from f full join s using (content, nth)
"""
_COUNTS = """
select count(*), count(*) filter (id in (select id from stored where id is not null))
from pairs where file is null
"""


class Changes(NamedTuple):
    """How a table must change to equal an output."""

    rows_inserted: int
    rows_updated: int
    rows_deleted: int
    # By the number of each file whose rows are all in the output as they are: how many it has.
    intact: dict[int, int]


class Comparison:
    """Two digests for each row of either side: one of its identity, one of its content. They are held by DuckDB."""

    def __init__(self, connection: Any, identity: Sequence[str]) -> None:
        self._connection, self._identity = connection, identity
        self.fresh_rows = self.stored_rows = 0
        # `place` is a position in the output, or the number of a file of the table.
        for side in ("fresh", "stored"):
            self._query(f"create or replace table {side} (place bigint, id uhugeint, content uhugeint)")

    def add_fresh(self, rows: pa.Table) -> None:
        """Add the next rows of the output."""
        self._add("fresh", rows, np.arange(self.fresh_rows, self.fresh_rows + len(rows)), True)
        self.fresh_rows += len(rows)

    def add_stored(self, rows: pa.Table, file: int, is_comparable: bool) -> None:
        """Add rows of the table. Unless they have the output's columns, they equal none of its rows."""
        self._add("stored", rows, np.full(len(rows), file), is_comparable)
        self.stored_rows += len(rows)

    def repeated(self) -> tuple[int, int] | None:
        """The positions of two rows of the output that have one identity."""
        query = "select min(place), max(place) from fresh where id is not null group by id having count(*) > 1"
        return self._query(f"{query} order by 1 limit 1").fetchone()

    def changes(self) -> Changes:
        """Match the two sides. Call it once, when all rows have been added."""
        self._query(_MATCH)
        changed, updated = self._query(_COUNTS).fetchone()
        intact = "select file, count(*) from pairs where file is not null group by 1 having count(*) = count(position)"
        deleted = self.stored_rows + changed - updated - self.fresh_rows
        return Changes(changed - updated, updated, deleted, dict(self._query(intact).fetchall()))

    def positions_outside(self, files: Collection[int]) -> np.ndarray:
        """The positions of the output's rows that these files do not hold, in order."""
        outside = "position is not null and (file is null or file not in (select unnest(?::bigint[])))"
        query = f"select position from pairs where {outside} order by 1"
        return self._query(query, [list(files)]).fetchnumpy()["position"]

    def _add(self, side: str, rows: pa.Table, places: np.ndarray, is_comparable: bool) -> None:
        if not len(rows):
            return
        # Users' names stay out of the SQL.
        names = {name: f"c{index}" for index, name in enumerate(rows.column_names)}
        ids = [names[name] for name in self._identity]
        has_id = " and ".join(f"{name} is not null" for name in ids)
        # As text, an id keeps its digest when its column's type changes.
        identity = _digest([f"{name}::varchar" for name in ids])
        content = _digest(list(names.values())) if is_comparable else "null"
        piece = rows.rename_columns(list(names.values())).append_column("place", pa.array(places))
        self._connection.register("piece", piece)
        self._query(f"insert into {side} select place, case when {has_id} then {identity} end, {content} from piece")
        self._connection.unregister("piece")

    def _query(self, query: str, parameters: Sequence[Any] = ()) -> Any:
        with sql_errors(KEY):
            return self._connection.execute(query, parameters)


def _digest(expressions: list[str]) -> str:
    """SQL for 128 bits that follow from the values. A sort key spells out any value, nested or null, as bytes."""
    arguments = ", ".join(f"{expression}, 'asc nulls last'" for expression in expressions)
    return f"md5_number(create_sort_key({arguments}))"
