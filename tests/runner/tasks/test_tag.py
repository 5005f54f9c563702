"""Entities, against transformers' pipeline."""

import pytest
from transformers import pipeline

from rowmill.runner.audit.verify import verify
from rowmill.runner.tasks.tag import TaggedToken, entities_of, merge_subwords
from rowmill.schemas import JobError
from tests.support.encoders import saved
from tests.support.texts import prompts

NER, TAG, MODEL = "dslim/bert-base-NER", {"kind": "tag"}, {"uri": "model"}
LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
TEXTS = ["Wolfgang Schäuble flew from Reykjavik to São Paulo.", "  😀 Ada Lovelace joined Acme Corporation", "no one"]


def assert_equal(found, expected):
    assert [(e["label"], e["start"], e["end"]) for e in found] == [
        (e["entity_group"], e["start"], e["end"]) for e in expected
    ]
    assert [e["score"] for e in found] == pytest.approx([e["score"] for e in expected], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", ["first", "simple"])
def test_a_real_model(mill, aggregation):
    run = mill.run(TEXTS, model={"uri": NER}, task=TAG | {"aggregation": aggregation})
    theirs = pipeline("token-classification", NER, aggregation_strategy=aggregation)
    for text, found in zip(TEXTS, run["out_entities"], strict=True):
        assert_equal(found, theirs(text))
        assert all(each["text"] == text[each["start"] : each["end"]] for each in found)
    assert run["out_entities"][1][0]["label"] == "PER" and run["out_entities"][2] == []


@pytest.mark.slow
def test_a_text_longer_than_the_context_has_each_entity_once(mill):
    text = "Angela Merkel visited New York in the spring. " * 130
    (found,) = mill.run([text], model={"uri": NER}, task=TAG)["out_entities"]
    # Late in a window this model is unsure of labels and of where a name ends, but it finds every word.
    assert [word for each in found for word in each["text"].split()] == ["Angela", "Merkel", "New", "York"] * 130
    assert found[-1]["end"] == text.rindex("York") + 4


@pytest.mark.parametrize(("family", "batching"), [("Bert", "packed"), ("ModernBert", "packed"), ("Electra", "auto")])
@pytest.mark.usefixtures("in_float32")
def test_tiny_models(mill, family, batching):
    saved(mill.folder / "model", f"{family}ForTokenClassification", id2label=LABELS)
    texts, theirs = (
        prompts(6, longest=12),
        pipeline("token-classification", str(mill.folder / "model"), aggregation_strategy="simple"),
    )
    run = mill.run(texts, model=MODEL, task=TAG, hardware={"batching": batching})
    for text, found in zip(texts, run["out_entities"], strict=True):
        assert_equal(found, theirs(text))
    assert any(run["out_entities"])


def test_windows_keep_their_bits_and_can_be_refused(mill):
    saved(mill.folder / "model", "BertForTokenClassification", id2label=LABELS)
    texts = [*prompts(4, longest=300), "", {"prompt": None}]
    runs = [mill.run(texts, model=MODEL, task=TAG, hardware={"max_batch_rows": rows}) for rows in (1, 64)]
    assert runs[0].table == runs[1].table and verify(str(runs[0].folder), 9, 0, [])["ok"]
    assert (runs[0]["out_entities"][4:], runs[0].error_codes[4:]) == ([[], None], [None, "null_value"])
    assert "prompt_too_long" in mill.run(texts, model=MODEL, task=TAG, prompt={"overflow": "error"}).error_codes
    with pytest.raises(JobError, match="tag reads a long text whole"):
        mill.run(texts, model=MODEL, task=TAG, prompt={"overflow": "truncate_left"})


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-X I-X B-X O", ["a b", "c"]),
        ("I-X I-X I-Y I-Y", ["a b", "c d"]),
        ("S-X B-X E-X I-X", ["a", "b c", "d"]),
        ("U-X B-X L-X O", ["a", "b c"]),
        ("X X O X", ["a b", "d"]),
    ],
)
def test_schemes_of_labels(labels, expected):
    tokens = [TaggedToken(2 * at, 2 * at + 1, at, label, 1.0) for at, label in enumerate(labels.split())]
    assert [each["text"] for each in entities_of("a b c d", tokens)] == expected


def test_a_script_without_spaces_is_not_one_word():
    tokens = [TaggedToken(0, 2, 0, "B-LOC", 1.0), TaggedToken(2, 3, 0, "O", 1.0)]
    assert [each["text"] for each in entities_of("東京へ", merge_subwords("東京へ", tokens))] == ["東京"]
