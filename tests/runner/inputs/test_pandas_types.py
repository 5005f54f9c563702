"""A value that pandas made means to a job what it means to pandas."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job
from rowmill.runner.api import open_output
from rowmill.runner.inputs.frames import write_frame
from rowmill.runner.output.export import ExportOptions, export
from rowmill.schemas import JobError

PERIODS = pd.DataFrame(
    {freq: pd.PeriodIndex(["2024-03-05", None, "1969-12-31"], freq=freq) for freq in ("M", "D", "W", "Y", "h", "Q-MAR")}
)
MONTHS = ["2024-03", None, "1969-12"]


def through(step, data, **sections):
    return run_job({"steps": {"only": {"sql" if isinstance(step, str) else "python": step}}} | sections, data=data)


@pytest.mark.parametrize("step", ["from input", dict], ids=["sql", "python"])
def test_periods_are_their_text_and_return_to_a_frame_as_periods(step):
    result = through(step, PERIODS)
    for name, column in PERIODS.items():
        assert result.table()[name].to_pylist() == [None if cell is pd.NaT else str(cell) for cell in column]
        assert result.to_pandas()[name].tolist() == column.tolist()


def test_periods_in_prompts_metrics_and_exports(mill):
    PERIODS.dropna().to_parquet(mill.folder / "rows.parquet")
    job = {"input": {"uri": "rows.parquet"}, "prompt": {"template": "Report for {{ M }}", "chat": False}}
    assert mill.prompts(None, **job)[0].endswith("Report for 2024-03")
    mill.write("mine.py", "def f(row): return row['M'] == '2024-03'")
    mill.run(None, "out", metrics=[{"kind": "python", "function": "mine.py:f"}], **job)
    export(str(mill.folder / "out"), str(file := mill.folder / "rows.csv"), ExportOptions())
    assert pd.read_csv(file)[["M", "f_verdict"]].to_numpy().tolist() == [["2024-03", True], ["1969-12", False]]


@pytest.mark.slow
def test_periods_in_a_process_where_arrow_does_not_know_their_type(mill):
    PERIODS.to_parquet(file := mill.folder / "rows.parquet")
    script = f"""if True:
        import json, pyarrow.parquet as pq
        from rowmill.runner import run_job
        assert pq.read_schema({str(file)!r}).field("M").type == "int64"
        job = {{"input": {{"uri": {str(file)!r}}}, "steps": {{"only": {{"python": dict}}}}}}
        print(json.dumps(run_job(job).table()["M"].to_pylist()))
    """
    assert json.loads(subprocess.check_output([sys.executable, "-Pc", script])) == MONTHS


def test_periods_of_several_frequencies_stay_text(mill):
    for freq in "MD":
        PERIODS[freq][:1].to_frame("at").to_parquet(mill.folder / f"{'MD'.index(freq)}.parquet")
    result = through(dict, None, input={"uri": str(mill.folder / "*.parquet")})
    assert result.to_pandas()["at"].tolist() == ["2024-03", "2024-03-05"]


def test_periods_and_intervals_as_categories_and_as_cells():
    bins = pd.cut([1, np.nan, 9], [0, 5, 10, 20])
    frame = pd.DataFrame({"bin": bins, "month": PERIODS["M"].astype("category"), "cell": PERIODS["M"].astype(object)})
    result = through(dict, frame)
    assert result.table()["month"].to_pylist() == result.table()["cell"].to_pylist() == MONTHS
    pd.testing.assert_series_equal(result.to_pandas()["bin"], frame["bin"].cat.rename_categories(str))


@pytest.mark.parametrize("value", ["a", True, pd.Timestamp("2024-03-05"), ["a"], {"a": 1}], ids=repr)
def test_nan_among_other_values_than_numbers_is_null(value):
    result = through(lambda row: {"v": (cell := value if row["n"] else np.nan), "in": [cell]}, {"n": [0, 1]})
    assert result.table().select(["v", "in"]).to_pydict() == {"v": [None, value], "in": [[None], [value]]}


def test_nan_among_numbers_stays_and_a_float_among_texts_is_refused():
    table = through(lambda row: {"v": row["n"] or np.nan, "all": np.nan}, {"n": [0, 1]}).table()
    assert repr(table.select(["v", "all"]).to_pydict()) == "{'v': [nan, 1.0], 'all': [nan, nan]}"
    with pytest.raises(JobError, match="fit no one type"):
        through(lambda row: {"v": [np.nan, 0.5, "a"][row["n"]]}, {"n": [0, 1, 2]})


def test_booleans_beside_a_null_come_back_as_booleans():
    frame = pd.DataFrame({"b": pd.array([True, None, False], "boolean")})
    pd.testing.assert_series_equal(through(dict, frame).to_pandas()["b"], frame["b"])


LEVELS = pd.DataFrame({"n": [0, 1, 2], "lvl": pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"], True)})
RANK = "list_position(['low', 'mid', 'high'], lvl)"


@pytest.mark.parametrize(
    "query",
    [
        "select max(lvl) from input",
        "from input order by LVL desc",
        "from input where input.lvl between 'low' and 'mid'",
        "from input where coalesce(lvl, 'low') > 'low'",
        "from input where case when n > 0 then lvl end > 'low'",
        "from input where (select any_value(lvl) from input) > 'low'",
        "select n, lvl from input order by 2",
        "select * from input order by 2",
        "select lvl, n from input order by all",
        "select arg_max(n, lvl), greatest(1, 2) from input",
        "select rank() over (order by lvl) from input",
        "select list(n order by lvl) from input",
        "select list_sort(list(lvl)) from input",
        "select max(columns(*)) from input",
        "with t as (select lvl as a from input) select min(b) from (select * rename (a as b) from t)",
        "select max(b) from input t(a, b)",
        "with t(a) as (select lvl from input) select max(a) from t",
        "select 'low' as a union all select lvl from input order by a",
        "select lvl from input union all select 'low' order by 1",
    ],
)
def test_sql_refuses_to_order_categories_as_text(query):
    with pytest.raises(JobError, match=f"sql: 'lvl' has ordered categories.*{re.escape(RANK)}"):
        through(query, LEVELS)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (f"select arg_max(lvl, {RANK}) from input", [LEVELS.lvl.max()]),
        (f"select n from input order by {RANK}", LEVELS.sort_values("lvl").n.tolist()),
        ("select max(i), max(j) from input, range(3) r(i), (values (1)) v(j)", [2]),
        ("select max(lvl::varchar) from input", ["mid"]),
        ("select n, lvl from input where lvl in ('low', 'mid') and length(lvl) > 2 order by 1 desc", [2, 1]),
        ("select lvl, count(*) as k, max(n) as m from input group by lvl order by k, m", ["high", "low", "mid"]),
    ],
)
def test_other_uses_of_ordered_categories(query, expected):
    assert through(query, LEVELS).table()[0].to_pylist() == expected


def test_a_condition_on_ordered_categories(mill):
    def kept(where, frame=LEVELS):
        return through(dict, frame, input={"where": where}).table()["n"].to_pylist()

    with pytest.raises(JobError, match=r"input\.where: 'lvl' has ordered categories"):
        kept("lvl >= 'mid'")
    assert kept(f"{RANK} >= 2") == LEVELS.n[LEVELS.lvl >= "mid"].tolist()
    grades = LEVELS.assign(lvl=pd.Categorical(list("CAB"), ordered=True))
    assert kept("lvl >= 'B'", grades) == grades.n[grades.lvl >= "B"].tolist()
    through(dict, LEVELS, output={"uri": mill.folder / "out"})
    with pytest.raises(JobError, match="where: 'lvl' has ordered categories"):
        open_output(mill.folder / "out").table(where="lvl < 'high'")


RANKS = pd.DataFrame({"n": [0, 1, 2], "lvl": pd.Categorical([1, 3, 2], [3, 2, 1], True)})


@pytest.mark.parametrize(
    ("source", "first"),
    [
        ("frame", {"prompt": {"template": "{{ lvl }}"}}),
        ("file", {"sql": "from input"}),
        ("stream", {"python": "mine.py:f"}),
    ],
)
def test_ordered_numbers_keep_their_order_from_step_to_step(mill, source, first):
    mill.write("mine.py", "def f(row): return row")
    write_arrow(RANKS, file := mill.folder / "rows.arrow", source)
    uri = str(write_frame(RANKS, mill.folder) if source == "frame" else file)

    def top(expression):
        steps = {"first": first, "top": {"sql": f"select {expression} from first"}}
        return mill.steps(None, steps, input={"uri": uri}).table()[0].to_pylist()

    with pytest.raises(JobError, match=re.escape(rank := "list_position([3, 2, 1], lvl)")):
        top("max(lvl)")
    assert top(f"arg_max(lvl, {rank})") == [RANKS.lvl.max()] == [1]
    assert top("max(lvl::double)") == [3]
    with pytest.raises(JobError, match="where: 'lvl' has ordered categories"):
        open_output(mill.folder / "out/first").table(where="lvl > 1")


def test_numbers_in_their_own_order_and_dates_in_another():
    rising = {"lvl": pd.Categorical([1, 10, 2], ordered=True)}
    assert through("select max(lvl) from input", rising).table()[0].to_pylist() == [10]
    days = pd.to_datetime(["2024-02-01", "2024-01-01"])
    frame = pd.DataFrame({"n": [0, 1], "day": pd.Categorical(days, days, True)})
    with pytest.raises(JobError, match="'day' has ordered categories") as refusal:
        through("select max(day) from input", frame)
    rank = re.search(r"list_position\(.*?, day\)", str(refusal.value))[0]
    assert through(f"select arg_max(n, {rank}) from input", frame).table()[0].to_pylist() == [1]


def write_arrow(frame, path, kind):
    table = pa.Table.from_pandas(frame)
    with (pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file)(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


@pytest.mark.slow
def test_bins_in_arrow_files_are_their_text_with_or_without_pandas_loaded(mill):
    frame = pd.DataFrame({"bin": pd.cut([1, np.nan, 9], [0, 5.5, 10]), "month": PERIODS["M"].astype("category")})
    frame.to_feather(mill.folder / "a.feather")
    write_arrow(frame, mill.folder / "b.feather", "stream")
    job = {"input": {"uri": str(mill.folder / "*.feather")}, "steps": {"only": {"sql": "from input"}}}
    expected = {"bin": ["(0.0, 5.5]", None, "(5.5, 10.0]"] * 2, "month": MONTHS * 2}
    assert run_job(job).table().to_pydict() == expected
    PERIODS.to_parquet(mill.folder / "periods.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(mill.folder / "periods.parquet"), PERIODS)
    assert pq.read_schema(mill.folder / "periods.parquet").field("M").type.extension_name == "pandas.period"
    script = f"import json; from rowmill.runner import run_job; print(json.dumps(run_job({job}).table().to_pydict()))"
    assert json.loads(subprocess.check_output([sys.executable, "-Pc", script])) == expected


def moments(zone):
    times = pd.to_datetime(["2024-03-30 23:30", "2024-03-31 00:30", "2024-03-31 23:30", "2024-04-01 00:30"])
    frame = pd.DataFrame({"n": range(4), "ts": times.tz_localize(zone)})
    return frame.assign(t=frame.ts.dt.tz_convert("Asia/Tokyo"))


@pytest.mark.parametrize("zone", ["Europe/Berlin", "+05:30", "-03:00"])
def test_times_are_read_in_their_columns_zone(zone):
    frame = moments(zone)
    kept = through(dict, frame, input={"where": "ts >= '2024-03-31' and ts < '2024-04-01'"}).table()["n"]
    assert kept.to_pylist() == frame.n[(frame.ts >= "2024-03-31") & (frame.ts < "2024-04-01")].tolist() == [1, 2]
    table = through("select t, ts::date as day, date_trunc('day', ts) as start from input", frame).table()
    assert table["day"].to_pylist() == frame.ts.dt.date.tolist()
    assert list(map(str, table["start"].to_pylist())) == list(map(str, frame.ts.dt.floor("D")))
    assert table["t"].type.tz == "Asia/Tokyo"


def test_several_zones_or_none_mean_utc():
    frame = moments("Europe/Berlin")
    hours = through("select hour(ts) as h from input where t = ts", frame).table()["h"]
    assert hours.to_pylist() == frame.ts.dt.tz_convert("UTC").dt.hour.tolist()
    assert through("select hour(to_timestamp(n)) from input", frame[["n", "ts"]]).table()[0].to_pylist() == [0] * 4
