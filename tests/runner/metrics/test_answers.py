"""Replies and targets are compared by what they mean."""

import pytest
from math_verify import parse, verify

from rowmill.runner import open_output
from rowmill.runner.metrics import maths
from rowmill.schemas import JobError
from tests.support.inference_servers import mock_server, served

SQUAD = {"text": ["Oslo", "in Oslo"], "answer_start": [3, 0]}


def verdicts(mill, pairs, **metric):
    """For pairs of a reply and its target."""

    def echo(_, text):
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}

    rows = [{"prompt": reply, "gold": target} for reply, target in pairs]
    with mock_server(fault=echo) as mock:
        run = mill.run(rows, metrics=[{"name": "m", "target": "gold"} | metric], **served(mock.url))
    return open_output(run.folder).grades()["m_verdict"].to_pylist()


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


def test_a_reply_that_takes_for_ever_to_compare_is_wrong(mill, monkeypatch):
    monkeypatch.setattr(maths, "MAX_SECONDS", 2)
    assert verdicts(mill, [(r"\boxed{9^{9^{9^9}}}", "1"), ("1", "1")], kind="math_match") == [False, True]
