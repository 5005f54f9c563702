"""A folder that an earlier release wrote without a column gains it at its next run, and computes no row again."""

from itertools import cycle, product

import pyarrow as pa
import pytest

from rowmill.runner.audit.verify import verify
from rowmill.runner.cli import main
from rowmill.runner.execute import part_builder
from rowmill.runner.plan import binding, planner
from tests.support.encoders import saved
from tests.support.marks import slow_except
from tests.support.texts import prompts

ROWS = prompts(7, longest=9)
JOBS = {
    "out_choice_probabilities": {"task": {"kind": "choose", "choices": ["a", "the mill"]}},
    "out_token_ids": {"task": {"kind": "score"}, "sampling": {"logprobs": True}},
    "out_logits": {"task": {"kind": "classify"}, "model": {"uri": "model"}},
}


CHANGES = ["none", "a new row", "half finished", "a lost part", "a shard"]


@pytest.mark.parametrize(("column", "change"), slow_except(list(zip(cycle(JOBS), CHANGES)), product(JOBS, CHANGES)))
def test_it_is_derived_or_null(mill, monkeypatch, column, change, log):
    saved(mill.folder / "model", "BertForSequenceClassification")
    job, task_of = JOBS[column] | {"output": {"rows_per_part": 2}}, binding.task_of

    def as_released(job):
        task = task_of(job)
        task.fields = pa.schema([field for field in task.fields if f"out_{field.name}" != column])
        return task

    with monkeypatch.context() as patch:
        patch.setattr(binding, "task_of", as_released)
        for module in (planner, part_builder):
            patch.setattr(module, "RULES_VERSION", 0)
        old = mill.run(ROWS[:6], "out", **job)
    assert column not in old.table.column_names
    assert verify(str(old.folder), 9, 0, [])["problems"] == [] and main(["show", str(old.folder)]) == 0
    rows = ROWS if change == "a new row" else ROWS[:6]
    for name in {"none": [], "a new row": [], "a lost part": ["data/part-00002.parquet"]}.get(
        change, ["data/part-00002.parquet", "_SUCCESS"]
    ):
        (old.folder / name).unlink()
    new, fresh = mill.run(rows, "out", shard=(0, 1) if change == "a shard" else None, **job), mill.run(rows, **job)
    kept = 6 if change in ("none", "a new row") else 4
    assert new.result.rows_reused == kept and new.table.drop(column) == fresh.table.drop(column)
    assert new[column] == ([None] * kept + fresh[column][kept:] if column == "out_logits" else fresh[column])
    assert verify(str(new.folder), 9, 0, [])["problems"] == []
