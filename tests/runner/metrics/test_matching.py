"""Replies and targets are compared by what they mean."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from math_verify import parse, verify

from rowmill.runner import open_output
from rowmill.runner.metrics import grade, maths
from rowmill.runner.metrics.estimates import estimate
from rowmill.schemas import Job, JobError, patterns
from tests.support.inference_servers import mock_server, served

SQUAD = {"text": ["Oslo", "in Oslo"], "answer_start": [3, 0]}


def graded(mill, pairs, **metric):
    """Runs a job whose server echoes each prompt, for pairs of a reply and its target."""

    def echo(_, text):
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}

    rows = [{"prompt": reply, "gold": target} for reply, target in pairs]
    with mock_server(fault=echo) as mock:
        return mill.run(rows, metrics=[{"name": "m", "target": "gold"} | metric], **served(mock.url))


def verdicts(mill, pairs, **metric):
    return open_output(graded(mill, pairs, **metric).folder).grades()["m_verdict"].to_pylist()


@pytest.mark.parametrize(
    ("kind", "pairs", "expected"),
    [
        ("exact_match", [("18", 18.0), ("1,000.0", 1000.0), ("0.5", 0.5), ("1.0", 10.0)], [True, True, True, False]),
        ("exact_match", [("true", True), ("Yes.", True), ("no", True), ("1", True)], [True, True, False, False]),
        ("exact_match", [("7", "007"), ("007", "007")], [False, True]),
        ("exact_match", [(each, SQUAD) for each in ("in Oslo", "3")], [True, False]),
        ("exact_match", [(each, "9 * 2 = 18\n#### 1,800") for each in ("1800", "18")], [True, False]),
        ("f1", [("1.0", "10"), ("314", "3.14"), ("-4", "4")], [0, 0, 0]),
        ("f1", [("A", "A"), ("the", "A"), ("the mill", "A mill!")], [1, 0, 1]),
        # Four of the reply's five characters are all of the target's: 2 * 4 / (5 + 4).
        ("f1", [("在北京大学", "北京大学")], [pytest.approx(8 / 9)]),
    ],
)  # fmt: skip
def test_text_metrics(mill, kind, pairs, expected):
    assert verdicts(mill, pairs, kind=kind) == expected


def test_an_object_with_no_known_field_is_asked_about(mill):
    pairs = [("a", {"first": "a", "second": "b"})]
    with pytest.raises(JobError, match=r"target: \w+\.first"):
        verdicts(mill, pairs, kind="exact_match")
    assert verdicts(mill, pairs, kind="exact_match", target="gold.first") == [True]


def test_maths_is_math_verifys_without_its_known_faults(mill):
    usual = [
        (r"So it is \boxed{\frac{1}{2}}.", "0.5"),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}"),
        (r"\boxed{\frac{1}{3}}", r"\frac{1}{4}"),
        ("She has 3, then 1,200 in all.", "1200"),
        ("I cannot say.", "4"),
    ]
    theirs = [verify(parse(f"${target}$"), parse(reply)) for reply, target in usual]
    unequal = [
        (r"\boxed{\frac{1}{2^{98}}}", r"$\frac{1}{2^{99}}$"),
        (r"$\frac{1}{2006!}$", r"$\frac{1}{2004!}$"),
        ("$n=1, 2, 3$", "$n=2, 3, 4$"),
        ("$D = (0, 1.5)$", "$D = (0, 1)$"),
        ("3x + 4y + 14=0", "3*x-1*y+13=0"),
        (r"\boxed{0}", "3*x-1*y+13=0"),
    ]
    marked = [
        ("It is 72.", "48 / 2 = 24, and 48 + 24 = 72 in 2 months.\n#### 72"),
        ("It is 72.", "#### 72\nTaken from page 3"),
        ("It is 0.5.", "1 of 2 parts.\n#### \\frac{1}{2}"),
        ("#### 18\nNext: 5 mills", "18"),
        ("#### Step 1\nIt is 18.", "18"),
    ]
    assert verdicts(mill, [*usual, *unequal, *marked], kind="math_match") == [*theirs, *[False] * 6, *[True] * 5]
    assert theirs == [True, True, False, True, False]


@pytest.mark.slow
def test_a_reply_that_takes_for_ever_to_compare_is_wrong(mill, monkeypatch):
    monkeypatch.setattr(maths, "MAX_SECONDS", 2)
    pairs = [(r"\boxed{9^{9^{9^9}}}", "1"), ("1", "1")]
    groups = graded(mill, pairs, kind="math_match", by="prompt").result.metrics[0]["groups"]
    assert [groups[reply]["value"] for reply, _ in pairs] == [0, 1]


def credit(texts, target, **metric):
    """For one row whose samples are `texts`; None stands for one that failed."""
    sections = {"sampling": {"n": len(texts)}, "metrics": [{"target": "t"} | metric]}
    job = Job(input={"uri": "i"}, model={"uri": "m"}, output={"uri": "o"}, **sections)
    samples = [{"t": target, "out_text": text, "out_error": "x: y" if text is None else None} for text in texts]
    table = SimpleNamespace(
        job=job,
        is_graded_leniently=False,
        input_schema=pa.schema([]),
        column_names=list(samples[0]),
        holds_numbers_as_text=False,
        holds_lists_as_text=lambda column: False,
        rows=lambda columns: [samples],
    )
    return estimate(grade(table, job.metrics)[0].terms).value


@pytest.mark.parametrize(
    ("text", "target", "settings", "expected"),
    [
        (" Paris\n", "Paris", {}, 1),
        ("paris", "Paris", {}, 0),
        ("paris", ["Rome", "Paris"], {"ignore_case": True}, 1),
        ("so #### 1,200 or 5", "3 * 400\n#### 1200", {"regex": r"#### ([\d,]+)", "ignore": ","}, 1),
        ("3 and 18", 18.0, {"regex": r"\d+"}, 0),
        ("3 and 18", 18, {"regex": r"\d+", "match": "last"}, 1),
        ("B", "(7) is B", {"target_regex": r"is (\w)"}, 1),
        ("no number", "18", {"regex": r"\d+"}, 0),
        (None, "18", {}, 0),
        ("18", None, {}, None),
    ],
)
def test_exact_match(text, target, settings, expected):
    assert credit([text], target, kind="exact_match", **settings) == expected


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_answer(k):
    texts = ["a", "b", None, "a", "c", "d"]
    expected = np.mean(["a" in draw for draw in combinations(texts, k)])
    assert credit(texts, "a", kind="pass_at_k", k=k) == pytest.approx(expected)


@pytest.mark.parametrize(("texts", "expected"), [("1 2 2", 0), ("x x x 1", 1), ("1 2 2 1", 1), ("2 1", 0), ("x", 0)])
def test_majority_vote(texts, expected):
    assert credit(texts.split(), "1", kind="majority_vote", regex=r"\d") == expected


def test_a_pattern_that_does_not_end_costs_no_row(mill, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    rows, metric = [{"prompt": "a", "t": "a" * 60 + "b"}], {"kind": "exact_match", "target": "t"}
    with pytest.raises(JobError, match="a repeat inside a repeat"):
        mill.run(rows, "out", metrics=[metric | {"regex": "(a|aa)+$"}])
    assert mill.run(rows, "out", metrics=[metric | {"regex": "a+$"}]).result.rows_computed == 0
