"""A row of several requests: `Task.advance` gives the next one."""

from dataclasses import replace

import pytest

from rowmill.backends.types.requests import packed_ids
from rowmill.runner.tasks import TASKS
from rowmill.runner.tasks.generate import GenerateTask

TURNS, NEXT = 3, 9
# Longer than a block of the cache. A row's first token is its name, and no two share a block.
ROWS = [{"ids": [20 + row, *range(30, 70 + row)], "length": 50 if row == 0 else 3 + row} for row in range(4)]
SETTINGS = {
    "prompt": {"tokens_column": "ids"},
    "sampling": {"ignore_eos": True, "logprobs": True, "temperature": 1, "columns": {"max_new_tokens": "length"}},
}


@pytest.fixture
def ended(monkeypatch):
    """Makes `generate` a task of three turns. The list gets the (row, turn) of each turn as it ends."""
    ended, requests, turns = [], {}, {}

    class TurnsTask(GenerateTask):
        has_turns = True

        def prepare(self, values, identity, model):
            work = super().prepare(values, identity, model)
            requests[work.slots[0].key], turns[work.slots[0].key] = work.request, 0
            return work

        def advance(self, slot, result):
            request, turn = requests[slot.key], turns[slot.key]
            ended.append((request.prompt[0] - 20, turn))
            if turn + 1 == TURNS:
                return self.cells(result, slot)
            prompt = packed_ids([*request.prompt, *result.token_ids, NEXT])
            requests[slot.key], turns[slot.key] = replace(request, prompt=prompt), turn + 1
            return requests[slot.key]

    monkeypatch.setitem(TASKS, "generate", TurnsTask)
    return ended


def as_separate_jobs(mill, monkeypatch, **sections):
    """The last turn's run, and the number of tokens that were in the cache when a later turn began."""
    monkeypatch.setitem(TASKS, "generate", GenerateTask)
    rows, cached = ROWS, 0
    for turn in range(TURNS):
        run = mill.run(rows, **SETTINGS, **sections)
        rows = [row | {"ids": [*row["ids"], *new, NEXT]} for row, new in zip(rows, run["out_token_ids"], strict=True)]
        # The last sampled token has not been through the model.
        cached += sum(len(row["ids"]) - 2 for row in rows) if turn + 1 < TURNS else 0
    return run, cached


def bits(run):
    return run.table.select(["out_token_ids", "out_token_logprobs", "out_text"])


@pytest.mark.parametrize("where", ["mill", "spawning_mill"], ids=["in this process", "in a replica"])
def test_turns_give_the_bits_of_separate_jobs_and_wait_for_no_other_row(request, monkeypatch, ended, where):
    run = request.getfixturevalue(where).run(ROWS, **SETTINGS)
    expected, cached = as_separate_jobs(request.getfixturevalue("mill"), monkeypatch)
    assert (bits(run), run.result.reproducibility) == (bits(expected), "row")
    assert sorted(ended) == [(row, turn) for row in range(len(ROWS)) for turn in range(TURNS)]
    assert ended.index((1, 1)) < ended.index((0, 0))
    # Only whole blocks are kept, and those have at most 32 tokens.
    assert cached - 31 * len(ROWS) * (TURNS - 1) <= run.result.counters["prefix_hit_tokens"] <= cached


def test_at_level_batch_a_group_goes_in_lockstep(mill, monkeypatch, ended):
    hardware = {"batching": "left_pad", "max_batch_rows": len(ROWS)}
    run = mill.run(ROWS, hardware=hardware, **SETTINGS)
    assert [turn for _, turn in ended] == [turn for turn in range(TURNS) for _ in ROWS]
    assert (bits(run), run.result.reproducibility) == (
        bits(as_separate_jobs(mill, monkeypatch, hardware=hardware)[0]),
        "batch",
    )
