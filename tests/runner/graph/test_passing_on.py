"""What a step without a model only passes on keeps its value, its Arrow type and its name."""

import random
import uuid
from datetime import date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import verify_output
from rowmill.schemas import JobError
from tests.support.marks import slow

LOS_ANGELES = "America/Los_Angeles"
UNITS = ("s", "ms", "us", "ns")
INTEGERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
BYTES = [pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(16)]
SCALARS = [
    *INTEGERS, *TEXTS, *BYTES, pa.null(), pa.bool_(), pa.float16(), pa.float32(), pa.float64(), pa.json_(), pa.uuid(),
    pa.decimal32(7, 2), pa.decimal64(15, 0), pa.decimal128(38, 9), pa.decimal256(30, 4), pa.decimal256(76, 38),
    pa.date32(), pa.date64(), pa.time32("ms"), pa.time64("us"), pa.time64("ns"), *map(pa.duration, UNITS),
    *(pa.timestamp(unit, zone) for unit in UNITS for zone in (None, "UTC", LOS_ANGELES, "+05:30")),
]  # fmt: skip
CONTAINERS = [
    pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda kind: pa.list_(kind, 2),
    lambda kind: pa.map_(pa.string(), kind), lambda kind: pa.struct({"a": kind, "A": pa.int8()}),
]  # fmt: skip


def random_array(kind, count, generator):
    """A fifth of the values are null."""
    mask = [generator.random() < 0.2 for _ in range(count)]
    if pa.types.is_struct(kind):
        children = [random_array(field.type, count, generator) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=pa.array(mask, pa.bool_()))
    if pa.types.is_fixed_size_list(kind):
        items = random_array(kind.value_type, 2 * count, generator)
        return pa.FixedSizeListArray.from_arrays(items, type=kind, mask=pa.array(mask, pa.bool_()))
    if pa.types.is_nested(kind):
        sizes = [0 if is_null else generator.randrange(3) for is_null in mask]
        offsets, mask = [sum(sizes[:row]) for row in range(count + 1)], pa.array(mask, pa.bool_())
        items = random_array(kind.item_type if pa.types.is_map(kind) else kind.value_type, sum(sizes), generator)
        if pa.types.is_map(kind):
            keys = pa.array(map(str, range(len(items))), pa.string())
            return pa.MapArray.from_arrays(offsets, keys, items, mask=mask)
        starts = (offsets[:-1], sizes) if kind.num_buffers == 3 else (offsets,)
        return type(pa.nulls(0, kind)).from_arrays(*starts, items, mask=mask)
    storage = getattr(kind, "storage_type", kind)
    return pa.array([None if is_null else random_value(kind, generator) for is_null in mask], storage).cast(kind)


def random_value(kind, generator):
    if kind in INTEGERS:
        lowest = -(2 ** (kind.bit_width - 1)) if pa.types.is_signed_integer(kind) else 0
        return lowest + generator.choice([0, 2**kind.bit_width - 1, generator.getrandbits(kind.bit_width)])
    if pa.types.is_temporal(kind):
        per_second = 1000 ** UNITS.index(getattr(kind, "unit", "s"))
        if pa.types.is_date(kind):
            return date(2026, 1, 1) + timedelta(generator.randrange(-50_000, 50_000))
        return generator.randrange(
            *(0, 86_400 * per_second) if pa.types.is_time(kind) else (-(10**9), 2 * 10**9 * per_second)
        )
    if pa.types.is_decimal(kind):
        return Decimal(f"{generator.randrange(1 - 10**kind.precision, 10**kind.precision)}e-{kind.scale}")
    if pa.types.is_floating(kind):
        return generator.choice([float("nan"), float("inf"), -0.0, generator.uniform(-9, 9)])
    if kind in (*BYTES, pa.uuid()):
        return generator.randbytes(16)
    if kind in (*TEXTS, pa.json_()):
        return generator.choice(['"é"', '{"b":  1, "a": [2]}', "1.0", '"a text of more than twelve bytes"'])
    return generator.random() < 0.5 if kind == pa.bool_() else None


def run_on(mill, table, step, body="return row"):
    pq.write_table(table, mill.folder / "rows.parquet", row_group_size=7)
    mill.write("mine.py", f"from datetime import *\nimport numpy, pandas, uuid, zoneinfo\ndef f(row):\n    {body}")
    step = {"sql": step} if step else {"python": "mine.py:f"}
    return mill.steps(None, {"only": step}, input={"uri": "rows.parquet"})


def assert_same(actual, expected):
    assert list(actual.schema) == list(expected.schema)
    for name in expected.column_names:
        # Equality sees every nanosecond, but no NaN equals itself. Text sees NaN and -0.0.
        texts = repr(expected[name].to_pylist())
        assert repr(actual[name].to_pylist()) == texts, expected[name].type
        assert "nan" in texts or "dictionary" in str(expected[name].type) or actual[name] == expected[name]


def table_of_every_type(seed):
    generator = random.Random(seed)
    # Arrow cannot write a view inside a struct to Parquet.
    nested = [generator.choice(CONTAINERS[: -1 if "view" in str(kind) else None])(kind) for kind in SCALARS]
    deeper = [wrap(generator.choice(nested)) for wrap in CONTAINERS * 3]
    columns = {f"c{at}": random_array(kind, 20, generator) for at, kind in enumerate([*SCALARS, *nested, *deeper])}
    return pa.table({"id": range(20), "ID": range(20, 40), "Id": ["x"] * 20, "id_1": range(20)} | columns)


@pytest.mark.parametrize("step", ["select * from input", None], ids=["sql", "python"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_columns_of_every_type_come_out_as_they_went_in(mill, step, seed):
    table = table_of_every_type(seed)
    result = run_on(mill, table, step)
    expected = pq.read_table(mill.folder / "rows.parquet")
    assert_same(result.table().select(range(table.num_columns)), expected)
    named = [] if step else [f"steps.only.python={mill.folder}/mine.py:f"]
    assert result.ok and verify_output(result.output, named)["problems"] == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_nearest_and_dedupe_pass_on_columns_of_every_type(mill, seed):
    levels = pd.Categorical(["low", "high"] * 10, ["low", "high"], ordered=True)
    table = table_of_every_type(seed).append_column("level", pa.array(levels))
    vectors = pa.array([None, *([1.0, row] for row in range(19))])
    pq.write_table(table.append_column("v", vectors), mill.folder / "rows.parquet", row_group_size=7)
    steps = {
        "top": {"nearest": {"queries": "input", "corpus": "input", "k": 1, "query_column": "v", "corpus_column": "v"}},
        "unique": {"from": "input", "dedupe": {"column": "v", "threshold": 1}},
    }
    result, names = mill.steps(None, steps, input={"uri": "rows.parquet"}), table.column_names
    expected, top = pq.read_table(mill.folder / "rows.parquet").select(names), result.steps["top"].table()
    assert_same(result.table().select(names), expected)
    assert_same(top.select(names), expected)
    assert_same(top.select([f"top_{name}" for name in names]).rename_columns(names).slice(1), expected.slice(1))


TICKETS = pa.table({
    "id": [1, 2],
    "opened": pd.to_datetime(["2026-03-02 18:30:00.000000001", "2026-07-14 21:05:00.0"]).tz_localize(LOS_ANGELES),
    "took": pa.array([1, 120], pa.duration("s")),
    "level": pd.Categorical(["high", "low"], ["low", "medium", "high"], ordered=True),
    "tags": pa.array([[("a", "b")], []], pa.map_(pa.string(), pa.string())),
})  # fmt: skip


@pytest.mark.parametrize("step", ["select * from input", None], ids=["sql", "python"])
def test_a_later_prompt_sees_the_local_time(mill, step):
    run_on(mill, TICKETS, step)
    prompt = {"template": "{{ opened.strftime('%A %d %B, %H:%M') }}", "chat": False}
    first, second = mill.prompts(None, input={"uri": "out/only"}, prompt=prompt)
    assert first.endswith("Monday 02 March, 18:30") and second.endswith("Tuesday 14 July, 21:05")


@pytest.mark.parametrize(
    ("step", "body"),
    [
        ("select opened as a, t as b, any_value(level) as c, tags as d from (select * rename (took as t) from input "
         "where took > interval 1 minute) group by all", ""),
        (None, "return dict(zip('abcd', list(row.values())[1:])) if row['id'] == 2 else None"),
    ],
    ids=["sql", "python"],
)  # fmt: skip
def test_a_column_keeps_its_type_under_a_new_name(mill, step, body):
    names = "abcd" if step else "abd"
    actual = run_on(mill, TICKETS, step, body).table()
    expected = pq.read_table(mill.folder / "rows.parquet").slice(1).drop_columns("id").rename_columns(list("abcd"))
    assert_same(actual.select(list(names)), expected.select(list(names)))


@pytest.mark.parametrize("step", ["from input order by id", None], ids=["sql", "python"])
def test_ordered_categories_keep_their_order(mill, step):
    assert run_on(mill, TICKETS, step).table()["level"].to_pandas().dtype == TICKETS["level"].to_pandas().dtype


@pytest.mark.parametrize(
    "step", [slow({"sql": "from input"}), slow({"python": "mine.py:f"}), {}], ids=["sql", "python", "model"]
)
def test_a_float_among_lists_of_integers_changes_no_prompt(mill, step):
    rows = [{"ids": [1, 2], "box": {"at": [[3]]}}, {"ids": [0.5, 7], "box": {"at": [[4.5]]}}]
    prompt = {"template": "{{ ids | tojson }} {{ box.at | tojson }}", "chat": False}
    mill.write("mine.py", "def f(row): return row")
    expected = mill.prompts(rows, prompt=prompt)
    assert "[1, 2] [[3]]" in expected[0] and "[0.5, 7]" in expected[1]
    mill.steps(rows, {"first": step or {"prompt": prompt}, "second": {"sql": "select ids, box from first"}})
    assert mill.prompts(None, input={"uri": "out/second"}, prompt=prompt) == expected


def test_what_a_query_computes(mill):
    query = "select max(opened::timestamp) - min(opened::timestamp) as span, upper(first(level)) as level from input"
    table = run_on(mill, TICKETS, query).table()
    assert table == pa.table({"span": [timedelta(days=134, hours=2, minutes=35)], "level": ["HIGH"]})
    with pytest.raises(JobError, match="'long': an interval of months"):
        run_on(mill, TICKETS, "select interval 1 month as long")
    fine = pa.table({"took": pa.array([1001], pa.duration("ns"))})
    assert run_on(mill, fine, "select took > interval 1 second as slow from input").table()["slow"].to_pylist() == [
        False
    ]
    with pytest.raises(JobError, match="'took': DuckDB would drop its last digits"):
        run_on(mill, fine, "from input where took < interval 1 second")
    with pytest.raises(JobError, match="cannot store 'took'"):
        run_on(mill, pa.table({"took": pa.array([2**60], pa.duration("us"))}), "from input order by took")


@pytest.mark.parametrize(
    ("cell", "kind", "values"),
    [
        ("row['opened'] + timedelta(row['id'] - 1)", TICKETS["opened"].type, [1772505000000000001, 1784174700 * 10**9]),
        ("[datetime(2026, 1, 1, tzinfo=zoneinfo.ZoneInfo('Asia/Tokyo'))]", pa.list_(pa.timestamp("us", "Asia/Tokyo")),
         [[datetime(2026, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))]] * 2),
        ("[pandas.NaT, pandas.Timedelta(5)][row['id'] - 1]", pa.duration("ns"), [None, 5]),
        ("numpy.datetime64(row['id'], 'ns')", pa.timestamp("ns"), [1, 2]),
        ("2 ** (62 + row['id']) - 1", pa.uint64(), [2**63 - 1, 2**64 - 1]),
        ("uuid.UUID(int=row['id'])", pa.uuid(), [uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes]),
        ("row['tags'].append(('c', 'd')) or row['tags']", TICKETS["tags"].type,
         [[("a", "b"), ("c", "d")], [("c", "d")]]),
    ],
)  # fmt: skip
def test_what_a_function_computes(mill, cell, kind, values):
    column = run_on(mill, TICKETS, None, f"return {{'tags': {cell}}}").table()["tags"]
    assert (column.type, column.combine_chunks()) == (kind, pa.array(values, kind))


def test_a_date_among_datetimes_cuts_no_time_off(mill):
    with pytest.raises(JobError, match="values for 'at' fit no one type"):
        run_on(mill, TICKETS, None, "return {'at': [date(2026, 1, 1), datetime(2026, 1, 1, 12)][row['id'] - 1]}")
    pd.DataFrame({"at": [date(2026, 1, 1), datetime(2026, 1, 1, 12, 30)]}).to_excel(mill.folder / "a.xlsx", index=False)
    mill.write("mine.py", "def f(row): return row")
    cells = mill.steps(None, {"only": {"python": "mine.py:f"}}, input={"uri": "a.xlsx"}).table()["at"]
    assert str(cells[1]) == "2026-01-01 12:30:00"


def test_a_date_that_python_cannot_hold(mill):
    result = run_on(mill, TICKETS, "select 'infinity'::date as day")
    assert result.table()["day"].cast("int32").to_pylist() == [2**31 - 1] and verify_output(result.output)["ok"]
    far = pa.table({"day": pa.array([2**30, 1], pa.date32())})
    result = run_on(mill, far, None)
    assert (result.table(["day"]), result.errors) == (far, {"bad_value": 1})
