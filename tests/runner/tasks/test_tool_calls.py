"""Tool calls in each model's own format."""

import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from rowmill.runner.audit.verify import verify
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.batch_files import exported, lines
from tests.support.chat_templates import HERMES, LLAMA_3, TAGGED, calling_template
from tests.support.marks import slow
from tests.support.scripted import chat_model, follow
from tests.support.texts import CHAT_TEMPLATE

GRIND = {
    "type": "object",
    "properties": {
        "grain": {"type": "string", "maxLength": 9},
        "sacks": {"type": "integer", "minimum": 1, "maximum": 99},
        "how": {"enum": ["fine", "coarse"]},
        "wet": {"type": "boolean"},
    },
    "required": ["grain", "sacks"],
}
TOOLS = [{"type": "function", "function": {"name": "grind", "parameters": GRIND}}, {"name": "rest"}]
ARGUMENTS = '{"grain": "7 é", "sacks": 7}'
OBJECT, CALL = f'{{"name": "grind", "arguments": {ARGUMENTS}}}', {"name": "grind", "arguments": ARGUMENTS}
TAGS = {"added": ["<tool_call>", "</tool_call>"]}
PARAMETERS = "<parameter=grain>\n7 é\n</parameter>\n<parameter=sacks>\n7\n</parameter>\n"
_OBJECT, _ARGUMENTS = "{{ f | tojson }}", "{{ f.arguments | tojson }}"
# Its chat template, its tokens, and a call.
FORMATS = {
    "qwen3, granite 4": (HERMES, TAGS, f"<tool_call>\n{OBJECT}\n</tool_call>"),
    "tags in pieces": (HERMES, {}, f"<tool_call>\n{OBJECT}\n</tool_call>"),
    "qwen3.5": (TAGGED, TAGS, f"<tool_call>\n<function=grind>\n{PARAMETERS}</function>\n</tool_call>"),
    "granite 3": (
        calling_template(f"<|tool_call|>[{_OBJECT}]"),
        {"special": ["<|tool_call|>"]},
        f"<|tool_call|>[{OBJECT}]",
    ),
    "llama 3": (LLAMA_3, {}, OBJECT.replace("arguments", "parameters")),
    "mistral 7b": (
        calling_template(f"[TOOL_CALLS] [{_OBJECT}]"),
        {"special": ["[TOOL_CALLS]"]},
        f"[TOOL_CALLS] [{OBJECT}]",
    ),
    "mistral 3": (
        calling_template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS),
        {"special": ["[TOOL_CALLS]", "[ARGS]"]},
        f"[TOOL_CALLS]grind[ARGS]{ARGUMENTS}",
    ),
    "gpt-oss": (
        calling_template("<|channel|>commentary to=functions.{{ f.name }}<|message|>" + _ARGUMENTS + "<|end|>"),
        {"special": ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]},
        f"<|channel|>commentary to=functions.grind <|constrain|>json<|message|>{ARGUMENTS}",
    ),
}


def model_for(mill, zoo, form, **attributes):
    template, tokens, _ = FORMATS[form]
    return chat_model(mill, zoo, template=template, **tokens, **attributes)


def with_tools(mill, rows, **sampling):
    return mill.run(rows, prompt={"tools": TOOLS}, sampling={"max_new_tokens": 300} | sampling)


@pytest.mark.parametrize("form", FORMATS)
def test_a_call_is_read_and_one_that_cannot_be_fails_its_row(mill, zoo, monkeypatch, form):
    call = FORMATS[form][2]
    broken = call.replace('"sacks": 7}', '"sacks": 7!').replace("</function>", "")
    follow(monkeypatch, model_for(mill, zoo, form), {"q1": f"{call}</s>", "q2": f"{broken}</s>", "q3": "no call</s>"})
    run = with_tools(mill, ["q1", "q2", "q3"])
    assert (run["out_tool_calls"], run["out_text"][::2]) == ([[CALL], [], []], ["", "no call"])
    assert "7 é" in run["out_text"][1] and run.error_codes == [None, "bad_output", None]
    assert verify(str(run.folder), 9, 0, [])["problems"] == []
    enforced = with_tools(mill, ["q1"], tool_choice="required")
    assert enforced["out_tool_calls"] == [[CALL]]
    assert enforced["out_token_ids"][0] in (run["out_token_ids"][0], run["out_token_ids"][0][:-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", [form if form in ("qwen3.5", "llama 3") else pytest.param(form, marks=pytest.mark.slow) for form in FORMATS]
)
def test_a_random_model_makes_the_call_that_is_required(mill, zoo, form):
    model_for(mill, zoo, form)
    run = with_tools(mill, ["a", "b"], tool_choice="grind", temperature=1, n=4)
    assert run["out_error"] == [None] * 8
    for (call,) in run["out_tool_calls"]:
        jsonschema.validate(json.loads(call["arguments"]), GRIND)
    assert len({calls[0]["arguments"] for calls in run["out_tool_calls"]}) > 4
    assert with_tools(mill, ["a"], tool_choice="rest")["out_tool_calls"] == [[{"name": "rest", "arguments": "{}"}]]


@pytest.mark.parametrize(("form", "family"), [("qwen3, granite 4", "qwen3"), slow("qwen3.5", "qwen3_5")])
@pytest.mark.parametrize("has_template", [False, True])
def test_a_thought_text_and_two_calls_are_what_transformers_finds(mill, zoo, monkeypatch, form, family, has_template):
    template = next(each for families, each in _RESPONSE_TEMPLATE_FALLBACKS.items() if family in families)
    template = template | {"start_anchor": "[assistant]", "fields": template["fields"] | {"content": {"close": "</s>"}}}
    tokenizer, call = (
        model_for(mill, zoo, form, **{"response_template": template} if has_template else {}),
        FORMATS[form][2],
    )
    reply = f"<think>a stone</think>\n\nat once\n{call}\n{call.replace('7', '8')}</s>"
    follow(monkeypatch, tokenizer, {"q": reply})
    run = with_tools(mill, ["q"], reasoning={"start": "<think>", "end": "</think>"})
    theirs = tokenizer.parse_response(reply, template, prefix="", tools=TOOLS)
    assert (run["out_reasoning"], run["out_text"]) == ([theirs["reasoning_content"]], [theirs["content"]])
    calls = [each | {"arguments": json.loads(each["arguments"])} for each in run["out_tool_calls"][0]]
    assert calls == [each["function"] for each in theirs["tool_calls"]] and len(calls) == 2


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_gpt_oss_thinks_and_then_calls(mill, zoo, monkeypatch, choice):
    reply = f"<|channel|>analysis<|message|>a stone<|end|><|start|>assistant{FORMATS['gpt-oss'][2]}</s>"
    follow(monkeypatch, model_for(mill, zoo, "gpt-oss"), {"q": reply})
    run = with_tools(mill, ["q"], reasoning=True, tool_choice=choice)
    assert (run["out_reasoning"], run["out_text"], run["out_tool_calls"]) == (["a stone"], [""], [[CALL]])


def test_rows_bring_their_tools_their_choice_and_their_target(mill, zoo, monkeypatch, capsys, log):
    follow(monkeypatch, model_for(mill, zoo, "granite 3"), {"q": FORMATS["granite 3"][2] + "</s>"})
    asked, right = (
        {"messages": [{"role": "user", "content": "q"}]},
        {"name": "grind", "arguments": json.loads(ARGUMENTS)},
    )
    rows = [
        asked | {"tools": TOOLS, "gold": [right]},
        asked | {"tools": TOOLS, "choice": "rest", "gold": [{"name": "rest"}]},
        asked | {"tools": TOOLS, "gold": [right | {"arguments": {"sacks": 8}}]},
        asked | {"tools": TOOLS, "choice": "none", "gold": []},
        asked | {"gold": []},
        asked | {"tools": TOOLS, "choice": "bake", "gold": []},
    ]
    sampling = {"max_new_tokens": 200, "columns": {"tool_choice": "choice"}}
    run = mill.run(rows, sampling=sampling, metrics=[{"kind": "tool_accuracy", "target": "gold"}])
    assert (run.error_codes[5], run.result.metrics[0]["value"]) == ("bad_tools", pytest.approx(4 / 6))
    assert run["out_prompt_tokens"][3] == run["out_prompt_tokens"][4] < run["out_prompt_tokens"][0]
    assert main(["show", str(run.folder)]) == 0 and "rest({})" in capsys.readouterr().out


def test_batch_lines_get_their_calls_in_openais_forms(mill, zoo, monkeypatch):
    call = FORMATS["qwen3, granite 4"][2]
    follow(
        monkeypatch,
        model_for(mill, zoo, "qwen3, granite 4"),
        {"q": f"<think>so</think>{call}\n{call.replace('7', '8')}</s>"},
    )
    chat = {"messages": [{"role": "user", "content": "q"}], "tools": TOOLS}
    named = {"tool_choice": {"type": "function", "function": {"name": "rest"}}}
    requests = lines(chat, chat | {"parallel_tool_calls": False}, chat | named, chat | {"tool_choice": "none"})
    body = {"input": "q", "tools": [{"type": "function", "name": "grind", "parameters": GRIND}], "top_logprobs": 2}
    requests.append({"custom_id": "x", "method": "POST", "url": "/v1/responses", "body": body})
    sampling = {"max_new_tokens": 400, "reasoning": {"start": "<think>", "end": "</think>"}}
    *chats, response = exported(mill.run(requests, input={"format": "openai_batch"}, sampling=sampling))
    replies = [ChatCompletion.model_validate(each["response"]["body"], strict=True) for each in chats]
    names = [[call.function.name for call in each.choices[0].message.tool_calls or ()] for each in replies]
    assert names == [["grind", "grind"], ["grind"], ["rest"], []]
    assert [each.choices[0].finish_reason for each in replies] == ["tool_calls"] * 3 + ["stop"]
    assert replies[0].choices[0].message.reasoning_content == "so"
    reply = Response.model_validate(response["response"]["body"], strict=True)
    assert [item.type for item in reply.output] == ["reasoning", "function_call", "function_call"]
    assert reply.output[1].arguments == ARGUMENTS and reply.usage.output_tokens_details.reasoning_tokens > 2


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"sampling": {"tool_choice": "required"}}, "no tool is offered"),
        ({"prompt": {"tools": TOOLS}, "sampling": {"tool_choice": "bake"}}, "Those offered: grind, rest"),
        ({"sampling": {"tool_choice": "required", "regex": "a"}}, "tool_choice already decides"),
        ({"metrics": [{"kind": "tool_accuracy", "target": "prompt"}]}, "needs tools"),
    ],
)
def test_refusals(mill, zoo, sections, message):
    chat_model(mill, zoo, template=HERMES)
    with pytest.raises(JobError, match=message):
        mill.run(["a"], **sections)


@pytest.mark.parametrize(
    ("template", "choice", "message"),
    [
        (CHAT_TEMPLATE, "auto", "leaves out the tools"),
        (calling_template("[{{ f.name }} {{ f.arguments }}]"), "auto", "no format that rowmill can read back"),
        # Its tags are those of a known format, and what stands between them is not.
        (calling_template("<tool_call>{{ f.name }}: {{ f.arguments }}</tool_call>"), "auto", "can read back"),
        (calling_template("<calls>{{ f | tojson }}</calls>"), "grind", "cannot be enforced. Use auto"),
    ],
)
def test_a_template_that_cannot_do_it_is_refused(mill, zoo, template, choice, message):
    chat_model(mill, zoo, template=template)
    with pytest.raises(JobError, match=message):
        with_tools(mill, ["a"], tool_choice=choice)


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
@pytest.mark.parametrize("key", ["parameters", slow("inputSchema")])
def test_a_value_between_tags(mill, zoo, monkeypatch, schema, written, expected, key):
    tool = {"name": "edit", key: {"type": "object", "properties": {"v": schema}, "$defs": {"Period": PERIOD}}}
    reply = f"<tool_call>\n<function=edit>\n<parameter=v>\n{written}\n</parameter>\n</function>\n</tool_call>"
    run = replying(mill, zoo, monkeypatch, TAGGED, reply, tool)
    assert ([json.loads(each["arguments"]) for each in run["out_tool_calls"][0]], run["out_text"]) == (
        [{"v": expected}],
        [""],
    )


@pytest.mark.slow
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
