"""A value that pandas made means to a job what it means to pandas."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from rowmill.runner import run_job
from rowmill.runner.output.export import export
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
    export(str(mill.folder / "out"), str(file := mill.folder / "rows.csv"), None)
    assert pd.read_csv(file)[["M", "f_verdict"]].to_numpy().tolist() == [["2024-03", True], ["1969-12", False]]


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
