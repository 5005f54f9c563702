"""Targets as datasets write them."""

import pytest

from rowmill.runner.cli import main
from rowmill.schemas import JobError, patterns
from tests.support.encoders import saved
from tests.support.texts import prompts

TEXTS, CHOICES = prompts(12, longest=8), ["mill", "river", "stone"]
CHOOSE, ACCURACY = {"kind": "choose", "choices": CHOICES}, {"kind": "accuracy", "target": "t"}


def share(found, right):
    return pytest.approx(sum(a == b for a, b in zip(found, right, strict=False)) / len(right))


def value(run):
    return run.manifest["metrics"][0]["value"]


def test_answers_counted_from_one(mill):
    rows = [{"prompt": text, "t": at % 3 + 1} for at, text in enumerate(TEXTS)]
    run = mill.run(rows, "out", task=CHOOSE, metrics=[ACCURACY])
    assert run.notices == {"unknown_target": 4} and "first_index: 1" in run.result.notices["unknown_target"]["message"]
    run = mill.run(rows, "out", task=CHOOSE, metrics=[ACCURACY | {"first_index": 1}])
    assert (value(run), run.notices) == (share(run["out_choice_index"], [0, 1, 2] * 4), {})


@pytest.mark.parametrize("labels", ["ABC", "123", "CAB"])
def test_choices_that_bring_their_labels(mill, labels):
    rows = [
        {"prompt": text, "c": {"text": CHOICES, "label": list(labels)}, "t": labels[at % 3]}
        for at, text in enumerate(TEXTS[:11])
    ]
    run = mill.run(rows, task={"kind": "choose", "choices_column": "c"}, metrics=[ACCURACY])
    assert value(run) == share(run["out_choice"], (CHOICES * 4)[:11])


def test_unlabelled_rows_are_not_wrong_ones(mill, capsys, log):
    saved(mill.folder / "model", "BertForSequenceClassification", num_labels=2)
    settings = {"model": {"uri": "model"}, "task": {"kind": "classify"}, "metrics": [ACCURACY]}
    run = mill.run([{"prompt": text, "t": at % 2 if at < 5 else -1} for at, text in enumerate(TEXTS)], **settings)
    assert (value(run), run.notices) == (share(run["out_label_index"], [0, 1, 0, 1, 0]), {"unknown_target": 7})
    assert main(["run", str(mill.job([{"prompt": "a", "t": -1}], **settings))]) == 3
    assert any("names no choice or label" in line for line in log)


@pytest.mark.parametrize("target", ["[1, 2]", "[3]", '["a"]'])
def test_a_text_that_looks_like_a_list_is_one_answer(mill, target):
    sampling = {"choices": [target], "max_new_tokens": 12}
    run = mill.run([{"prompt": "a", "t": target}], sampling=sampling, metrics=[{"kind": "exact_match", "target": "t"}])
    assert (value(run), run.notices) == (1, {"list_like_target": 1})


def test_a_pattern_that_does_not_end_costs_no_row(mill, monkeypatch):
    monkeypatch.setattr(patterns, "MOST_SECONDS", 0.05)
    rows, metric = [{"prompt": "a", "t": "a" * 60 + "b"}], {"kind": "exact_match", "target": "t"}
    with pytest.raises(JobError, match="a repeat inside a repeat"):
        mill.run(rows, "out", metrics=[metric | {"regex": "(a|aa)+$"}])
    assert mill.run(rows, "out", metrics=[metric | {"regex": "a+$"}]).result.rows_computed == 0
