"""A call's arguments keep their values, whatever they look like."""

import json

import pytest

from tests.support.chat_templates import HERMES, LLAMA_3, TAGGED
from tests.support.scripted import chat_model, follow

PERIOD = {"type": "object", "properties": {"kind": {"type": "string"}}}
SENTENCE = "It ends with </parameter> or </tool_call> here."


def replying(mill, zoo, monkeypatch, template, reply, tool, **row):
    follow(monkeypatch, chat_model(mill, zoo, template=template), {"q": f"{reply}</s>"})
    metrics = [{"kind": "tool_accuracy", "target": "gold"}] if row else []
    return mill.run([{"prompt": "q"} | row], prompt={"tools": [tool]}, sampling=None, metrics=metrics)


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "    if x:\n        return 1\n", "    if x:\n        return 1\n"),
        ({"type": "string"}, SENTENCE, SENTENCE),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "1.10", "1.10"),
        ({"$ref": "#/$defs/Period"}, '{"kind": "week"}', {"kind": "week"}),
    ],
)
@pytest.mark.parametrize("key", ["parameters", "inputSchema"])
def test_a_value_between_tags(mill, zoo, monkeypatch, schema, written, expected, key):
    tool = {"name": "edit", key: {"type": "object", "properties": {"v": schema}, "$defs": {"Period": PERIOD}}}
    reply = f"<tool_call>\n<function=edit>\n<parameter=v>\n{written}\n</parameter>\n</function>\n</tool_call>"
    run = replying(mill, zoo, monkeypatch, TAGGED, reply, tool)
    assert ([json.loads(each["arguments"]) for each in run["out_tool_calls"][0]], run["out_text"]) == (
        [{"v": expected}],
        [""],
    )


@pytest.mark.parametrize(
    ("key", "value", "grade"), [("arguments", SENTENCE, 1), ("args", SENTENCE, 1), ("args", "x", 0)]
)
def test_a_closing_tag_in_json_and_a_target_in_either_form(mill, zoo, monkeypatch, key, value, grade):
    reply = f"<tool_call>{json.dumps({'name': 'edit', 'arguments': {'v': SENTENCE}})}</tool_call>"
    run = replying(mill, zoo, monkeypatch, HERMES, reply, {"name": "edit"}, gold=[{"name": "edit", key: {"v": value}}])
    assert (run["out_text"], run.result.metrics[0]["value"]) == ([""], grade)


@pytest.mark.parametrize("reply", ["{}", '{"a": 1} is a dict', '{"name": "Bingo", "age": 30}'])
def test_json_that_is_no_call_stays_the_answer(mill, zoo, monkeypatch, reply):
    run = replying(mill, zoo, monkeypatch, LLAMA_3, reply, {"name": "edit"})
    assert (run["out_text"], run["out_tool_calls"], run.error_codes) == ([reply], [[]], [None])
