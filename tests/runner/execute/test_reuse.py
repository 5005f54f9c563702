"""Results that hold under other settings, and parts that hold under more input."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import plan_job
from rowmill.runner.audit.dry_run import describe_dry_run, dry_run
from rowmill.runner.audit.verify import verify
from rowmill.schemas import load_job
from tests.support.marks import slow
from tests.support.mill import merged
from tests.support.processes import part_stamps
from tests.support.texts import prompts

ROWS = [f"{index} {text}" for index, text in enumerate(prompts(18, longest=5))]
PARTS = {"output": {"rows_per_part": 4}}
# One token in twelve ends a row.
ENDING = {"temperature": 1, "stop_token_ids": list(range(2, 320, 12))}


def again(mill, source, rows, **settings):
    """Runs after `first`, and holds the plan, the table and `verify` against a run from nothing."""
    where = {"out": "first"} if source == "in place" else {"out": "second", "output": {"reuse_from": "first"}}
    where["hardware"] = {"data_parallel": 1}
    planned = plan_job(mill.job(rows, **merged(settings, where)), overwrite=True)
    run = mill.run(rows, overwrite=True, **merged(settings, where))
    assert (planned["rows_reused"], planned["workers"]) == (run.result.rows_reused, run.result.workers)
    assert run.table == mill.run(rows, **settings).table
    assert verify(str(run.folder), 99, 0, ())["ok"]
    return run.result.rows_computed


@pytest.fixture(params=["in place", pytest.param("reuse_from", marks=pytest.mark.slow)])
def source(request):
    return request.param


@pytest.mark.parametrize(("temperature", "n", "computed"), [(1, 5, 2 * 18), slow(1, 1, 0), slow(0, 5, 0)])
def test_another_number_of_samples(mill, source, temperature, n, computed):
    mill.run(ROWS, "first", sampling={"temperature": temperature, "n": 3}, **PARTS)
    assert again(mill, source, ROWS, sampling={"temperature": temperature, "n": n}, **PARTS) == computed


@pytest.mark.parametrize("limit", [4, 16])
def test_another_limit_computes_only_the_rows_that_it_changes(mill, source, limit):
    first = mill.run(ROWS, "first", sampling=ENDING, **PARTS)
    ends = zip(first["out_token_ids"], first["out_finish_reason"], strict=True)
    changed = sum(reason == "length" or len(tokens) > limit for tokens, reason in ends)
    assert 0 < changed < len(ROWS)
    assert again(mill, source, ROWS, sampling=ENDING | {"max_new_tokens": limit}, **PARTS) == changed


@pytest.mark.slow
def test_another_overflow_computes_only_the_long_rows(mill, source):
    rows = [*ROWS, "flour " * 400]
    assert mill.run(rows, "first", **PARTS).result.rows_failed == 1
    assert again(mill, source, rows, prompt={"overflow": "truncate_left"}, **PARTS) == 1


@pytest.mark.slow
def test_a_limit_that_cuts_the_prompt_elsewhere_is_no_match(mill, source):
    rows, cut = ["flour and " * 200 + "bread"], {"overflow": "truncate_left"}
    stops = {"stop_token_ids": list(range(320))}
    mill.run(rows, "first", prompt=cut, sampling=stops)
    assert again(mill, source, rows, prompt=cut, sampling=stops | {"max_new_tokens": 20}) == 1


def test_another_seed_reuses_nothing(mill, source):
    mill.run(ROWS, "first", sampling=ENDING)
    assert again(mill, source, ROWS, sampling=ENDING | {"seed": 1, "n": 2}) == 2 * 18


def test_level_batch_is_not_given_up_for_reuse_in_place(mill):
    settings = {"hardware": {"batching": "left_pad"}, "out": "first"}
    mill.run(ROWS, sampling={"temperature": 1}, **settings)
    result = mill.run(ROWS, sampling={"temperature": 1, "n": 2}, overwrite=True, **settings).result
    assert (result.rows_reused, result.reproducibility) == (0, "batch")


def test_the_plan_counts_only_the_tokens_that_are_left(mill):
    mill.run(ROWS[:10], "out")
    planned = dry_run(load_job(mill.job(ROWS, "out")))
    assert (planned["rows_reused"], planned["most_new_tokens_left"]) == (10, 8 * 8)
    assert "reused    10 of 18 rows" in describe_dry_run(planned)


def rewritten(mill, change):
    """The numbers of the parts that a run after the change writes."""
    settings = {"input": {"uri": "in"}, **PARTS}
    before = part_stamps(mill.run(out="out", **settings).folder)
    change()
    run = mill.run(out="out", **settings)
    assert run.table == mill.run(**settings).table
    assert verify(str(run.folder), 99, 0, ())["ok"]
    return [int(name[5:10]) for name, stamp in sorted(part_stamps(run.folder).items()) if stamp != before.get(name)]


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("c", ["fresh", "bread", "today"], [4, 5]),
        slow("b", [*ROWS[9:], "fresh"], [4]),
        ("b", ROWS[9:], []),
        slow("a", [*ROWS[:9], "fresh"], [2, 3, 4]),
        slow("b", ["fresh", *ROWS[10:]], [2, 3, 4]),
        slow("c", [{"prompt": "fresh", "note": "a new column"}], [0, 1, 2, 3, 4]),
    ],
    ids=["a new file", "a longer file", "a touched file", "a longer first file", "an edit", "another schema"],
)
def test_only_the_tail_is_rewritten(mill, name, rows, expected):
    (mill.folder / "in").mkdir()
    mill.write_rows(ROWS[:9], "in/a.jsonl")
    mill.write_rows(ROWS[9:], "in/b.jsonl")
    assert rewritten(mill, lambda: mill.write_rows(rows, f"in/{name}.jsonl").touch()) == expected


def test_an_edit_to_a_column_that_only_passes_through_reaches_the_output(mill):
    (mill.folder / "in").mkdir()

    def write(note):
        pq.write_table(pa.table({"prompt": ROWS, "note": [note] * 18}), mill.folder / "in/a.parquet")

    write("old")
    assert rewritten(mill, lambda: write("new")) == [0, 1, 2, 3, 4]
