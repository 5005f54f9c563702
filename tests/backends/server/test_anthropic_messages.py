"""Anthropic's API, against a mock whose requests and replies are checked by the types of Anthropic's SDK."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import pytest
from pydantic import TypeAdapter

from rowmill.backends.server.sdks import import_sdk, sdk_client
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.audit.verify import verify
from rowmill.schemas import JobError, RunError, load_job
from rowmill.schemas.hardware import Server
from tests.support.batch_files import HELLO, exported, lines
from tests.support.inference_servers import anthropic_message, mock_server, served
from tests.support.servers import SECRET, free_port

PRICE = {"input": 1e6, "cached_input": 1e5, "output": 5e6}
THOUGHT = {"type": "thinking", "thinking": "2 + 2", "signature": "signed"}


@cache
def _request_type():
    from anthropic.types.message_create_params import MessageCreateParamsNonStreaming

    return TypeAdapter(MessageCreateParamsNonStreaming)


def _exhausted(value):
    """pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {name: _exhausted(item) for name, item in value.items()}
    return list(map(_exhausted, value)) if isinstance(value, list | Iterator) else value


@contextmanager
def anthropic(fault=lambda *_: None, **settings):
    """The mock, and the sections of a job for it. All bodies must be of the SDK's type, with no other field."""
    with mock_server(fault=fault) as mock:
        yield mock, served(mock.url, api="anthropic", **settings)
    for _, _, body, _ in mock.seen:
        assert _exhausted(_request_type().validate_python(body)) == body


def use(name, call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def test_chats_stops_and_usage(mill):
    replies = {
        "cached": anthropic_message("a", "b", cache_read_input_tokens=100, cache_creation_input_tokens=20),
        "stopped": anthropic_message("c", reason="stop_sequence"),
        "cut": anthropic_message("d", reason="max_tokens"),
        "refused": anthropic_message(reason="refusal"),
        "It is": anthropic_message(" so"),
    }
    rows = [{"messages": [{"role": "user", "content": text}]} for text in replies]
    rows[-1]["messages"] = [*HELLO, {"role": "assistant", "content": "It is"}]
    extra = {"cache_control": {"type": "ephemeral"}}
    with anthropic(lambda _, text: replies[text], price=PRICE, extra_body=extra) as (mock, sections):
        run = mill.run(rows, prompt={"system": "Be brief."}, sampling={"stop": "!"}, **sections)
        assert verify(str(run.folder), 9, 0, ())["problems"] == []
    assert run["out_text"] == ["ab", "c", "d", None, " so"] and run.error_codes[3] == "server_refused"
    assert run["out_finish_reason"] == ["eos", "stop", "length", None, "eos"]
    assert (run["out_prompt_tokens"][0], run["out_cached_tokens"][0], run["out_temperature"][0]) == (130, 100, 1)
    assert run["out_cost"] == [10 + 100 * 0.1 + 20 * 1.25 + 2 * 5, 20, 20, 20, 20]
    body = next(body for _, text, body, _ in mock.seen if text == "It is")
    asked = {"model": "their-model", "max_tokens": 8, "messages": rows[-1]["messages"], "stop_sequences": ["!"]}
    assert body == asked | extra | {"system": [{"type": "text", "text": "Be brief."}]}
    assert {path for path, _ in mock.headers} == {"/v1/messages"}


def test_samples_differ_and_equal_prompts_are_bought_once(mill):
    with anthropic(lambda number, _: anthropic_message(str(number))) as (_, sections):
        texts = mill.run(["a", "a"], sampling={"n": 2}, **sections)["out_text"]
        assert sorted(texts[:2]) == ["0", "1"] and texts[2:] == texts[:2]
        assert len(set(mill.run(["a", "a"], sampling={"temperature": 1}, **sections)["out_text"])) == 2


def test_thoughts_and_their_limits(mill):
    reply = anthropic_message(THOUGHT, "4", output_tokens=9, output_tokens_details={"thinking_tokens": 7})
    with anthropic(lambda *_: reply) as (mock, sections):
        for reasoning in ("auto", True, {"budget": 2000}):
            run = mill.run(["a"], sampling={"reasoning": reasoning, "max_new_tokens": "auto"}, **sections)
            assert (run["out_reasoning"], run["out_reasoning_tokens"], run["out_text"]) == (["2 + 2"], [7], ["4"])
        mill.run(["a"], "out", **sections)
        with pytest.raises(JobError, match="thinking is asked for"):
            mill.run(["a"], "out", sampling={"reasoning": True}, **sections)
    sent = [(body["max_tokens"], body.get("thinking", {}).get("type")) for _, _, body, _ in mock.seen[:3]]
    assert sent == [(4096, None), (32768, "adaptive"), (6096, "enabled")]


def test_structured_output_and_choices(mill):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]}
    replies = {"fits": '{"n": 3}', "breaks": '{"n": 7}', "pick": '{"choice": "no"}'}
    with anthropic(lambda _, text: anthropic_message(replies[text.split()[0]])) as (mock, sections):
        run = mill.run(["fits", "breaks"], sampling={"json_schema": schema}, **sections)
        assert (run["out_json"][0], run.error_codes) == ({"n": 3}, [None, "bad_output"])
        chosen = mill.run(["pick"], task={"kind": "choose", "choices": ["yes", "no"]}, **sections)
    assert (chosen["out_choice"], chosen["out_choice_index"]) == (["no"], [1])
    first, last = (mock.seen[at][2]["output_config"]["format"]["schema"] for at in (0, -1))
    assert first["additionalProperties"] is False and "maximum" not in first["properties"]["n"]
    assert last["properties"] == {"choice": {"enum": ["yes", "no"]}}


def test_calls_and_their_results(mill):
    tools = [{"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}]
    call = {"id": "functions.add:0", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    earlier = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    rows = [{"messages": [*HELLO, *earlier, {"role": "user", "content": text}]} for text in ("whole", "cut")]
    reasons = {"whole": "tool_use", "cut": "max_tokens"}
    with anthropic(lambda _, text: anthropic_message(use("add", "t", a=2), reason=reasons[text])) as (mock, sections):
        run = mill.run(rows, prompt={"tools": tools}, sampling={"tool_choice": "add"}, **sections)
    assert run["out_tool_calls"][0] == [{"name": "add", "arguments": '{"a": 2}'}]
    assert run.error_codes == [None, "cut_short"]
    body = mock.seen[0][2]
    assert (
        body["tool_choice"] == {"type": "tool", "name": "add"} and body["tools"][0]["input_schema"]["type"] == "object"
    )
    assert [message["content"] for message in body["messages"][1:3]] == [
        [use("add", "call_1_0", a=1)],
        [{"type": "tool_result", "tool_use_id": "call_1_0", "content": "1"}],
    ]


def test_an_episode_returns_signed_thoughts_and_pays_for_every_turn(mill):
    mill.write("tools.py", 'def double(n: int) -> int:\n    """Double it."""\n    return 2 * n\n')
    hidden = {"type": "redacted_thinking", "data": "sealed"}
    calling = [THOUGHT, hidden, use("double", "toolu_1", n=2), use("double", "toolu_2", n=3)]
    replies = [anthropic_message(*calling, reason="tool_use"), *map(anthropic_message, ["4 and 6", "Thanks", "Bye"])]
    episode = {"tools": "tools.py", "user": {"system": "Be a customer.", "turns": 1}}
    with anthropic(lambda number, _: replies[number], price=PRICE) as (mock, sections):
        run = mill.run(["Double 2 and 3"], episode=episode, **sections)
    assert (run["out_text"], run["out_turns"], run["out_cost"]) == (["Bye"], [3], [4 * 20])
    results = [{"type": "tool_result", "tool_use_id": f"toolu_{n}", "content": str(2 * n + 2)} for n in (1, 2)]
    for _, _, body, _ in mock.seen[1::2]:
        assert body["messages"][1:3] == [
            {"role": "assistant", "content": calling},
            {"role": "user", "content": results},
        ]


def test_lines_of_a_batch_file(mill):
    rows = lines({"messages": HELLO}, {"messages": HELLO, "temperature": 0}, {"messages": HELLO, "top_p": 0.5})
    with anthropic() as (_, sections):
        run = mill.run(rows, input={"format": "openai_batch"}, **sections)
    assert run.error_codes == [None, "bad_setting", "server_refused"]
    assert exported(run)[0]["response"]["body"]["choices"][0]["message"]["content"] == HELLO[0]["content"].upper()


@pytest.mark.parametrize("fault", [529, 500, "half", "junk"])
def test_passing_faults_cost_no_row(mill, fault):
    with anthropic(lambda number, _: None if number else fault) as (mock, sections):
        assert mill.run(["a"], **sections)["out_text"] == ["A"] and len(mock.seen) == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((400, {"error": {"message": "Your credit balance is too low to access the Anthropic API."}}), "no credit"),
        ((429, {"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}), "no credit"),
        (402, "no credit"),
        (401, "api_key_env"),
        (400, "whatever the row"),
    ],
)
def test_statuses_that_end_the_job(mill, fault, message):
    with anthropic(lambda *_: fault) as (_, sections), pytest.raises(JobError, match=message):
        mill.run(["a"], **sections)


def test_a_server_that_is_not_there(mill):
    with pytest.raises(RunError, match="cannot be reached"):
        mill.run(["a"], **served(f"http://127.0.0.1:{free_port()}", api="anthropic", retries=0))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sampling.temperature", 0),
        ("sampling.top_p", 0.9),
        ("sampling.logprobs", True),
        ("sampling.regex", "a"),
        ("sampling.columns.top_k", "prompt"),
        ("sampling.reasoning.budget", 100),
        ("sampling.json_schema", {"properties": {"a": {}}}),
        ("prompt.chat", False),
        ("prompt.chat_options.enable_thinking", True),
    ],
)
def test_plan_refuses_what_the_api_lacks(mill, key, value):
    job = mill.job(["a"], **served(f"http://127.0.0.1:{free_port()}", api="anthropic"))
    with pytest.raises(JobError, match=f"^{key}: .*Anthropic's API"):
        dry_run(load_job(job, [f"{key}={json.dumps(value)}"]))


def _ambient(elsewhere):
    """Variables that either SDK would take a key, an address or a header from."""
    values = dict.fromkeys(["API_KEY", "AUTH_TOKEN", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "PROFILE"], "ambient")
    values |= {"BASE_URL": elsewhere, "CUSTOM_HEADERS": "X-Own: ambient\nAuthorization: ambient", "LOG": "debug"}
    proxies = {"HTTP_PROXY": elsewhere, "http_proxy": elsewhere, "NO_PROXY": "", "no_proxy": ""}
    return proxies | {f"{sdk}_{name}": value for sdk in ("OPENAI", "ANTHROPIC") for name, value in values.items()}


@pytest.mark.parametrize("api", ["anthropic", "openai"])
def test_a_client_takes_nothing_from_the_environment_and_stays_with_its_host(api, monkeypatch):
    sdk = import_sdk(api)  # It sets up its logging as it is imported.
    with mock_server() as other, mock_server(fault=lambda *_: 307) as mock:
        mock.location = f"{other.url}/messages"
        for name, value in (_ambient(other.url) | {"KEY": SECRET}).items():
            monkeypatch.setenv(name, value)
        for key_name in ("KEY", None):
            with sdk_client(Server(urls=mock.url, api=api, api_key_env=key_name), f"{mock.url}?version=1") as client:
                create = (client.messages if api == "anthropic" else client.chat.completions).create
                with pytest.raises(sdk.APIStatusError, check=lambda error: error.status_code == 307):
                    create(model="m", max_tokens=1, messages=HELLO)
                with pytest.raises(Exception) as refusal:
                    client.post(mock.location, body={"messages": HELLO}, cast_to=object)
                assert "another host" in f"{refusal.value} {refusal.value.__cause__}"
    assert [key for *_, key in mock.seen] == [f"Bearer {SECRET}", None] and not other.seen
    assert "ambient" not in str(mock.headers) and mock.headers[0][0].endswith("?version=1")


@pytest.mark.slow
def test_the_command_keeps_the_key_to_itself(spawning_mill):
    mill, faults = spawning_mill, {"refused": 400, "broken": 500}
    with mock_server() as other, anthropic(lambda _, text: faults.get(text), api_key_env="KEY", retries=0) as started:
        mock, sections = started
        job = mill.job(["fine", *faults], "out", **sections)
        done = mill.command("run", job, "--verbose", env=os.environ | _ambient(other.url) | {"KEY": SECRET})
    assert done.returncode == 3 and {key for *_, key in mock.seen} == {f"Bearer {SECRET}"} and not other.seen
    files = [path.read_bytes() for path in (mill.folder / "out").rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in data for data in [*files, done.stderr.encode(), done.stdout.encode()])
    assert "no, Bearer ***" in done.stderr
