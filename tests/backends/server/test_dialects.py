"""Each kind of server's own replies, in the form that its source gives them."""

import json
import threading
import time

import pytest

from rowmill.schemas import JobError
from tests.support.inference_servers import mock_server, served


def chat_reply(message, reason="stop", **fields):
    choice = {"message": {"role": "assistant"} | message, "finish_reason": reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}} | fields


@pytest.mark.parametrize(
    ("owner", "field"), [("llamacpp", "reasoning_content"), ("sglang", "reasoning_content"), ("vllm", "reasoning")]
)
def test_a_reply_that_is_all_thought_fails_also_when_it_is_reused(mill, owner, field):
    replies = {
        "done": chat_reply({"content": "4", field: "2 + 2"}),
        "cut": chat_reply({"content": None, field: "2 +"}, "length"),
    }
    with mock_server(owner=owner, fault=lambda _, text: replies.get(text)) as mock:
        run = mill.run(list(replies), "out", **served(mock.url))
        assert (run["out_reasoning"], run["out_text"]) == (["2 + 2", "2 +"], ["4", ""])
        again = mill.run([*replies, "plain"], "out", **served(mock.url))
    assert (again.result.rows_computed, again.error_codes) == (1, [None, "cut_short", None])


def test_thoughts_are_stored_whether_or_not_the_server_parses_them(mill):
    replies = {
        "field": chat_reply({"content": "4. Done", "reasoning": "2 + 2."}),
        "text": chat_reply({"content": "2 + 2.\n</think>\n\n4. Done"}),
        "cut": chat_reply({"content": None, "reasoning_content": "2 +"}, "length"),
    }
    with mock_server(owner="vllm", fault=lambda _, text: replies.get(text)) as mock:
        run = mill.run(list(replies), sampling={"reasoning": True, "stop": "."}, **served(mock.url))
        with pytest.raises(JobError, match=r"sampling\.reasoning\.budget: a server cannot"):
            mill.run(["a"], sampling={"reasoning": {"budget": 5}}, **served(mock.url))
    assert (run["out_reasoning"], run["out_text"]) == (["2 + 2.", "2 + 2.", "2 +"], ["4", "4", ""])
    assert run.error_codes == [None, None, "cut_short"] and "stop" not in mock.seen[0][2]


@pytest.mark.parametrize(
    ("owner", "sent"), [("vllm", {"type": "function", "function": {"name": "add"}}), ("llamacpp", "required")]
)
def test_calls_are_stored_and_a_required_one_is_checked(mill, owner, sent):
    def calling(arguments):
        return chat_reply({"tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}, "tool_calls")

    replies = {"right": calling('{"a": 1}'), "wrong": calling('{"a": "x"}'), "none": chat_reply({"content": "1"})}
    tools = [{"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}, {"name": "rest"}]
    with mock_server(owner=owner, fault=lambda _, text: replies.get(text)) as mock:
        run = mill.run(list(replies), prompt={"tools": tools}, sampling={"tool_choice": "add"}, **served(mock.url))
    assert run["out_tool_calls"][0] == [{"name": "add", "arguments": '{"a": 1}'}]
    assert (run.error_codes, mock.seen[0][2]["tool_choice"]) == ([None, "bad_output", "bad_output"], sent)


def test_alternatives_and_shifts_need_a_server_that_has_them(mill):
    top = [{"token": f"token_id:{token}", "logprob": value} for token, value in ((9, -3.0), (4, -1.0), (5, -2.0))]
    status, reply = chat_reply({"content": "a"})
    reply["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
    sampling = {"top_logprobs": 2, "presence_penalty": 0.5, "logit_bias": {4: 1}}
    with mock_server(owner="vllm", fault=lambda *_: (status, reply)) as mock:
        run = mill.run(["a"], sampling=sampling, **served(mock.url))
    assert (run["out_top_token_ids"], run["out_top_logprobs"]) == ([[[4, 5]]], [[[-1, -2]]])
    assert (mock.seen[0][2]["presence_penalty"], mock.seen[0][2]["logit_bias"]) == (0.5, {"4": 1})
    for owner, key in (("sglang", "top_logprobs"), ("llamacpp", "presence_penalty")):
        with mock_server(owner=owner) as mock, pytest.raises(JobError, match=rf"sampling\.{key}"):
            mill.run(["a"], sampling=sampling, **served(mock.url))


def test_a_full_queue_is_waited_for(mill):
    with mock_server(owner="vllm", fault=lambda number, _: 503 if number < 12 else None) as mock:
        assert mill.run(["a"], **served(mock.url, retries=1))["out_text"] == ["A"]


@pytest.mark.parametrize(
    ("owner", "prefill", "reply"),
    [
        ("llamacpp", "It is", "It is Paris"),
        ("llamacpp", "<think>France</think>\n\nIt is", "It is Paris"),
        ("vllm", "It is", " Paris"),
    ],
)
def test_a_continued_turn_gives_only_its_new_text(mill, owner, prefill, reply):
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": prefill}]
    with mock_server(owner=owner, fault=lambda *_: chat_reply({"content": reply})) as mock:
        assert mill.run([{"messages": messages}], **served(mock.url))["out_text"] == [" Paris"]


def test_openais_newer_name_for_the_limit_is_used_once_it_is_asked_for(mill):
    said = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."

    def refuse(number, _):
        return (400, {"error": {"message": said}}) if "max_tokens" in mock.seen[number][2] else None

    with mock_server(owner="system", fault=refuse) as mock:
        assert mill.run(["a", "b"], **served(mock.url, concurrency=1))["out_text"] == ["A", "B"]
    assert [body.get("max_completion_tokens") for _, _, body, _ in mock.seen] == [None, 8, 8]


def test_ollama_is_asked_through_its_own_api(mill):
    reply = {"message": {"content": "4", "thinking": "2 + 2"}, "done_reason": "stop", "eval_count": 2}
    with mock_server(owner="library", fault=lambda *_: (200, reply)) as mock:
        run = mill.run(["a"], sampling={"temperature": 1, "top_k": 5}, **served(mock.url))
    body = mock.seen[-1][2]
    assert (run["out_reasoning"], run["out_text"]) == (["2 + 2"], ["4"])
    assert (body["truncate"], body["options"]["top_k"], body["options"]["repeat_penalty"]) == (False, 5, 1)


def test_tools_and_calls_are_sent_in_openais_form(mill):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "developer", "content": "Add"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "1"}, {"type": "text", "text": "2"}]},
    ]
    with mock_server() as mock:
        mill.run([{"messages": messages, "tools": [{"name": "add"}]}], **served(mock.url))
    body = mock.seen[0][2]
    assert body["tools"] == [{"type": "function", "function": {"name": "add"}}]
    assert [(each["role"], each["content"]) for each in body["messages"]] == [
        ("system", "Add"),
        ("assistant", ""),
        ("tool", "1\n2"),
    ]
    assert body["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'


def test_a_reply_that_was_filtered_or_refused_is_no_answer(mill):
    replies = {
        "filtered": chat_reply({"content": "It"}, "content_filter"),
        "refused": chat_reply({"content": None, "refusal": "I cannot."}),
    }
    with mock_server(fault=lambda _, text: replies.get(text)) as mock:
        assert mill.run([*replies, "a"], **served(mock.url)).error_codes == ["server_refused"] * 2 + [None]


@pytest.mark.parametrize(("greeting", "code"), [("A greeting.</think>Hello", "cut_short"), ("Hello", None)])
def test_a_cut_reply_without_markers_is_a_thought_if_the_template_opens_one(mill, greeting, code):
    def reply(_, text):
        return chat_reply({"content": "2 +"}, "length") if text == "cut" else chat_reply({"content": greeting})

    with mock_server(owner="vllm", fault=reply) as mock:
        run = mill.run(["cut"], **served(mock.url))
    assert (run.error_codes, run["out_text"]) == ([code], ["" if code else "2 +"])


def test_a_stop_string_does_not_end_a_servers_thought(mill):
    def reply(number, _):
        whole = "<think>x\n\ny</think>\n\n4\n\nNext"
        return chat_reply({"content": whole.partition("\n\n")[0] if "stop" in mock.seen[number][2] else whole})

    with mock_server(fault=reply) as mock:
        run = mill.run(["a"], sampling={"stop": "\n\n"}, **served(mock.url))
    assert (run["out_reasoning"], run["out_text"]) == (["x\n\ny"], ["4"])


def test_the_usual_limit_is_halved_until_the_server_takes_it(mill):
    def refuse(number, _):
        return (400, {"error": {"message": "too long"}}) if mock.seen[number][2]["max_tokens"] > 1500 else None

    with mock_server(fault=refuse) as mock:
        assert mill.run(["a"], sampling=None, **served(mock.url))["out_text"] == ["A"]
    assert [body["max_tokens"] for _, text, body, _ in mock.seen if text == "a"] == [4096, 2048, 1024]


def test_a_spent_quota_is_not_waited_for(mill):
    reply = 429, {"error": {"code": "insufficient_quota", "message": "You exceeded your current quota."}}
    with mock_server(fault=lambda *_: reply) as mock, pytest.raises(JobError, match="quota"):
        mill.run(["a"], **served(mock.url))
    assert len(mock.seen) == 1


def test_an_unknown_server_gets_choices_in_openais_form(mill):
    def reply(number, _):
        schema = mock.seen[number][2]["response_format"]["json_schema"]["schema"]
        ((name, own),) = schema["properties"].items()
        return chat_reply({"content": json.dumps({name: own["enum"][1]})})

    with mock_server(fault=reply) as mock:
        assert mill.run(["a"], sampling={"choices": ["yes", "no"]}, **served(mock.url))["out_text"] == ["no"]
    assert mock.seen[0][2]["max_tokens"] >= 8 + len('{"choice": ""}')


@pytest.mark.slow
def test_waiting_in_a_servers_queue_is_no_timeout(mill):
    slot = threading.Lock()

    def one_at_a_time(*_):
        with slot:
            time.sleep(0.1)

    with mock_server(fault=one_at_a_time) as mock:
        mill.run(list("abcdefghijklmnopqrst"), **served(mock.url, concurrency=20, timeout=1.2))
    assert len(mock.seen) == 20
