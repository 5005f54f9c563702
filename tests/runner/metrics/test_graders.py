import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from lm_eval.tasks.tydiqa.utils import f1_score as squad_f1
from sklearn.metrics import f1_score

from rowmill.runner import open_output, verify_output
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.encoders import saved

CHOICES = ["a", "mill wheel", "the"]
ROWS = [{"prompt": f"{'stone ' * (at % 5)}{at}", "gold": at % 3 if at else None} for at in range(30)]
CHOOSE = {"task": {"kind": "choose", "choices": CHOICES}}


def values(run):
    return {metric["name"]: metric["value"] for metric in run.result.metrics}


def test_choices_are_graded_as_scikit_learn_does_and_no_row_is_computed_again(mill):
    mill.run(ROWS, "out", **CHOOSE)
    metrics = [
        {"kind": kind, "target": "gold", "length_normalize": own}
        for kind in ("accuracy", "f1")
        for own in (False, True)
    ]
    run = mill.run(ROWS, "out", metrics=metrics, **CHOOSE)
    normalised = mill.run(task=CHOOSE["task"] | {"length_normalize": True})["out_choice_index"]
    grades, gold = run.result.grades().to_pydict(), run["gold"][1:]
    assert run.result.rows_computed == 0 and normalised != run["out_choice_index"]
    for suffix, chosen in (("", run["out_choice_index"]), ("_norm", normalised)):
        assert values(run)[f"f1{suffix}"] == pytest.approx(f1_score(gold, chosen[1:], average="macro"))
        assert grades[f"accuracy{suffix}_answer"] == [CHOICES[at] for at in chosen]
        assert grades[f"accuracy{suffix}_verdict"] == [None, *(a == b for a, b in zip(gold, chosen[1:], strict=True))]


def test_labels_are_graded_as_scikit_learn_does(mill):
    saved(mill.folder / "model", "DistilBertForSequenceClassification")
    rows = [row | {"gold": at % 2} for at, row in enumerate(ROWS)]
    run = mill.run(
        rows, model={"uri": "./model"}, task={"kind": "classify"}, metrics=[{"kind": "f1", "target": "gold"}]
    )
    assert values(run)["f1"] == pytest.approx(f1_score(run["gold"], run["out_label_index"], average="macro"))


def test_texts_are_graded_as_squad_does_and_can_be_looked_at(mill, capsys, log):
    texts, targets = ["The mill, the wheel!", "water", "a stone wheel"], ["mill wheel", "Stone"]
    metrics = [
        {"kind": "f1", "target": "gold"},
        {"kind": "pass_at_k", "target": "gold", "regex": "(?i)stone", "ignore_case": True},
    ]
    sampling = {"choices": texts, "temperature": 5, "n": 4, "max_new_tokens": 30}
    run = mill.run([row | {"gold": targets} for row in ROWS[:5]], sampling=sampling, metrics=metrics)
    scores = [max(squad_f1(text, target, "en") for target in targets) for text in run["out_text"]]
    assert values(run)["f1"] == pytest.approx(np.mean(scores)) and len(set(scores)) > 1
    assert open_output(run.folder).grades()["f1_verdict"].to_pylist() == pytest.approx(scores)
    right, file = run["out_text"].count(texts[2]), mill.folder / "right.parquet"
    assert (
        main(["export", str(run.folder), str(file), "--where", "pass_at_k_verdict", "--columns", "pass_at_k_answer"])
        == 0
    )
    assert pq.read_table(file).to_pydict() == {"pass_at_k_answer": ["stone"] * right}
    assert main(["show", str(run.folder), "--wrong", "--rows", "99", "--offset", "1"]) == 0
    assert f"{19 - right} wrong rows of 20 rows" in capsys.readouterr().out
    assert main(["show", str(run.folder), "--columns", "out_txt"]) == 2


def test_a_path_leads_into_a_struct_or_json(mill):
    schema = {"type": "object", "properties": {"score": {"enum": [1, 2, 3]}}, "required": ["score"]}
    rows = [row | {"a.b": json.dumps({"c": {"d": at}})} for at, row in enumerate(ROWS[:5])]
    sampling = {"json_schema": schema, "max_new_tokens": 40, "temperature": 3}
    run = mill.run(
        rows, sampling=sampling, metrics=[{"kind": "mean", "column": own} for own in ("out_json.score", "a.b.c.d")]
    )
    assert list(values(run).values()) == [pytest.approx(np.mean([own["score"] for own in run["out_json"]])), 2]
    with pytest.raises(JobError, match="Did you mean 'score'"):
        mill.run(sampling=sampling, metrics=[{"kind": "mean", "column": "out_json.scor"}])


def test_the_users_own_grader(mill):
    source = """
        def grade(row):
            if row["gold"] == 2:
                return None
            return {"first": row["out_choice_index"] == 0, "share": 1 / (row["out_row"] - 4)}
    """
    mill.write("graders.py", source)
    settings = CHOOSE | {"metrics": [{"kind": "python", "function": "graders.py:grade"}], "input": {"keep_columns": []}}
    run = mill.run(ROWS[:7], "out", **settings)
    counted = [0, 1, 3, 6]
    assert values(run) == {
        "grade.first": np.mean([run["out_choice_index"][at] == 0 for at in counted]),
        "grade.share": pytest.approx(np.mean([1 / (at - 4) for at in counted])),
    }
    assert (run.notices, run.result.ok) == ({"grader_failed": 1, "no_grade": 2}, False)
    assert "graders.py, line 4: ZeroDivisionError" in run.result.grades()["grade_error"][4].as_py()
    mill.write("graders.py", "def grade(row): return row['out_row']")
    again = mill.run(ROWS[:7], "out", **settings)
    assert (values(again), again.result.rows_computed) == ({"grade": 3}, 0) and verify_output(run.folder)["ok"]
