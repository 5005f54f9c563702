"""The rows of all of a matrix's combinations as one table, with a column for each key."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.column_types import common_type
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.results import Results
from rowmill.runner.output.rows import GradedTable, finished, unfinished
from rowmill.runner.output.status import as_text, label_of
from rowmill.schemas.errors import JobError

# The column of a key whose values have other types is text.
_KEY_TYPES = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
}


def key_columns(combinations: Sequence[dict[str, Any]]) -> dict[str, pa.Array]:
    """By key of a matrix: its value in each of the combinations."""
    return {key: _key_column([values[key] for values in combinations]) for key in combinations[0]}


def _key_column(cells: list[Any]) -> pa.Array:
    if kind := _KEY_TYPES.get(frozenset(type(cell) for cell in cells if cell is not None)):
        try:
            return pa.array(cells, kind)
        except (OverflowError, pa.ArrowInvalid):
            pass  # A seed may not fit into 64 bits with a sign.
    return pa.array([None if cell is None else as_text(cell) for cell in cells], pa.string())


def is_matrix(folder: OutputFolder) -> bool:
    return (overview := folder.overview()) is not None and overview.kind == "matrix"


class MatrixRows:
    """Every combination's graded table, or its last step's. Raises JobError unless all are complete and current."""

    def __init__(self, folder: OutputFolder) -> None:
        overview = folder.overview()
        assert overview is not None
        for member in (member for member in overview.members if member.error):
            raise JobError(
                f"{folder.name} lacks the rows of {label_of(member.name, member.values)}, which failed. "
                "Run its job to the end first, or take that value out of the matrix."
            )
        if not folder.has_current(overview):
            raise unfinished(folder)
        self.combinations: list[Results] = [finished(folder.member(member.name)) for member in overview.members]
        # A grader may hold a process, so none is kept from one combination to the next.
        fields: dict[str, list[pa.Field]] = {}
        for results in self.combinations:
            for field in (*results.schema, *GradedTable(results).added):
                fields.setdefault(field.name, []).append(field)
        self._fields = [_common_field(variants) for variants in fields.values()]
        # By the name of a key's column: the key's value in each combination.
        self.keys: dict[str, pa.Array] = {}
        for name, cells in key_columns([member.values for member in overview.members]).items():
            while name.casefold() in map(str.casefold, fields):
                name = f"matrix.{name}"
            self.keys[name] = cells
        self._schema = pa.schema([*(pa.field(name, cells.type) for name, cells in self.keys.items()), *self._fields])

    def tables(self) -> Iterator[pa.Table]:
        return (table for index in range(len(self.combinations)) for table in self.tables_of(index))

    def tables_of(self, index: int) -> Iterator[pa.Table]:
        """One combination's rows, with the columns of all. Those that it lacks are null."""
        for table in GradedTable(self.combinations[index]).tables():
            keys = [pa.repeat(cells[index], len(table)) for cells in self.keys.values()]
            yield pa.table([*keys, *(_column_as(table, field) for field in self._fields)], schema=self._schema)


def _common_field(variants: list[pa.Field]) -> pa.Field:
    """The field that holds a column of every combination: text, if no other type does."""
    first, kinds = variants[0], list(dict.fromkeys(field.type for field in variants))
    if len(kinds) > 1:  # Two models' vectors may differ in size.
        kinds = [pa.list_(kind.value_type) if pa.types.is_fixed_size_list(kind) else kind for kind in kinds]
    try:
        kind = common_type(kinds)
    except pa.ArrowException:
        kind = pa.string()
    is_same = all(field.equals(first, check_metadata=True) for field in variants)
    return pa.field(first.name, kind, metadata=first.metadata if is_same else None)


def _column_as(table: pa.Table, field: pa.Field) -> pa.Array | pa.ChunkedArray:
    if field.name not in table.column_names:
        return pa.nulls(len(table), field.type)
    column = table[field.name]
    if field.type == pa.string() and pa.types.is_nested(column.type):
        as_json: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False, default=str).encode
        return pa.array([None if cell is None else as_json(cell) for cell in column.to_pylist()], field.type)
    try:
        return column.cast(field.type)
    except pa.ArrowException:
        raise JobError(
            f"The column {field.name!r} is {column.type} in one combination, which {field.type} cannot hold for all. "
            "Export the combinations one by one."
        ) from None
