"""Targets as datasets write them."""

import datasets
import pytest

from rowmill.runner.cli import main
from rowmill.schemas import JobError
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
    for metric in (ACCURACY, ACCURACY | {"first_index": 1}):
        run = mill.run(rows, "out", task=CHOOSE, metrics=[metric])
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
    assert (value(run), run.notices) == (share(run["out_label_index"], [0, 1, 0, 1, 0]), {"no_target": 7})
    assert main(["run", str(mill.job([{"prompt": "a", "t": -1}], **settings))]) == 3
    assert any("have no target" in line for line in log)


@pytest.mark.parametrize("target", ["[1, 2]", "[3]", '["a"]'])
def test_a_text_that_looks_like_a_list_is_one_answer(mill, target):
    sampling = {"choices": [target], "max_new_tokens": 12}
    run = mill.run([{"prompt": "a", "t": target}], sampling=sampling, metrics=[{"kind": "exact_match", "target": "t"}])
    assert (value(run), run.notices) == (1, {"list_like_target": 1})


@pytest.mark.parametrize("choices", [["yes", "no"], ["No", "Yes"], ["false", "true"]])
def test_a_boolean_names_the_choice_that_means_it(mill, choices):
    truths = [at % 3 == 0 for at in range(12)]
    rows = [{"prompt": text, "t": truth} for text, truth in zip(TEXTS, truths, strict=True)]
    run = mill.run(rows, task=CHOOSE | {"choices": choices}, metrics=[ACCURACY])
    assert value(run) == share([each.lower() in ("yes", "true") for each in run["out_choice"]], truths)


def test_a_datasets_class_names_count_and_not_their_numbers(mill):
    features = datasets.Features({"prompt": datasets.Value("string"), "t": datasets.ClassLabel(names=CHOICES[::-1])})
    data = datasets.Dataset.from_dict({"prompt": TEXTS, "t": [0, 0, 0, 1] * 3}, features)
    data.to_parquet(mill.folder / "a.parquet")
    run = mill.run(input={"uri": "a.parquet"}, task=CHOOSE, metrics=[ACCURACY])
    assert value(run) == share(run["out_choice"], features["t"].int2str(list(data["t"])))
    assert value(run) != share(run["out_choice_index"], data["t"])


@pytest.mark.parametrize(
    ("choices", "setting", "places"),
    [
        (CHOICES, {"first_index": 0}, [1, 2]),
        (CHOICES, {"first_index": 1}, [0, 1]),
        (["2", "3", "1"], {"target_is": "text"}, [2, 0]),
    ],
)
def test_targets_with_two_readings_are_asked_about(mill, choices, setting, places):
    rows, task = [{"prompt": text, "t": at % 2 + 1} for at, text in enumerate(TEXTS)], CHOOSE | {"choices": choices}
    with pytest.raises(JobError, match=f"Set .*{next(iter(setting))}"):
        mill.run(rows, "out", task=task, metrics=[ACCURACY])
    run = mill.run(rows, "out", task=task, metrics=[ACCURACY | setting])
    assert (value(run), run.result.rows_computed) == (share(run["out_choice_index"], places * 6), 0)


def test_one_and_zero_may_be_yes_and_no_or_positions(mill):
    rows, task = [{"prompt": text, "t": int(at % 3 == 0)} for at, text in enumerate(TEXTS)], {"choices": ["yes", "no"]}
    with pytest.raises(JobError, match="Set target_is: text or first_index: 0"):
        mill.run(rows, "out", task=CHOOSE | task, metrics=[ACCURACY])
    run = mill.run(rows, "out", task=CHOOSE | task, metrics=[ACCURACY | {"target_is": "text"}])
    assert value(run) == share(run["out_choice"], ["yes", "no", "no"] * 4)


def test_classes_with_other_names_than_the_choices_are_asked_about(mill):
    data = datasets.Dataset.from_dict({"prompt": TEXTS, "t": ["negative", "positive"] * 6}).class_encode_column("t")
    data.to_parquet(mill.folder / "a.parquet")
    with pytest.raises(JobError, match="target_is: index if they have the same order"):
        mill.run(input={"uri": "a.parquet"}, task=CHOOSE | {"choices": ["good", "bad"]}, metrics=[ACCURACY])
