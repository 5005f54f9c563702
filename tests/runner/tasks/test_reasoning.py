"""A thought and its answer in columns of their own."""

import json
import re

import pytest

from rowmill.runner.audit.verify import verify
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.scripted import chat_model, follow
from tests.support.texts import CHAT_TEMPLATE, prompts

TAGS = ["<think>", "</think>"]
KNOWS = CHAT_TEMPLATE + "{# </think>\n\n #}"
KINDS = {"one token": {"added": TAGS}, "special": {"special": TAGS}, "several tokens": {}}
SCRIPTS = {
    "q1": "<think>\nthe mill. é turns\n</think>\n\nflour. bread</s>",
    "q2": "no thought. at all</s>",
    "q3": "<think>" + "slow water " * 60,
    "q4": "<think>old stone</s>",
    "q5": "<</s>",
}
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
THOUGHT = "<|channel|>analysis<|message|>the mill<|end|><|start|>assistant"


def thinking(mill, rows, **sampling):
    return mill.run(rows, sampling={"reasoning": True, "max_new_tokens": 80} | sampling)


def parts(run):
    return list(zip(run["out_reasoning"], run["out_text"], run["out_finish_reason"], strict=True))


@pytest.fixture(params=KINDS)
def tokenizer(request, mill, zoo, monkeypatch):
    tokenizer = chat_model(mill, zoo, template=KNOWS, **KINDS[request.param])
    follow(monkeypatch, tokenizer, SCRIPTS)
    return tokenizer


def test_each_way_to_end(mill, tokenizer):
    run = thinking(mill, SCRIPTS)
    found = parts(run)
    assert found[:2] == [("the mill. é turns", "flour. bread", "eos"), ("", "no thought. at all", "eos")]
    assert found[2][0].startswith("slow water slow") and found[2][1:] == ("", "length")
    assert found[3:] == [("old stone", "", "eos"), ("", "<", "eos")]
    assert run["out_token_ids"][0] == tokenizer.encode(SCRIPTS["q1"])
    assert run["out_reasoning_tokens"][:3] == [len(tokenizer.encode(SCRIPTS["q1"].partition("\n\n")[0])), 0, 80]
    assert run.error_codes == [None, None, "cut_short", "cut_short", None]
    assert run.result.reasoning_tokens == sum(run["out_reasoning_tokens"])
    assert verify(str(run.folder), 9, 0, [])["problems"] == []


def test_a_stop_string_applies_to_the_answer_alone(mill, tokenizer):
    found = parts(thinking(mill, ["q1", "q2"], stop=[".", "\n"]))
    assert found == [("the mill. é turns", "flour", "stop"), ("", "no thought", "stop")]


@pytest.mark.parametrize("budget", [0, 2])
def test_a_budget_forces_the_closing_marker(mill, tokenizer, budget):
    run, opened = thinking(mill, ["q1"], reasoning={"budget": budget}), len(tokenizer.encode("<think>"))
    kept = tokenizer.encode(SCRIPTS["q1"])[: opened + budget]
    assert parts(run) == [(tokenizer.decode(kept[opened:]).strip(), "flour. bread", "eos")]
    assert run["out_token_ids"][0][: run["out_reasoning_tokens"][0]] == kept + tokenizer.encode("</think>")


def test_a_constraint_applies_to_the_answer_alone(mill, tokenizer):
    run = thinking(mill, ["q1", "q2", "q3", "q4"], regex="(flour|no thought)")
    assert parts(run)[:2] == [("the mill. é turns", "flour", "stop"), ("", "no thought", "stop")]
    assert (parts(run)[2][1:], run.error_codes[2]) == (("", "length"), "cut_short")
    # A thought may not end the result, which would then break the constraint.
    assert run["out_finish_reason"][3] != "eos"
    typed = thinking(mill, ["q3"], json_schema={"type": "boolean"}, reasoning={"budget": 3})
    assert typed["out_json"] == [json.loads(typed["out_text"][0])] and typed["out_reasoning"][0].startswith("slow")


def test_metrics_and_displays_keep_them_apart(mill, tokenizer, capsys, log):
    metric = {"kind": "exact_match", "target": "gold", "regex": r"(\w+)\."}
    job = mill.job(
        [{"prompt": "q1", "gold": "flour"}], "out", sampling={"reasoning": True, "max_new_tokens": 80}, metrics=[metric]
    )
    assert main(["run", str(job)]) == main(["show", str(mill.folder / "out")]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"exact_match +1\.0000", printed)
    assert "out_reasoning" in printed and "out_reasoning" in (mill.folder / "out/_rowmill/report.html").read_text()


def test_a_prompt_may_open_or_close_the_thought(mill, zoo, monkeypatch):
    template = CHAT_TEMPLATE + "{% if add_generation_prompt %}<think>\n{{ '</think>' if brief }}{% endif %}"
    follow(monkeypatch, chat_model(mill, zoo, TAGS, template=template), {"q": "the mill</think> flour</s>"})
    assert parts(thinking(mill, ["q"])) == [("the mill", "flour", "eos")]
    run = mill.run(["q"], sampling={"reasoning": True, "stop": ["<"]}, prompt={"chat_options": {"brief": True}})
    assert parts(run) == [("", "the mill", "stop")]
    begun = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>so"}]
    assert parts(thinking(mill, [{"messages": begun}])) == [("the mill", "flour", "eos")]


def test_markers_are_given_or_come_from_a_response_template(mill, zoo, monkeypatch):
    template = {"start_anchor": "[assistant]", "fields": {"thinking": {"open": "((", "close": "the mi"}, "content": {}}}
    tokenizer = chat_model(mill, zoo, response_template=template)
    follow(monkeypatch, tokenizer, {"q": "((old the mill turns</s>"})
    # The marker ends within a token.
    assert parts(thinking(mill, ["q"])) == [("old", "ll turns", "eos")]
    assert parts(thinking(mill, ["q"], reasoning={"start": "", "end": "turn"})) == [("((old the mill", "s", "eos")]


def test_gpt_osss_channels(mill, zoo, monkeypatch):
    final = "<|channel|>final<|message|>flour, bread</s>"
    follow(monkeypatch, chat_model(mill, zoo, special=HARMONY), {"q1": THOUGHT + final, "q2": final})
    assert parts(thinking(mill, ["q1", "q2"])) == [("the mill", "flour, bread", "eos"), ("", "flour, bread", "eos")]
    assert parts(thinking(mill, ["q1"], stop=["mill", "final", ","])) == [("the mill", "flour", "stop")]
    assert parts(thinking(mill, ["q1"], choices=["flour", "x"], reasoning={"budget": 2})) == [("the", "flour", "stop")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "hardware",
    [{"max_batch_rows": 1}, {"batching": "left_pad"}, pytest.param({"backend": "jax"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_every_engine_and_batch_gives_the_same(mill, hardware):
    sampling = {"reasoning": {"start": "", "end": " the", "budget": 6}, "max_new_tokens": 20, "temperature": 1, "n": 2}
    usual, other = (
        mill.run(prompts(6), sampling=sampling | {"choices": ["a", "mill"]}, hardware=each) for each in ({}, hardware)
    )
    assert parts(usual) == parts(other) and set(usual["out_text"]) == {"a", "mill"}


def test_a_model_without_markers_must_be_given_them(mill):
    with pytest.raises(JobError, match=r"sampling\.reasoning: the model has no markers"):
        thinking(mill, ["a"])
    with pytest.raises(JobError, match="give both markers"):
        thinking(mill, ["a"], reasoning={"end": "x"})
