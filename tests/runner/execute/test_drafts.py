"""Speculation on the CPU engine: drafts save steps and change no bit."""

import random

import pytest

from rowmill.runner import run_job
from tests.support.drafts import damaged_drafts
from tests.support.marks import slow, slow_except
from tests.support.mill import read_output
from tests.support.models import DECODERS
from tests.support.processes import has_ended, part_stamps, running, wait_until
from tests.support.texts import prompts

ROWS = [{"id": f"r{index}", "prompt": text} for index, text in enumerate(prompts(3))]
LONG = {"max_new_tokens": 40, "ignore_eos": True, "logprobs": True}
WITHOUT = {"speculation": False}
# It changes the fingerprint, and no token.
OTHER = {"logprobs": False}


def counts(run):
    found = run.result.counters
    return found.get("drafted_tokens", 0), found.get("drafted_tokens_accepted", 0), found["steps"]


@pytest.mark.parametrize(
    "sampling",
    [
        slow({}),
        {"temperature": 1, "top_p": 0.9, "n": 2},
        slow(
            {
                "temperature": 1,
                "repetition_penalty": 1.3,
                "frequency_penalty": 0.5,
                "logit_bias": {7: 3},
                "top_logprobs": 2,
            }
        ),
        slow({"temperature": 1, "regex": "((the|a) (mill|river)s? ){3,9}", "ignore_eos": False}),
        {"temperature": 1, "stop": [" the", "er"], "ignore_eos": False},
        {"temperature": 1, "reasoning": {"start": "", "end": " the mill", "budget": 9}, "regex": "(a mill ){2,5}"}
        | {"ignore_eos": False},
    ],
    ids=["greedy", "sampled", "penalties", "constraint", "stops", "thought"],
)
def test_good_damaged_random_and_no_drafts_give_the_same_table(mill, monkeypatch, sampling):
    own, found = LONG | sampling, {}
    plain = mill.run(ROWS, sampling=own, hardware=WITHOUT)
    mill.run(ROWS, "earlier", sampling=own | OTHER)
    for share in (0, 0.15, 1):
        with damaged_drafts(monkeypatch, share):
            run = mill.run(ROWS, sampling=own, output={"reuse_from": "earlier"})
        assert run.table == plain.table and not run.result.rows_reused
        found[share] = counts(run)
    assert counts(plain)[0] == 0 and found[0][2] < 0.6 * counts(plain)[2]
    assert 0 < found[0.15][1] < found[0.15][0]
    assert found[1][0] - found[1][1] < 2 * plain.result.counters["tokens_generated"], "it did not back off"


@pytest.mark.slow
@pytest.mark.parametrize("family", slow_except(["llama", "gemma4_text", "qwen3_next"], DECODERS))
def test_each_architecture(mill, zoo, family):
    """A random model that takes its likeliest token soon repeats itself, so its own text is a good draft."""
    settings = {"model": {"uri": str(zoo.folder(family))}, "sampling": LONG | {"logit_bias": {7: 30, 8: 30}}}
    plain, drafted = (mill.run(ROWS, hardware=each, **settings) for each in (WITHOUT, {}))
    assert plain.table == drafted.table
    assert bool(counts(drafted)[1]) != ("qwen3_5" in family or "next" in family), "only recurrent models go without"


def test_a_full_step_takes_no_drafts(mill):
    rows, sampling = [f"{row} mill" for row in range(32)], LONG | {"logit_bias": {7: 99}}
    assert counts(mill.run(rows, sampling=sampling))[0] == 0 < counts(mill.run(rows[:2], sampling=sampling))[1]


@pytest.mark.parametrize("has_ids", [False, True])
def test_overwrite_drafts_from_the_same_row(mill, has_ids):
    """By its id wherever it has moved to, and else by its position."""
    settings = {"input": {"id_column": ["id"] * has_ids}, "output": {"rows_per_part": 1}}
    first = mill.run(ROWS, "out", sampling=LONG | {"temperature": 1} | OTHER, **settings)
    again = mill.run(ROWS[::-1] if has_ids else ROWS, "out", True, sampling=LONG | {"temperature": 1}, **settings)
    assert sorted(again["out_token_ids"]) == sorted(first["out_token_ids"]) and again.result.rows_computed == 3
    assert counts(again)[1] > (80 if not has_ids else 25)


def test_a_higher_limit_drafts_what_was_cut_off(mill):
    sampling = LONG | {"temperature": 1}
    mill.run(ROWS, "out", sampling=sampling)
    longer = mill.run(ROWS, "out", True, sampling=sampling | {"max_new_tokens": 44})
    assert longer.table == mill.run(ROWS, sampling=sampling | {"max_new_tokens": 44}, hardware=WITHOUT).table
    assert counts(longer)[1] > 80


def test_a_damaged_part_or_another_task_costs_only_the_drafts(mill, log):
    expected = mill.run(ROWS, sampling=LONG).table
    earlier = mill.run(ROWS, "earlier", sampling=LONG | OTHER, output={"rows_per_part": 1})
    mill.run(ROWS, "scores", task={"kind": "score"})
    first, second, _ = sorted((earlier.folder / "data").iterdir())
    first.write_bytes(b"no Parquet")
    data = second.read_bytes()
    second.write_bytes(data[:4] + random.Random(0).randbytes(600) + data[604:])
    assert mill.run(ROWS, sampling=LONG, output={"reuse_from": ["scores", "earlier"]}).table == expected
    assert sum("serve only as drafts" in line for line in log) == 1


@pytest.mark.slow
def test_kill_9_while_drafting(mill):
    rows, sampling = prompts(36), LONG | {"max_new_tokens": 200, "temperature": 1}
    settings = {"hardware": {"max_batch_rows": 2}, "output": {"rows_per_part": 4}}
    expected = mill.run(rows, sampling=sampling, hardware=WITHOUT).table
    mill.run(rows, "out", sampling=sampling | OTHER, output=settings["output"])
    job, out = mill.job(rows, "out", sampling=sampling, **settings), mill.folder / "out"
    before = part_stamps(out)
    with running(job, "--overwrite") as process:
        wait_until(lambda: part_stamps(out).items() - before.items())
        children = process.children()
        process.kill()
    wait_until(lambda: all(map(has_ended, children)), seconds=20)
    resumed = run_job(job)
    assert resumed.rows_reused and resumed.counters["drafted_tokens_accepted"] > 100 * resumed.rows_computed
    assert read_output(out) == expected


@pytest.mark.slow
def test_a_row_that_ends_on_a_rejected_draft_leaves_no_wrong_keys_in_the_cache(mill, monkeypatch):
    rows = [{"ids": [100 + row, 5, 6]} for row in range(48)]
    sampling = {"max_new_tokens": 12, "stop_token_ids": list(range(0, 320, 6))}
    settings = {"prompt": {"tokens_column": "ids"}, "hardware": {"max_batch_rows": 1}}
    first = mill.run(rows, sampling=sampling | {"stop_token_ids": []}, **settings)
    ended = mill.run(rows, sampling=sampling, **settings)
    rows += [{"ids": [*row["ids"], *new, 7]} for row, new in zip(rows, ended["out_token_ids"], strict=True)]
    expected = mill.run(rows, sampling=sampling, **settings | {"hardware": {"speculation": False}})
    with damaged_drafts(monkeypatch, 0.3):
        run = mill.run(rows, sampling=sampling, output={"reuse_from": str(first.folder)}, **settings)
    assert run.result.counters["prefix_hit_tokens"] > 0 < run.result.counters["drafted_tokens_accepted"]
    assert run.table == expected.table
