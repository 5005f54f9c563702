import os
import random
import re
import subprocess
import tempfile

import pytest

from rowmill.runner import open_output, verify_output
from rowmill.runner.cli import main
from rowmill.runner.execute.spool import scratch_folder
from rowmill.runner.inputs.sql import session, sql_errors
from rowmill.schemas import JobError
from tests.support.hashing import id_rows
from tests.support.mill import ROWMILL

ROWS = [{"id": 1, "text": "'); drop table input; --"}, {"id": 2, "text": "select * from read_text('rows.jsonl')"}]


def query(mill, sql, rows=ROWS):
    return mill.steps(rows, {"only": {"sql": sql}})


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        *((f"select {call} from input", "other rows each time") for call in (
            "random()", "now()", "current_date", "uuid()", "today()", "ago(interval 1 day)", "age(date '2020-01-01')",
            "CURRENT_TIMESTAMP", "list_transform([1], lambda x: main.random())",
        )),
        ("from input using sample 1", "USING SAMPLE reservoir"),
        ("from 'rows.jsonl'", "reads no file"),
        ("from read_json('rows.jsonl')", "other than the job's tables"),
        ("from query((select max(text) from input))", "other than the job's tables"),
        ("from duckdb_settings()", "other than the job's tables"),
        ("copy input to 'copied.csv'", "only one SELECT"),
        ("from input; from input", "only one SELECT"),
        ("selec 1", "syntax error"),
        ("select text::int from input", "Mend the SQL"),
    ],
)  # fmt: skip
def test_refusals(mill, sql, message):
    with pytest.raises(JobError, match=message):
        query(mill, sql)
    assert not (mill.folder / "out/_SUCCESS").exists()


def test_a_file_cannot_be_reached_under_the_name_of_a_subquery(mill):
    path = mill.write_rows(ROWS)
    with pytest.raises(JobError, match=r"(?i)permission|disabled|does not exist|extension"):
        query(mill, f'select * from "{path}", (with "{path}" as (select 1) select 2)')


def test_cells_stay_text_and_the_order_is_the_querys_own(mill):
    result = query(mill, "with own as (from input) select * from own order by id desc")
    assert result.table().to_pylist() == ROWS[::-1] and verify_output(result.output)["ok"]
    mill.write_rows([ROWS[0], ROWS[1] | {"text": "edited"}])
    assert verify_output(result.output)["problems"] == ["only: row 0 is not what its query gives"]
    assert query(mill, "from input where id > 5").notices.keys() == {"empty_step"}


@pytest.mark.slow
def test_the_size_of_the_parts_changes_neither_sums_nor_order(mill):
    generator = random.Random(0)
    rows = [{"group": generator.randrange(900), "value": generator.lognormvariate(0, 9)} for _ in range(5000)]
    steps = {
        "pairs": {"sql": 'select a."group", a.value * b.value as product from first a join first b using ("group")'},
        "sums": {"sql": 'select "group", sum(product) as total from pairs group by all'},
    }
    tables = []
    for size in (300, 4000):
        result = mill.steps(rows, {"first": {"sql": "from input", "output": {"rows_per_part": size}}} | steps)
        tables.append([step.table() for step in result.steps.values()])
        assert result.steps["sums"].rows_computed
    assert tables[0] == tables[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "first"),
    [([], {"prompt": {"column": "text"}}), ([], {"sql": "from input"}),
     (ROWS, {"python": "mine.py:f", "id_column": "key"})],
    ids=["model", "sql", "python"],
)  # fmt: skip
def test_queries_after_an_empty_step(mill, rows, first):
    mill.write("mine.py", "def f(row): return None")
    steps = {
        "first": first,
        "best": {"sql": "select key, avg(text) as score, max(first.answer[1]) as answer from first group by all"},
        "ask": {"prompt": {"template": "{{ answer }}"}, "input": {"where": "absent > 1"}},
        "counts": {
            "sql": "select count(score) as n, count(*) as rows from (select 1 as key) left join ask using (key)"
        },
    }
    for _ in range(2):
        result = mill.steps(rows, steps)
        assert result.ok and result.table().to_pylist() == [{"n": 0, "rows": 1}]
    assert result.steps["best"].table().column_names == ["key", "score", "answer"]
    assert verify_output(result.output)["ok"]


@pytest.mark.slow
def test_a_full_temporary_folder_is_no_mistake_in_the_sql(mill):
    rows = [{"text": random.Random(at).randbytes(500).hex()} for at in range(2000)]
    command = [*ROWMILL, "run", mill.job(rows, steps={"only": {"sql": "from input"}})]
    done = subprocess.run(["sh", "-c", 'ulimit -f 200; exec "$@"', "sh", *command], capture_output=True, text=True)
    assert done.returncode == 1 and "set TMPDIR" in done.stderr and "Mend the SQL" not in done.stderr


@pytest.mark.slow
def test_the_next_run_clears_the_scratch_folder_of_a_killed_one(mill, monkeypatch):
    (temporary := mill.folder / "tmp").mkdir()
    mill.write("mine.py", "import os\ndef f(row): os.kill(os.getpid(), 9)")
    job = mill.job(ROWS, steps={"only": {"python": "mine.py:f"}})
    assert mill.command("run", job, env=os.environ | {"TMPDIR": str(temporary)}).returncode == -9
    assert len(list(temporary.iterdir())) == 1
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with scratch_folder() as in_use:
        query(mill, "from input")
        assert list(temporary.iterdir()) == [in_use]


@pytest.mark.parametrize(
    ("query", "failed", "notices"),
    [
        ("select a_text from a", 0, {"unmarked_failures": 1}),
        ("select a_text from a where a_error is null", 0, {}),
        ("select a_text, a_error from a", 1, {}),
    ],
)
def test_a_query_over_failed_rows_says_so(mill, capsys, log, query, failed, notices):
    last = mill.steps(["the mill", {"prompt": None}], {"a": {}, "b": {"sql": query}}).steps["b"]
    assert (last.rows_failed, {code: notice["count"] for code, notice in last.notices.items()}) == (failed, notices)
    assert main(["show", last.output, "--errors"]) == 0 and f"{failed} failed rows" in capsys.readouterr().out


def test_status_gives_a_querys_error_until_it_is_mended(hashing_mill, capsys):
    def run(condition):
        hashing_mill.steps(id_rows([1, 2]), {"draft": {}, "kept": {"sql": f"from draft where {condition}"}})

    def printed_status():
        assert main(["status", str(hashing_mill.folder / "out")]) == 0
        return capsys.readouterr().out

    with pytest.raises(JobError):
        run("error('no ' || id)")
    assert re.search(r"its last run failed(?s:.*)step kept\n  state +failed: sql: .*no 1", printed_status())
    with pytest.raises(JobError, match="unfinished: kept failed"):
        open_output(hashing_mill.folder / "out").table()
    run("true")
    assert "failed:" not in printed_status()


def test_sessions_see_no_table_of_another_and_outlive_its_error():
    first, second = session("Asia/Tokyo"), session("Asia/Tokyo")
    first.execute("create temporary table rows as select 1")
    with pytest.raises(JobError, match="rows does not exist"), sql_errors("sql"):
        second.execute("from rows")
    assert first.sql("select *, current_setting('TimeZone') from rows").fetchall() == [(1, "Asia/Tokyo")]
