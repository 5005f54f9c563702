"""What a job gets that sets nothing: thoughts kept apart, replies that may end, and choices scored as answers."""

import json

import numpy as np
import pytest
from transformers import GenerationConfig

from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.chat_templates import HERMES, cutting_thoughts
from tests.support.marks import slow_except
from tests.support.models import load_reference, token_logprobs
from tests.support.scripted import chat_model, follow
from tests.support.texts import CHAT_TEMPLATE, EOS

TAGS, CUTS = ["<think>", "</think>"], cutting_thoughts(CHAT_TEMPLATE)
OPENS = CHAT_TEMPLATE.replace(
    "[assistant]{% endif %}",
    "[assistant]{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}{% endif %}",
)
EXACT = [{"kind": "exact_match", "target": "gold"}]
CALL = '<tool_call>{"name": "grind", "arguments": {}}</tool_call>'


def parts(run):
    return list(zip(run["out_reasoning"], run["out_text"], strict=True))


@pytest.mark.parametrize(
    ("template", "options", "reply", "expected"),
    [
        (CUTS, {}, "<think>5, no</think>\n\n4", ("5, no", "4")),
        (CUTS, {}, "a <think>b</think> c", ("", "a <think>b</think> c")),
        (CUTS, {}, "<think>a</think>end with </think> now", ("a", "end with </think> now")),
        (OPENS, {}, "5, no</think>4", ("5, no", "4")),
        (OPENS, {"enable_thinking": False}, "391", ("", "391")),
    ],
)
def test_only_the_answer_is_graded(mill, zoo, monkeypatch, template, options, reply, expected):
    follow(monkeypatch, chat_model(mill, zoo, TAGS, template=template), {"q": f"{reply}</s>"})
    earlier = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "<think>easy</think>2"}]
    rows = [{"messages": [*turns, {"role": "user", "content": "q"}], "gold": expected[1]} for turns in ([], earlier)]
    run = mill.run(rows, sampling=None, prompt={"chat_options": options}, metrics=EXACT)
    assert (parts(run), run.result.metrics[0]["value"]) == ([expected] * 2, 1)


def test_a_blank_line_in_or_after_a_thought_stops_nothing(mill, zoo, monkeypatch):
    follow(monkeypatch, chat_model(mill, zoo, TAGS, template=OPENS), {"q": "x\n\ny</think>\n\n4\n\nNext</s>"})
    assert parts(mill.run(["q"], sampling={"stop": "\n\n", "max_new_tokens": "auto"})) == [("x\n\ny", "4")]


def test_tags_that_the_template_ignores_make_no_thinking_model(mill, zoo):
    chat_model(mill, zoo, TAGS)
    assert "out_reasoning" not in mill.run(["a"]).table.column_names


@pytest.mark.parametrize("reasoning", ["auto", False])
def test_a_call_that_is_only_considered_is_none(mill, zoo, monkeypatch, reasoning):
    replies = {"q1": f"<think>{CALL} or not</think>no</s>", "q2": f"<think>so {CALL}</s>"}
    follow(monkeypatch, chat_model(mill, zoo, TAGS, template=cutting_thoughts(HERMES)), replies)
    sampling = {"max_new_tokens": "auto", "reasoning": reasoning}
    run = mill.run(list(replies), prompt={"tools": [{"name": "grind"}]}, sampling=sampling)
    assert run["out_tool_calls"][0] == [] and run["out_text"][0].endswith("no")
    if reasoning:
        assert (run["out_tool_calls"][1], run.error_codes) == ([{"name": "grind", "arguments": "{}"}], [None, None])


@pytest.mark.parametrize("batching", slow_except(["packed"], ["packed", "left_pad"]))
def test_a_chats_reply_may_end_and_one_that_never_does_is_an_error(mill, zoo, batching):
    mill.model = zoo.folder("llama", tokenizer={"chat": True}, max_position_embeddings=300)
    settings = {"hardware": {"batching": batching}, "sampling": {"max_new_tokens": "auto", "logit_bias": {EOS: -100}}}
    run = mill.run(["a"], **settings)
    assert run["out_prompt_tokens"][0] + len(run["out_token_ids"][0]) in (300, 301)
    assert (run.error_codes, run.result.ok, bool(run["out_text"][0])) == (["cut_short"], False, True)
    plain = mill.run(["a"], prompt={"chat": False}, **settings)
    assert (len(plain["out_token_ids"][0]), plain.error_codes) == (256, [None])


def test_rows_that_a_chosen_limit_cuts_are_counted_beside_the_figure(mill, zoo, monkeypatch, capsys, log):
    follow(monkeypatch, chat_model(mill, zoo), {"q1": "4</s>", "q2": "so it must be, after all, 4</s>"})
    job = mill.job([{"prompt": each, "gold": "4"} for each in ("q1", "q2")], "out", metrics=EXACT)
    assert main(["run", str(job)]) == 0 and "1 cut" in capsys.readouterr().out
    (metric,) = json.loads((mill.folder / "out/_rowmill/manifest.json").read_text())["metrics"]
    assert (metric["value"], metric["rows_cut"]) == (0.5, 1)


@pytest.mark.parametrize("thinks", [True, False])
def test_a_thinking_model_samples_as_its_authors_ask(mill, zoo, log, thinks):
    chat_model(mill, zoo, TAGS, template=CUTS if thinks else CHAT_TEMPLATE)
    own = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    GenerationConfig(do_sample=True, eos_token_id=EOS, **own).save_pretrained(mill.model)
    usual, theirs, greedy = (mill.run(["a"], sampling=each)["out_token_ids"] for each in ({}, own, {"temperature": 0}))
    assert theirs != greedy and usual == (theirs if thinks else greedy)
    assert any("temperature 0.6" in line for line in log) == thinks


@pytest.mark.usefixtures("in_float32")
def test_choices_are_scored_after_the_thought_that_a_template_opens(mill, zoo):
    tokenizer = chat_model(mill, zoo, TAGS, template=OPENS)
    run = mill.run(["q"], task={"kind": "choose", "choices": ["a", "b"]}, prompt={"chat": True})
    options = {"add_generation_prompt": True, "return_dict": False, "enable_thinking": False}
    prompt, model = (
        tokenizer.apply_chat_template([{"role": "user", "content": "q"}], **options),
        load_reference(mill.model),
    )
    expected = [token_logprobs(model, prompt + tokenizer.encode(each))[-1] for each in "ab"]
    assert run["out_choice_logprobs"][0] == pytest.approx(expected, abs=1e-4)


def test_a_choice_gives_up_what_belongs_to_the_longer_one_that_it_begins(mill):
    run = mill.run(["a", "b"], task={"kind": "choose", "choices": ["1", "7", "10", "100"]})
    for raw, found in zip(np.exp(run["out_choice_logprobs"]), run["out_choice_probabilities"], strict=True):
        own = raw - [raw[2], 0, raw[3], 0]
        assert found == pytest.approx(own / own.sum(), rel=1e-4) and raw[0] > raw[2] > raw[3]


def test_a_template_that_drops_a_rows_text_is_not_run(mill, zoo):
    chat_model(mill, zoo, template=CHAT_TEMPLATE.replace("m.content", "m.text"))
    with pytest.raises(JobError, match="leaves out"):
        mill.run(["the mill"])
