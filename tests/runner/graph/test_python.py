from datetime import date

import pytest

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.schemas import JobError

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
