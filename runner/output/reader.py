"""An output folder, for programs."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.pandas_types import as_periods
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.matrix_rows import MatrixRows, is_matrix
from rowmill.runner.output.rows import GradedTable, finished, matrix_results, narrowed, plain_tables
from rowmill.runner.output.status import read_status
from rowmill.schemas.errors import suggest


class OutputReader:
    """What `open_output` returns. Each call reads the folder anew. A step or a combination is `output[name]`."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder = folder

    def __repr__(self) -> str:
        return f"Output({self._folder.name!r})"

    def __getitem__(self, name: str) -> "OutputReader":
        overview = self._folder.overview()
        if name not in (names := [member.name for member in overview.members] if overview else []):
            raise KeyError(f"{self._folder.name} has no step or combination {name!r}. {suggest(str(name), names)}")
        return OutputReader(self._folder.member(name))

    @property
    def status(self) -> dict[str, Any]:
        """What `rowmill status --json` prints."""
        return read_status(self._folder)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self.status["metrics"]

    def table(self, columns: Sequence[str] = (), where: str | None = None) -> pa.Table:
        """The finished table. For steps it is the last step's, and for a matrix its table of results."""
        of_matrix = matrix_results(self._folder)
        tables = plain_tables(finished(self._folder)) if of_matrix is None else [of_matrix]
        return pa.concat_tables(narrowed(tables, _listed(columns), where))

    def to_pandas(self, columns: Sequence[str] = (), where: str | None = None) -> Any:
        """The table as a pandas frame."""
        return as_pandas(self.table(columns, where))

    def grades(self, columns: Sequence[str] = (), where: str | None = None) -> pa.Table:
        """The table, with `METRIC_answer` and `METRIC_verdict` for each metric that grades rows.

        For a matrix it has every combination's rows, with a column for each key.
        """
        graded = MatrixRows(self._folder) if is_matrix(self._folder) else GradedTable(finished(self._folder))
        return pa.concat_tables(narrowed(graded.tables(), _listed(columns), where))


def as_pandas(table: pa.Table) -> Any:
    """A pandas frame with Periods restored, in which integers and booleans keep their type beside a null."""
    import pandas

    frame = table.to_pandas()
    for field, column in zip(table.schema, table.columns, strict=True):
        if column.null_count and (pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)):
            dtype = str(field.type).replace("uint", "UInt").replace("int", "Int").replace("bool", "boolean")
            frame[field.name] = pandas.array(column.to_pylist(), dtype)
        elif field.metadata:
            frame[field.name] = as_periods(frame[field.name], field)
    return frame


def _listed(columns: Sequence[str] | None) -> Sequence[str]:
    return [columns] if isinstance(columns, str) else columns or ()
