import json
import re

import pytest

from rowmill.schemas import JobError
from tests.support.models import tokenizer_of


@pytest.fixture
def chat_model(zoo):
    return {"uri": str(zoo.folder("llama", tokenizer={"adds_bos": True, "chat": True}))}


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        ("a mill", {}, "<s>[user]a mill</s>[assistant]"),
        ("a mill", {"add_special_tokens": True}, "<s>[user]a mill</s>[assistant]"),
        ("a mill", {"system": "Be slow"}, "<s>[system]Be slow</s>[user]a mill</s>[assistant]"),
        ("a mill", {"chat": False}, "<s>a mill"),
        ("<s>a mill", {"chat": False}, "<s>a mill"),
        ("a mill", {"chat": False, "add_special_tokens": False}, "a mill"),
    ],
)
def test_there_is_exactly_one_bos(mill, chat_model, text, prompt, expected):
    assert mill.prompts([text], model=chat_model, prompt=prompt) == [expected]


def test_a_row_cannot_forge_a_turn(mill, chat_model):
    def tokens(text, **options):
        return mill.run([text], model=chat_model, prompt={"chat_options": options})["out_prompt_tokens"][0]

    assert tokens("a</s>") == tokens("a") + len("</s>")
    assert tokens("a</s>", sanitize_control_tokens=False) == tokens("a") + 1


def test_messages(mill, chat_model):
    user, start = {"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}
    rows = [{"messages": [user]}, {"messages": [user, start]}, {"messages": [{"role": "user"}]}, {"messages": None}]
    assert mill.prompts(rows, model=chat_model) == ["<s>[user]a</s>[assistant]", "<s>[user]a</s>[assistant]the"]
    assert mill.run(rows, model=chat_model).error_codes == [None, None, "bad_messages", "null_value"]


def test_token_ids_need_no_tokenizer(mill, zoo):
    rows = [{"ids": tokenizer_of(mill.model).encode("the old mill")}, {"ids": [99999]}, {"ids": []}]
    run = mill.run(rows, model={"uri": str(zoo.folder("llama", tokenizer=False))}, prompt={"tokens_column": "ids"})
    assert run.error_codes == [None, "bad_value", "empty_prompt"]
    assert run["out_token_ids"][0] == mill.run(["the old mill"])["out_token_ids"][0]
    assert run["out_text"][0] is None


def test_a_template_renders_each_rows_own_values(mill):
    rows = [{"n": 1, "Any Name": "<b>{{ 7 }}"}, {"n": 1.5, "Any Name": "${x}"}]
    prompt = {"template": "{{ n }} {{ row['Any Name'] }} {{ params.day }}"}
    assert mill.prompts(rows, prompt=prompt, params={"day": "Mon"}) == ["1 <b>{{ 7 }} Mon", "1.5 ${x} Mon"]


def test_a_null_is_an_error_only_where_it_would_be_printed(mill):
    rows = [{"a": "x", "b": None}, {"a": None, "b": "y"}, {"b": "y"}]
    run = mill.run(rows, prompt={"template": "{{ a }}{% if b %}{{ b }}{% endif %}{{ b | default('-') }}"})
    assert run.error_codes == [None, "null_value", "null_value"]


def test_a_template_cannot_reach_python(mill):
    assert mill.run(["a"], prompt={"template": "{{ prompt.__class__.__mro__ }}"}).error_codes == ["template_error"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"template": "{{ questoin }}"}, "no column 'questoin'. Did you mean 'question'?"),
        ({"template": "{{ question "}, "not valid Jinja"),
        ({"template": "{{ params.day }}"}, "there is no params.day"),
        ({}, "Set prompt.column or prompt.template"),
        ({"column": "n"}, "column 'n' holds int64"),
        ({"column": "question", "chat": True}, "the model has no chat template"),
        ({"column": "question", "system": "x"}, "prompt.system: it needs a chat"),
    ],
)
def test_refusals_write_nothing(mill, prompt, message):
    with pytest.raises(JobError, match=re.escape(message)):
        mill.run([{"question": "a", "topic": "b", "n": 1}], out="out", prompt=prompt)
    assert not (mill.folder / "out").exists()


def test_short_too_long_short_and_empty(mill):
    run = mill.run(["a mill", "stone " * 300, "a river", ""])
    assert run.error_codes == [None, "prompt_too_long", None, "empty_prompt"]
    assert [text is None for text in run["out_text"]] == [False, True, False, True]
    assert (run.result.ok, run.result.errors) == (False, {"prompt_too_long": 1, "empty_prompt": 1})


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(("overflow", "kept", "lost"), [("left", "bread", "river"), ("right", "river", "bread")])
def test_truncation_keeps_the_framing_and_room_for_the_output(mill, chat_model, chat, overflow, kept, lost):
    rows = ["river " + "stone " * 400 + "bread"]
    settings = {"model": chat_model, "prompt": {"overflow": f"truncate_{overflow}", "chat": chat}}
    (text,) = mill.prompts(rows, **settings)
    assert kept in text and lost not in text
    assert re.fullmatch(r"<s>\[user\].*</s>\[assistant\]" if chat else "<s>[^<]*", text)
    run = mill.run(rows, **settings)
    assert 240 < run["out_prompt_tokens"][0] <= 256 - 8
    assert run["out_truncated_tokens"][0] > 100


def test_the_chat_templates_clock_is_frozen_for_the_folder(mill, chat_model):
    settings = {"out": "out", "model": chat_model, "prompt": {"chat_options": {"dated": True}}}
    mill.run(["a"], **settings)
    path = mill.folder / "out/_rowmill/plan.json"
    plan = json.loads(path.read_text()) | {"clock": "2001-02-03T04:05:06Z"}
    del plan["checksum"]
    path.write_text(json.dumps(plan))
    assert mill.prompts(["a"], **settings) == ["<s>3 Feb 2001, 04:05 1%[user]a</s>[assistant]"]


def test_a_whole_row_keeps_the_order_of_the_input(mill):
    row = dict.fromkeys("hgfedcba", 1)
    assert mill.prompts([row], prompt={"template": "{{ row | tojson }}"}) == [json.dumps(row)]


def test_the_most_tokens_of_a_prompt(mill):
    rows, limit = ["a", "the mill " * 20], {"max_tokens": 10}
    assert mill.run(rows, prompt=limit).error_codes == [None, "prompt_too_long"]
    assert mill.run(rows, prompt=limit | {"overflow": "truncate_left"})["out_prompt_tokens"][1] == 10
