"""pandas' types that Parquet lacks. A Period becomes the text that pandas prints: Arrow stores `2024-03` as 650."""

import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.inputs.columns import ORDER, PERIOD, is_text
from rowmill.schemas.errors import JobError, describe

Rows = TypeVar("Rows", pa.Table, pa.RecordBatch)
# An example of each type that pandas registers with Arrow.
_EXAMPLES = {
    "pandas.interval": lambda pandas: pandas.interval_range(0, 1),
    "pandas.period": lambda pandas: pandas.period_range("2000", periods=1),
}
_REGISTRY_LOCK = threading.Lock()


@contextmanager
def unregistered() -> Iterator[None]:
    """Have Arrow read schemas without pandas' types, which fail on an Arrow file that has them as categories."""
    with _REGISTRY_LOCK, ExitStack() as stack:
        for name, example in _EXAMPLES.items():
            with suppress(KeyError):
                pa.unregister_extension_type(name)
                import pandas

                stack.callback(pa.register_extension_type, pa.array(example(pandas)).type)
        yield


def _pandas_setting(field: pa.Field, type_name: str, key: str) -> str | None:
    """A setting of the field's pandas type, if it has that type. Until pandas registers it, only the metadata tells."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if getattr(kind, "extension_name", None) == type_name:
        return getattr(kind, key)
    with suppress(KeyError, TypeError, ValueError):
        if field.metadata[b"ARROW:extension:name"] == type_name.encode():
            return str(json.loads(field.metadata[b"ARROW:extension:metadata"])[key])
    return None


def period_frequency(field: pa.Field) -> str | None:
    """None unless the field holds Periods."""
    return _pandas_setting(field, "pandas.period", "freq")


def text_field(field: pa.Field) -> pa.Field:
    """The field that Periods have as text. Any other is unchanged."""
    frequency = period_frequency(field)
    return pa.field(field.name, pa.string(), metadata={PERIOD: frequency}) if frequency else field


def periods_as_text(array: pa.Array, frequency: str, column: str) -> pa.Array:
    encoded = pc.dictionary_encode(getattr(array, "storage", array))
    with _pandas(column, "Periods") as pandas:
        texts = [str(pandas.Period(ordinal=ordinal, freq=frequency)) for ordinal in encoded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(encoded.indices)


def _intervals_as_text(array: pa.Array, closed: str, column: str) -> pa.Array:
    with _pandas(column, "Intervals") as pandas:
        left, right = (side.to_pandas() for side in getattr(array, "storage", array).flatten())
        return pa.array(map(str, pandas.IntervalIndex.from_arrays(left, right, closed)), pa.string())


@contextmanager
def _pandas(column: str, what: str) -> Iterator[Any]:
    try:
        import pandas

        yield pandas
    except (ImportError, ValueError) as error:
        raise JobError(
            f"input: the column {column!r} holds pandas {what}, which cannot be read here: {describe(error)}. "
            "Install the pandas that wrote the file, or store the column as text, with .astype(str)."
        ) from None


def as_periods(texts: Any, field: pa.Field) -> Any:
    """A pandas Series of Periods, if `field` was read from Periods and its texts all have that frequency."""
    if frequency := (field.metadata or {}).get(PERIOD):
        with suppress(ValueError):
            periods = texts.astype(f"period[{frequency.decode()}]")
            if periods.dropna().astype(str).tolist() == texts.dropna().tolist():
                return periods
    return texts


def has_other_categories(field: pa.Field) -> bool:
    """Whether the field has categories that are not text, which Parquet does not keep."""
    return pa.types.is_dictionary(field.type) and not is_text(field.type)


def with_storable_categories(rows: Rows) -> Rows:
    """Turn categories that are Intervals, as after `pd.cut`, or Periods into text. Note the order of any others."""
    for at, field in enumerate(rows.schema):
        if not has_other_categories(field):
            continue
        column = rows[at].combine_chunks() if isinstance(rows, pa.Table) else rows[at]
        if frequency := period_frequency(field):
            labels = periods_as_text(column.dictionary, frequency, field.name)
        elif closed := _pandas_setting(field, "pandas.interval", "closed"):
            labels = _intervals_as_text(column.dictionary, closed, field.name)
        else:
            values = column.dictionary.drop_null().to_pylist() if field.type.ordered else []
            if not pa.types.is_nested(field.type.value_type) and values != sorted(values):
                rows = rows.set_column(at, field.with_metadata({ORDER: json.dumps(values, default=str)}), column)
            continue
        column = pa.DictionaryArray.from_arrays(column.indices, labels, ordered=field.type.ordered)
        rows = rows.set_column(at, pa.field(field.name, column.type), column)
    return rows
