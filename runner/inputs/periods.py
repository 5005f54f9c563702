"""Reads pandas' Periods as the text that pandas prints. Arrow stores the month `2024-03` as 650."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.inputs.columns import PERIOD
from rowmill.schemas.errors import JobError, describe


def period_frequency(field: pa.Field) -> str | None:
    """None unless the field holds Periods. Until pandas registers their type, only the field's metadata tells."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return field.type.freq
    with suppress(KeyError, TypeError, ValueError):
        if field.metadata[b"ARROW:extension:name"] == b"pandas.period":
            return str(json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def text_field(field: pa.Field) -> pa.Field:
    """The field that Periods have as text. Any other is unchanged."""
    frequency = period_frequency(field)
    return pa.field(field.name, pa.string(), metadata={PERIOD: frequency}) if frequency else field


def periods_as_text(array: pa.Array, frequency: str, column: str) -> pa.Array:
    encoded = pc.dictionary_encode(getattr(array, "storage", array))
    try:
        from pandas import Period

        texts = [str(Period(ordinal=ordinal, freq=frequency)) for ordinal in encoded.dictionary.to_pylist()]
    except (ImportError, ValueError) as error:
        raise JobError(
            f"input: the column {column!r} holds pandas Periods, which cannot be read here: {describe(error)}. "
            "Install the pandas that wrote the file, or store the column as text, with .astype(str)."
        ) from None
    return pa.array(texts, pa.string()).take(encoded.indices)


def as_periods(texts: Any, field: pa.Field) -> Any:
    """A pandas Series of Periods, if `field` was read from Periods and its texts all have that frequency."""
    if frequency := (field.metadata or {}).get(PERIOD):
        with suppress(ValueError):
            periods = texts.astype(f"period[{frequency.decode()}]")
            if periods.dropna().astype(str).tolist() == texts.dropna().tolist():
                return periods
    return texts


def with_text_categories(table: pa.Table) -> pa.Table:
    """`table` with Intervals and Periods as text where they are categories, as after `pd.cut`. Parquet has neither."""
    for at, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and "extension<pandas." in str(field.type.value_type):
            column = table[at].combine_chunks()
            labels = pa.array(
                map(str, field.type.value_type.to_pandas_dtype().__from_arrow__(column.dictionary)), "str"
            )
            column = pa.DictionaryArray.from_arrays(column.indices, labels, ordered=field.type.ordered)
            table = table.set_column(at, field.name, column)
    return table
