import pandas as pd
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job, verify_output
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.audit.tryout import try_rows
from rowmill.runner.graph import table_stage
from rowmill.schemas import JobError, load_job

MILL = "A water mill borrows a little of a river's fall and turns it into work, with a weir and a wheel"
TEXTS = [MILL, "Bread needs time.", f"{MILL} too", None, "bread needs  time", None, "", ""]
ROWS = [{"id": f"r{at}", "text": text} for at, text in enumerate(TEXTS)]
STEPS = {"unique": {"dedupe": {}}}


def dropped(mill):
    return pq.read_table(mill.folder / "out/unique/_rowmill/dropped.parquet").to_pylist()


def test_the_first_of_each_group_stays_and_the_others_are_listed(mill):
    result = mill.steps(ROWS, STEPS, input={"id_column": "id"}, output={"rows_per_part": 2})
    assert result.table().to_pylist() == [ROWS[at] | {"unique_row": at, "unique_error": None} for at in (0, 1, 3, 5, 6)]
    assert dropped(mill) == [
        {"id": f"r{at}", "unique_row": at, "kept_id": f"r{kept}", "kept_unique_row": kept, "unique_similarity": value}
        for at, kept, value in [(2, 0, 20 / 21), (4, 1, 1), (7, 6, 1)]
    ]
    notices = result.steps["unique"].notices
    assert {code: notice["count"] for code, notice in notices.items()} == {"repeated_rows": 3, "uncompared_rows": 2}


def test_dropped_rows_name_their_files_without_an_id_column(mill):
    rows = [{"audio": name, "page": 7, "image": {"width": 1}, "text": "a"} for name in ("a.wav", "b.wav")]
    mill.steps(rows, STEPS, input={"keep_columns": ["text"]})
    own, kept = {"audio": "b.wav", "page": 7, "unique_row": 1}, {"kept_audio": "a.wav", "kept_page": 7}
    assert dropped(mill) == [own | kept | {"kept_unique_row": 0, "unique_similarity": 1}]


def test_invisible_characters_do_not_part_a_word(mill):
    copies = [f"{mark}data struc{mark}tures{mark}" for mark in "\x02\xad\u200b\u200d\u2060\ufeff\ufe0f"]
    texts = [copies[0], "\xad", "data struc tures", "\x02", "data structures", *copies[1:]]
    result = mill.steps([{"text": text} for text in texts], {"unique": {"dedupe": {"threshold": 1}}})
    assert result.table()["text"].to_pylist() == texts[:4]


def test_without_a_column_called_text_the_only_texts_are_compared(mill):
    job = {"steps": {"unique": {"dedupe": {}}}}
    assert run_job(job, data=["a b c", "a b c"]).table()["prompt"].to_pylist() == ["a b c"]
    rows = [{"id": name, "path": name, "body": "a"} for name in "ab"]
    assert mill.steps(rows, STEPS, input={"id_column": "id"}).rows == 1
    assert verify_output(mill.folder / "out")["ok"]
    for data in (rows, [{"name": "a", "v": [1.0]}]):
        with pytest.raises(JobError, match=r"dedupe\.column: the input has no column 'text'"):
            run_job(job, data=data)


@pytest.mark.parametrize(
    ("step", "shared", "message"),
    [
        ({"dedup": {"column": "text"}}, {}, r"steps\.u\.dedup: unknown key\. Did you mean 'dedupe'\?$"),
        ({"filter": "a"}, {}, "unknown key. Choose from 'sql', 'python', 'nearest', 'dedupe', 'from', "),
        ({"dedupe": None}, {}, r"steps\.u\.dedupe: it is empty\. Write dedupe: {}"),
        ({"dedupe": None}, {"model": {"uri": "org/model"}}, "it is empty"),
        ({"sql": None}, {}, "sql: it is empty"),
    ],
)
def test_a_misspelt_or_empty_kind_of_step_is_named(step, shared, message):
    with pytest.raises(JobError, match=message):
        load_job({"input": {"uri": "a.csv"}, "output": {"uri": "out"}, "steps": {"u": step}} | shared)


def test_vectors_go_by_their_cosine_and_a_frame_keeps_its_index(mill):
    vectors = [[1.0, 0.0], [0.0, 0.0], [7.0, 1.0], [0.0, 0.0], [1.0, 1.0], None, [3.0, 0.0]]
    frame = pd.DataFrame({"v": vectors}, index=list("abcdefg"))
    for threshold, kept in ((0.9, "abdef"), (1, "abcdef")):
        job = {"steps": {"unique": {"dedupe": {"column": "v", "threshold": threshold}}}}
        assert "".join(run_job(job, data=frame).to_pandas().index) == kept


def test_failed_rows_and_bad_lines_pass_through_and_displace_no_row(mill):
    mill.write("check.py", "def check(row):\n    assert row['id'] != 'r0'\n    return row")
    steps = {"checked": {"python": "check.py:check"}, "unique": {"dedupe": {}, "input": {"where": "id != 'r1'"}}}
    result = mill.steps(ROWS[:5], steps, errors={"max_fraction": 0.2})
    assert result.table()["unique_row"].to_pylist() == [0, 2, 3, 4]
    assert (result.ok, result.steps["unique"].errors) == (True, {"upstream": 1})
    mill.write("lines.jsonl", '{"text": "a"}\n{"text"\n{"text"\n{"text": "a"}\n')
    result = run_job(mill.job(steps=STEPS, input={"uri": "lines.jsonl"}))
    assert (result.ok, result.rows, result.rows_failed) == (False, 3, 2)


def test_the_list_of_dropped_rows_is_part_of_the_result(mill, monkeypatch):
    job, file = load_job(mill.job(ROWS, "out", steps=STEPS)), mill.folder / "out/unique/_rowmill/dropped.parquet"
    assert dry_run(job)["steps"]["unique"]["columns"] == run_job(job).table().column_names
    expected = dropped(mill)
    assert run_job(job).rows_computed == 0 and verify_output(mill.folder / "out")["ok"]
    for damage in (file.unlink, lambda: file.write_bytes(b"other")):
        damage()
        assert "dropped.parquet" in verify_output(mill.folder / "out")["problems"][0]
        assert (run_job(job).rows_computed, dropped(mill)) == (5, expected)

    # A run that ends between its last part and its commit leaves the list of the run before.
    stricter = load_job(mill.job(ROWS, "out", steps={"unique": {"dedupe": {"threshold": 1}}}))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(table_stage, "commit", lambda *_: 1 / 0)
        run_job(stricter)
    assert (run_job(stricter).rows, dropped(mill)) == (6, expected[1:])
    (tried,) = try_rows(job, None, 3)
    assert (tried.result.rows, dropped(mill)) == (2, expected[1:])

    mill.steps(ROWS, {"unique": {"sql": "from input"}})
    assert not file.exists()


def test_a_later_model_computes_only_what_a_new_threshold_lets_through(hashing_mill):
    def computed(threshold):
        steps = {"unique": {"dedupe": {"threshold": threshold}}, "said": {"prompt": {"tokens_column": "tokens"}}}
        rows = [row | {"tokens": [at + 1]} for at, row in enumerate(ROWS)]
        return hashing_mill.steps(rows, steps, input={"id_column": "id"}).steps["said"].rows_computed

    assert [computed(0.8), computed(1)] == [5, 1]


@pytest.mark.parametrize("rows", [[], [{"text": None}], [{"TEXT": "a"}]])
def test_no_row_or_no_text(mill, rows):
    assert (mill.steps(rows, STEPS).rows, dropped(mill)) == (len(rows), [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"column": "txt"}, "dedupe.column: the input has no column 'txt'. Did you mean 'text'"),
        ({"column": "count"}, "dedupe.column: 'count' holds int64"),
        ({"column": "v", "ngram": 2}, "dedupe.ngram: it applies to texts"),
        ({"column": "v"}, "dedupe.column: 'v' holds vectors of 1 and of 2 numbers"),
        ({"threshold": 80}, "dedupe.threshold: it should be less than or equal to 1"),
        ({"threshold": 0}, "dedupe.threshold: it should be greater than or equal to 0.05"),
        ({"treshold": 1}, "dedupe.treshold: unknown key. Did you mean 'threshold'"),
    ],
)
def test_refusals(mill, settings, message):
    rows = [{"text": "a", "count": 1, "v": [1.0]}, {"text": "b", "count": 2, "v": [1.0, 2.0]}]
    with pytest.raises(JobError, match=message):
        mill.steps(rows, {"unique": {"dedupe": settings}})
