"""Columns keep their values in either format, and a stored value is never dropped or retyped unasked."""

import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import plan_job, run_job
from rowmill.schemas.errors import JobError
from tests.support.lakes import by_id, slow_on_iceberg

MOMENT = datetime(2024, 3, 31, 1, 30, 0, 123456)
# By name: the value and its type.
CELLS = {
    "int8": (-128, pa.int8()),
    "uint8": (255, pa.uint8()),
    "uint32": (2**32 - 1, pa.uint32()),
    "uint64": (2**64 - 1, pa.uint64()),
    "half": (1.5, pa.float16()),
    "flag": (True, pa.bool_()),
    "category": ("a", pa.dictionary(pa.int8(), pa.string())),
    "large": ("é" * 100, pa.large_string()),
    "view": ("a", pa.string_view()),
    "fixed": (b"\0\1", pa.binary(2)),
    "uuid": (uuid.UUID(int=7).bytes, pa.uuid()),
    "json": ("{}", pa.json_()),
    "day": (date(2024, 2, 29), pa.date64()),
    "nanoseconds": (MOMENT, pa.timestamp("ns")),
    "zoned": (MOMENT.replace(tzinfo=UTC), pa.timestamp("us", "Europe/Berlin")),
    "money": (Decimal("1.10"), pa.decimal256(20, 2)),
    "nothing": (None, pa.null()),
    "vector": ([0.5, 2.0], pa.list_(pa.float16(), 2)),
    "empty": ([], pa.list_(pa.null())),
    "nested": ([{"a b": 255, "c": None}], pa.large_list(pa.struct({"a b": pa.uint8(), "c": pa.null()}))),
    "map": ([("a", 1)], pa.map_(pa.string(), pa.uint16())),
    "Ticket No.": (1, pa.int64()),
    'a,"b"; `c` {d}=(e)\n': ("odd", pa.string()),
    "1 größe": ("odd", pa.string()),
}


def model_job(mill, lake, columns):
    """A job whose input has these columns, which a model's stage passes on as they are."""
    size = len(next(iter(columns.values())))
    pq.write_table(pa.table({"id": range(size), "ids": [[7]] * size, **columns}), mill.folder / "rows.parquet")
    return mill.job(None, "out", input={"uri": "rows.parquet", "id_column": "id"}, output={"publish": lake.settings})


def test_each_type_and_name_keeps_its_value(hashing_mill, lake):
    columns = {name: pa.array([value, None], kind) for name, (value, kind) in CELLS.items()}
    run_job(model_job(hashing_mill, lake, columns))
    rows = by_id(lake.table().to_pylist())
    stored = {name: [row[name] for row in rows] for name in CELLS}
    # pyiceberg reads a null list of structs as an empty one.
    stored["nested"] = lake.frame().sort("id").collect()["nested"].to_list()
    assert stored == {name: [value, None] for name, (value, _) in CELLS.items()}
    assert lake.frame().filter(pl.col("id") == 0).select("uint64", "Ticket No.").collect().rows() == [(2**64 - 1, 1)]
    # What is read back compares equal to what was written.
    assert not run_job(model_job(hashing_mill, lake, columns)).published["committed"]


@pytest.mark.slow
def test_a_filter_finds_its_rows_whichever_files_are_skipped(publish, lake, small_files):
    rows = [{"id": at, "text": "é" * at * 3, "score": at / 2, "note": "x" if at > 25 else None} for at in range(30)]
    publish(lake, rows)
    conditions = {
        "id = 10": pl.col("id") == 10,
        f"text = '{'é' * 75}'": pl.col("text") == "é" * 75,
        "score > 13": pl.col("score") > 13,
        "note is null": pl.col("note").is_null(),
    }
    for text, condition in conditions.items():
        expected = pl.DataFrame(rows).filter(condition)["id"].to_list()
        assert sorted(lake.frame().filter(condition).collect()["id"]) == expected
        assert sorted(lake.ids_where(text)) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"wait": [timedelta(1)]}, r"the column 'wait' holds duration\[us\], for which Delta has no type"),
        ({"at": [{"start": time(9)}]}, r"the column 'at.start' holds time64"),
        ({"big": pa.array([1], pa.decimal256(50))}, "the column 'big' holds decimal256"),
        ({"Text": ["a"], "text": ["b"]}, "the columns 'Text' and 'text' have one name"),
    ],
    ids=["duration", "time", "decimal", "case"],
)
def test_an_impossible_column_is_refused_before_any_row(hashing_mill, delta, columns, message):
    for command in (plan_job, run_job):
        with pytest.raises(JobError, match=message):
            command(model_job(hashing_mill, delta, columns))
    assert not hashing_mill.take_prompts()
    assert not (hashing_mill.folder / "out").exists()


@pytest.mark.slow
def test_an_impossible_column_of_the_last_step_is_refused_before_the_first(hashing_mill, delta):
    steps = {"draft": {}, "last": {"sql": "select id, time '09:00' as opens from draft", "id_column": "id"}}
    with pytest.raises(JobError, match="the column 'opens' holds time64"):
        hashing_mill.steps([{"id": 1, "ids": [7]}], steps, output={"publish": delta.settings})
    assert not hashing_mill.take_prompts()


def test_nanoseconds_are_never_cut_off(hashing_mill, delta):
    with pytest.raises(JobError, match=r"the column 'at' cannot be stored as timestamp\[us\]"):
        run_job(model_job(hashing_mill, delta, {"at": pa.array([1001], pa.timestamp("ns"))}))
    assert not delta.exists()


def test_a_column_with_values_is_not_dropped_unasked(hashing_mill, delta):
    run_job(model_job(hashing_mill, delta, {"note": ["x"]}))
    with pytest.raises(JobError, match="has the column 'note' as string, and this job lacks it"):
        run_job(model_job(hashing_mill, delta, {"other": ["x"]}))


@slow_on_iceberg
def test_columns_and_fields_are_added_or_widened_in_the_commit_of_the_rows(hashing_mill, lake):
    before = {"n": pa.array([1], pa.int32()), "later": [None], "tags": [[]], "meta": [{"a": 1}], "gone": [None]}
    after = {"n": [1, 2**40], "later": [None, 2], "tags": [[], [3]], "meta": [{"a": 1, "b": None}, {"a": 2, "b": "x"}]}
    after |= {"new.one": [MOMENT, None]}
    run_job(model_job(hashing_mill, lake, before))
    published = run_job(model_job(hashing_mill, lake, after)).published
    # Delta's first timestamp without a zone needs a commit that raises the protocol.
    commits = 3 if lake.settings["format"] == "delta" else 2
    assert (published["rows_inserted"], published["rows_updated"], lake.commits()) == (1, 1, commits)
    frame = lake.frame().sort("id").collect()
    assert "gone" not in frame.columns
    assert {name: frame[name].to_list() for name in after} == after
    # A column of nulls takes the type that the table has.
    run_job(model_job(hashing_mill, lake, after | {"later": [None, None]}))
    assert (lake.table()["later"].type, lake.table()["later"].null_count) == (pa.int64(), 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 1, "meta": {"a": 1, "b": 2}}, "has the column 'note' as string, and this job lacks it"),
        ({"id": 1, "note": "x", "meta": {"a": 1}}, "has the column 'meta'"),
        (
            {"id": "1", "note": "x", "meta": {"a": 1, "b": 2}},
            "has the column 'id' as int64, and this job has it as str",
        ),
    ],
    ids=["removed", "field removed", "retyped"],
)
@pytest.mark.slow
def test_dropping_or_retyping_stored_values_needs_overwrite(publish, copy_job, lake, row, message):
    publish(lake, [{"id": 1, "note": "x", "meta": {"a": 1, "b": 2}}])
    for command in (plan_job, run_job):
        with pytest.raises(JobError, match=f"{message}.* add --overwrite"):
            command(copy_job(lake, [row]))
    assert publish(lake, [row], overwrite=True)["rows_updated"] == 1
    assert (lake.frame().collect().to_dicts(), lake.commits()) == ([row], 2)
