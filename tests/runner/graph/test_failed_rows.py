"""A row that failed in one step stays failed in later ones, unless a step decides otherwise."""

import pytest

from tests.support.marks import slow

ROWS = [{"x": "a", "y": "a"}, {"x": None, "y": "a"}, {"x": "a", "y": None}]
# `a` fails on the second row, and `b` on the third.
A, B = {"prompt": {"column": "x"}}, {"prompt": {"column": "y"}}
BRANCHES = {
    "b": B | {"from": "input"},
    "pairs": {"sql": "select a_row, a_error, b_error from a join b on a_row = b_row"},
}


def run(mill, steps):
    return mill.steps(ROWS, steps, errors={"max_fraction": 0.7}, sampling={"max_new_tokens": 1})


def last_step(**settings):
    return {"last": {"prompt": {"template": "the mill {{ a_row }}"}, "input": settings}}


def codes(result):
    return {
        row["a_row"]: row["last_error"] and row["last_error"].partition(":")[0] for row in result.table().to_pylist()
    }


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (last_step(where="a_finish_reason is not null"), {0: None, 1: "upstream", 2: None}),
        slow(last_step(where="x <> 'columns' and x <> 'data_error'"), {0: None, 1: "upstream", 2: None}),
        slow(last_step(where="a_error is not null"), {1: None}),
        (last_step(error_column=None), {0: None, 1: None, 2: None}),
        ({"all": {"sql": "from a"}} | last_step(), {0: None, 1: "upstream", 2: None}),
        slow({"all": {"sql": "from a"}} | last_step(error_column=None), {0: None, 1: None, 2: None}),
        slow({"all": {"sql": "from a"}} | last_step(where="a_error is not null"), {1: None}),
        slow({"b": B | {"input": {"where": "a_error is not null"}}, "all": {"sql": "from b"}} | last_step(), {1: None}),
        ({"b": B} | last_step(where="a_error is not null and b_row < 9"), {1: None, 2: "upstream"}),
        slow({"b": B} | last_step(where="a_error is null"), {0: None, 2: "upstream"}),
        slow(BRANCHES | last_step(), {0: None, 1: "upstream", 2: "upstream"}),
        (BRANCHES | last_step(where="a_error is null"), {0: None, 2: "upstream"}),
    ],
)
def test_which_rows_the_last_step_asks(mill, steps, expected):
    result = run(mill, {"a": A} | steps)
    assert codes(result) == expected and result.ok


def test_a_filter_leaves_the_failed_rows_in_a_metric(mill):
    mill.write("mine.py", "def grade(row): return True")
    step = last_step(where="a_finish_reason is not null")["last"]
    result = run(mill, {"a": A, "last": step | {"metrics": [{"kind": "python", "function": "mine.py:grade"}]}})
    assert result.metrics[0]["value"] == pytest.approx(2 / 3)


def test_a_query_counts_the_failed_rows_that_it_keeps(mill):
    steps = {
        "a": A,
        "b": B | {"from": "input"},
        "pairs": {
            "sql": "select a_text, a_error, b_error from a join b on a_row = b_row",
            "errors": {"max_fraction": 0},
        },
        "none": {"sql": "from pairs where a_error is null and b_error is null"},
    }
    result = run(mill, steps)
    assert [result.steps[name].errors for name in ("pairs", "none")] == [{"upstream": 2}, {}] and result.ok


def test_a_null_id_from_a_function_is_a_failure_that_counts(mill):
    mill.write("mine.py", "def f(row): return {'id': row['x'] and f'{row}', 'prompt': 'a'}")
    result = mill.steps(ROWS, {"ids": {"python": "mine.py:f", "id_column": "id"}, "ask": {}})
    assert (result.ok, result.errors) == (False, {"null_value": 1})
