import pytest

from rowmill.runner import run_job
from rowmill.runner.audit.compare import compare, describe_comparison
from rowmill.schemas import JobError
from tests.support.batch_files import lines
from tests.support.texts import prompts

ROWS = prompts(6)


def compared(*runs):
    return compare([str(run.folder) for run in runs])


def test_rows_without_ids_pair_only_with_their_equals(mill):
    first = mill.run(ROWS)
    (found,) = compared(first, mill.run(ROWS[:0:-1]))["comparisons"]
    assert (found["paired_by"], found["rows_paired"], found["rows_differing"]) == ("equal prompt", 5, 0)
    with pytest.raises(JobError, match="no input row in common"):
        compared(first, mill.run(prompts(6, seed=1)))


def test_a_batch_reply_counts_whole(mill):
    runs = [
        mill.run(lines({"prompt": ["a", second]}), input={"format": "openai_batch"}) for second in ("mill", "river")
    ]
    assert "response" in compared(*runs)["comparisons"][0]["differing_columns"]


def test_long_texts_are_shown_where_they_differ(mill):
    runs = [mill.run(["a"], sampling={"choices": ["x" * 90 + end], "max_new_tokens": 99}) for end in ("rye", "oat")]
    shown = next(line for line in describe_comparison(compared(*runs)).splitlines() if line.startswith("row 0"))
    assert "xrye" in shown and "xoat" in shown


@pytest.mark.slow
def test_the_changed_query_of_an_earlier_step_is_named(mill):
    queries = ["select prompt from input", "select prompt from input where length(prompt) > 9"]
    for out, query in zip("ab", queries, strict=True):
        run_job(mill.job(ROWS, out, steps={"kept": {"sql": query}, "all": {"sql": "from kept"}, "ask": {}}))
    for step in ("", "ask"):
        (found,) = compare([str(mill.folder / out / step) for out in "ab"])["comparisons"]
        assert {key: found["settings"][key] for key in found["settings"] if key.startswith("steps.")} == {
            "steps.kept.sql": queries
        }
