import importlib.util
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from rowmill.schemas.digests import digest

ROWS = [{"id": 1, "text": "a b"}, {"id": 2, "text": ""}, {"id": 3, "text": None}, {"id": 4, "text": "c"}]
SOURCE = """
    from datetime import date
    from pathlib import Path

    CALLS = Path(__file__).with_name("calls")
    CALLS.touch()

    def words(row):
        CALLS.write_text(CALLS.read_text() + str(row["id"]))
        if Path(__file__).with_name(f"stop at {row['id']}").exists():
            raise KeyboardInterrupt
        found = row["text"].split()
        print("looked at", found)
        return [{"id": row["id"], "word": word, "day": date(2026, 1, row["id"])} for word in found]
"""
STEP = {"split": {"python": "mine.py:words", "id_column": ["id", "word"]}}


def take_calls(mill):
    calls = (mill.folder / "calls").read_text()
    (mill.folder / "calls").write_text("")
    return calls


def test_a_failure_is_that_rows_error_and_names_the_line(mill, capsys):
    mill.write("mine.py", SOURCE)
    result = mill.steps(ROWS, STEP | {"go": {"prompt": {"column": "word"}}})
    table = result.steps["split"].table().to_pydict()
    assert (table["id"], table["word"], table["split_row"]) == ([1, 1, 3, 4], ["a", "b", None, "c"], [0, 0, 2, 3])
    assert table["split_error"][2].startswith("python_error: in mine.py, line 11: AttributeError")
    assert table["day"][3] == date(2026, 1, 4) and result.notices["dropped_rows"]["count"] == 1
    assert (result.ok, result.steps["go"].errors, capsys.readouterr().out) == (False, {"upstream": 1}, "")


def test_it_resumes_and_redoes_only_changed_rows(mill):
    mill.write("mine.py", SOURCE)
    stop = mill.write("stop at 4", "")
    with pytest.raises(KeyboardInterrupt):
        mill.steps(ROWS, STEP)
    stop.unlink()
    take_calls(mill)
    whole = mill.steps(ROWS, STEP).table()
    assert take_calls(mill) == "34"
    assert (mill.steps(ROWS, STEP).table(), take_calls(mill)) == (whole, "")
    mill.steps([{"id": 5, "text": "new"}, *ROWS[:2], ROWS[3]], STEP)
    assert take_calls(mill) == "5"
    mill.write("mine.py", SOURCE.replace('"word": word', '"word": word.upper()'))
    assert mill.steps(ROWS[:1], STEP).table()["word"].to_pylist() == ["A", "B"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def words(row:\n", "in mine.py, line 1: SyntaxError"),
        ("import sys\nimport absent", "in mine.py, line 2: ModuleNotFoundError"),
        ("def word(row): pass", "Did you mean 'word'"),
        ("def words(row): return {'id': row['id'], 'word': row['text'] or 5}", "values for 'word' fit no one type"),
        ("def words(row): return {'id': row['id']}", "id_column: the input has no column 'word'"),
        ("def words(row): return row | {'word': 'a', 'split_row': 7}", "'split_row', a column that the step adds"),
    ],
)
def test_mistakes(mill, source, message):
    mill.write("mine.py", source)
    with pytest.raises(JobError, match=message):
        mill.steps(ROWS, STEP)


@pytest.mark.parametrize("returned", ["5", "{'x': object()}", "{'x': '\\ud800'}", "exit(1)"])
def test_what_no_table_can_hold_is_that_rows_error(mill, returned):
    mill.write("mine.py", f"def f(row): return {returned} if row['id'] == 1 else row")
    assert mill.steps(ROWS, {"own": {"python": "mine.py:f"}}).errors == {"python_error": 1}


def test_a_stored_job_never_runs_python(mill, log):
    file, out = mill.write("mine.py", SOURCE + "\n    def grade(row): return len(row['word']) > 1"), mill.folder / "out"
    go = {"prompt": {"column": "word"}, "metrics": [{"kind": "python", "function": "mine.py:grade"}]}
    mill.steps(ROWS[:1], STEP | {"go": go})
    file.write_text(file.read_text().replace("> 1", "> 0").replace(": word", ": word * 2"))
    (mill.folder / "calls").unlink()
    found = verify_output(out)
    assert found["ok"] and "steps.split.python=mine.py:words" in found["unchecked"][0] and len(found["unchecked"]) == 2
    assert open_output(out).grades()["grade_verdict"].to_pylist() == [False, False]
    for arguments in (["show", out, "--wrong"], ["export", out, mill.folder / "x.csv"], ["compare", out, out]):
        assert main(list(map(str, arguments))) == 0
    mill.write("out/go/_rowmill/other.yaml", "extends: ../../../job.yaml")
    for name in ("job.yaml", "other.yaml"):
        with pytest.raises(JobError, match="name it again"):
            run_job(out / "go/_rowmill" / name)
    assert not (mill.folder / "calls").exists()
    named = verify_output(out, [f"steps.split.python={file}:words", f"steps.go.metrics.0.function={file}:grade"])
    assert [problem.split(":")[0] for problem in named["problems"]] == ["split", "go"] and not named["unchecked"]


def values_of(result):
    return result.table()["value"].to_pylist()


@pytest.mark.parametrize(
    ("helper", "source"),
    [
        ("helpers.py", "import helpers\ndef f(row): return {'value': helpers.VALUE}"),
        ("helpers.py", "def f(row):\n    from helpers import VALUE\n    return {'value': VALUE}"),
        ("helpers.py", "import importlib\ndef f(row): return {'value': importlib.import_module('help' + 'ers').VALUE}"),
        ("tools/inner.py", "from tools.outer import VALUE\ndef f(row): return {'value': VALUE}"),
        ("lib/far.py", "import sys\nsys.path.insert(0, __file__[:-7] + 'lib')\n"
         "import far\nf = lambda _: {'value': far.VALUE}"),
    ],
    ids=["at the top", "in the function", "by a computed name", "through a package", "from another folder"],
)  # fmt: skip
def test_an_edited_helper_computes_the_rows_again(mill, helper, source):
    step, path = {"only": {"python": "mine.py:f"}}, list(sys.path)
    mill.write("mine.py", source)
    mill.write("tools/outer.py", "from .inner import VALUE")
    for value in (1, 2):
        mill.write(helper, f"VALUE = {value}")
        assert values_of(mill.steps(ROWS, step)) == [value] * 4
        assert mill.steps(ROWS, step).rows_computed == 0
    assert sys.path == path and not {"helpers", "tools", "far"} & sys.modules.keys()


def test_each_file_gets_the_helper_beside_it(mill, monkeypatch):
    for folder in ("a", "b", "host"):
        mill.write(f"{folder}/helpers.py", f"NAME = {folder!r}")
        mill.write(
            f"{folder}/mine.py",
            "def f(row):\n    import helpers\n    return {'value': row.get('value', '') + helpers.NAME}",
        )
    monkeypatch.syspath_prepend(mill.folder / "host")
    monkeypatch.setitem(sys.modules, "helpers", host := module_of(mill.folder / "host/helpers.py"))
    assert values_of(mill.steps(ROWS[:1], {name: {"python": f"{name}/mine.py:f"} for name in "ab"})) == ["ab"]
    assert sys.modules["helpers"] is host


def module_of(file):
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_an_edited_helper_grades_again(mill):
    mill.write("mine.py", "from helpers import SCORE\ndef grade(row): return SCORE")
    step = {"only": {"sql": "from input", "metrics": [{"kind": "python", "function": "mine.py:grade"}]}}
    for score in (1, 2):
        mill.write("helpers.py", f"SCORE = {score}")
        assert mill.steps(ROWS, step).metrics[0]["value"] == score


def test_calls_that_an_earlier_release_stored_are_reused(mill):
    """That release stored every cell, and a time with its offset but without its zone."""
    source = "import json, numpy\ndef f(row): raise ValueError"
    mill.write("mine.py", source)
    table = pa.table({"n": pa.array([1], pa.int8()), "at": pa.array([0], pa.timestamp("us", "Asia/Tokyo"))})
    pq.write_table(table, mill.folder / "rows.parquet")
    at, took = {"\0type": "datetime", "value": "1970-01-01T09:00:00+09:00"}, {"\0type": "duration", "value": 5}
    key, result = digest(digest(source, "f"), repr(table.to_pylist()[0])), [{"n": 1, "at": at, "took": took}]
    (calls := mill.folder / "out/only/_rowmill/calls").mkdir(parents=True)
    pq.write_table(pa.table({"key": [key], "result": [json.dumps(result).encode()]}), calls / "old.parquet")
    (calls / "damaged.parquet").write_bytes(b"PAR1")
    run = mill.steps(None, {"only": {"python": "mine.py:f"}}, input={"uri": "rows.parquet"})
    assert run.table(["n", "at", "took"]) == table.append_column("took", [[timedelta(microseconds=5)]])
    assert run.rows_reused == 1 and len(list(calls.iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_inside_a_bare_except_stores_no_fallback(mill, number, status):
    mill.write(
        "mine.py",
        f"""
        import os, signal
        def f(row):
            try:
                if row["id"] == 2 and os.path.exists("stop"):
                    signal.raise_signal({int(number)})
                return {{"value": "right"}}
            except:
                return {{"value": "fallback"}}
        """,
    )
    job, stop = mill.job(ROWS, "out", steps={"only": {"python": "mine.py:f"}}), mill.write("stop", "")
    assert mill.command("run", job).returncode == status
    stop.unlink()
    result = run_job(job)
    assert (values_of(result), result.rows_reused) == (["right"] * 4, 1)


def test_keys_that_differ_for_each_row_make_no_column_each(mill):
    rows = [{"id": at} for at in range(3000)]
    mill.write("mine.py", "f = lambda row: {'value': {str(row['id']): 1}}\ng = lambda row: f(row)['value']")
    assert values_of(mill.steps(rows, {"only": {"python": "mine.py:f"}})) == [f'{{"{at}": 1}}' for at in range(3000)]
    with pytest.raises(JobError, match="other keys for each row"):
        mill.steps(rows, {"only": {"python": "mine.py:g"}})


def test_a_column_of_mixed_values_is_text_only_while_it_stays_mixed(mill):
    rows = [{"value": 5}, {"value": "6"}]
    mill.write(
        "mine.py",
        """
        same = lambda row: row
        some = lambda row: row if row["value"] == 5 else None
        cast = lambda row: {"value": int(row["value"])}
        """,
    )
    for name, values in {"same": ["5", "6"], "some": [5], "cast": [5, 6]}.items():
        assert values_of(mill.steps(rows, {"only": {"python": f"mine.py:{name}"}})) == values


def test_verify_does_not_call_a_step_ok_that_it_did_not_run(mill, capsys, log):
    file = mill.write("mine.py", "def f(row): return row")
    out = mill.steps(ROWS, {"first": {"sql": "from input"}, "only": {"python": "mine.py:f"}}).output
    for overrides, verdict in [([], "partly checked"), ([f"steps.only.python={file}:f"], "ok")]:
        assert main(["verify", out, *overrides]) == 0
        lines = [line for line in capsys.readouterr().out.splitlines() if " checked; " in line]
        assert [line.partition(":")[0] for line in lines] == ["ok", verdict, verdict]


def test_combinations_share_the_calls_of_a_step_that_they_agree_on(mill):
    mill.write("mine.py", SOURCE)
    mill.steps(ROWS[:1], STEP | {"pick": {"sql": "select ${params.n}"}}, matrix={"params.n": [1, 2]})
    assert take_calls(mill) == "1"


def test_jobs_in_two_threads_each_get_their_own_helper_and_leave_the_process_as_it_was(hashing_mill):
    source = """
        import time

        def name(row):
            time.sleep(0.02)
            import helper
            return {"name": helper.NAME}
    """

    def run(name):
        job = {"steps": {"only": {"python": f"{hashing_mill.folder / name}/step.py:name"}}}
        return set(run_job(job, data=list("abcdefgh")).table()["name"].to_pylist())

    for name in "xy":
        hashing_mill.write(f"{name}/step.py", source)
        hashing_mill.write(f"{name}/helper.py", f"NAME = {name!r}")
    before = sys.stdout, [*sys.path]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, "xy")) == [{"x"}, {"y"}]
    assert (sys.stdout, sys.path) == before and "helper" not in sys.modules
