import base64

import numpy as np
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from rowmill.runner.audit.verify import verify
from rowmill.schemas import JobError
from tests.support.batch_files import HELLO, exported, lines
from tests.support.models import generate_alone, load_reference, tokenizer_of

BATCH = {"format": "openai_batch"}


@pytest.fixture
def chatting(mill, zoo):
    mill.model = zoo.folder("llama", tokenizer={"chat": True})
    return mill


@pytest.mark.usefixtures("in_float32")
def test_each_line_has_its_own_parameters(chatting):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [1, 2]}}}
    requests = lines(
        {"messages": HELLO, "max_completion_tokens": 5, "logprobs": True, "frequency_penalty": 0.0, "stop": None},
        {"messages": HELLO, "n": 3, "temperature": 1, "seed": 4},
        {"prompt": ["a stone", "the river", "a stone"], "max_tokens": 3, "n": 2},
        {"prompt": [5, 6, 7], "max_tokens": 2},
        {"messages": HELLO, "response_format": form},
    )
    run = chatting.run(requests, "out", input=BATCH)
    replies = exported(run)
    assert [(line["custom_id"], line["error"], line["response"]["status_code"]) for line in replies] == [
        (f"r{n}", None, 200) for n in range(5)
    ]
    kinds = [ChatCompletion, ChatCompletion, Completion, Completion, ChatCompletion]
    plain, sampled, listed, ids, formed = (
        kind.model_validate(line["response"]["body"], strict=True) for kind, line in zip(kinds, replies, strict=True)
    )
    model, tokenizer = load_reference(chatting.model), tokenizer_of(chatting.model)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    tokens, logprobs = generate_alone(model, prompt, 5)
    assert plain.choices[0].message.content == tokenizer.decode(tokens) == run["out_text"][0]
    assert [each.logprob for each in plain.choices[0].logprobs.content] == pytest.approx(logprobs, abs=1e-4)
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens, plain.choices[0].finish_reason) == (
        len(prompt),
        5,
        "length",
    )
    assert len({choice.message.content for choice in sampled.choices}) == 3
    expected = [
        tokenizer.decode(generate_alone(model, tokenizer.encode(text), 3)[0]) for text in requests[2]["body"]["prompt"]
    ]
    assert [(each.index, each.text) for each in listed.choices] == list(
        enumerate(text for text in expected for _ in range(2))
    )
    assert ids.choices[0].text == tokenizer.decode(generate_alone(model, [5, 6, 7], 2)[0])
    assert formed.choices[0].message.content in ("1", "2")
    assert verify(str(run.folder), 5, 0, ())["problems"] == []
    again = chatting.run(requests[::-1], "out", input=BATCH)
    assert (again.result.rows_computed, again["out_response"]) == (0, run["out_response"][::-1])


def test_what_cannot_be_honoured_is_that_lines_error(chatting):
    wrong = {
        "unsupported_parameter: audio": {"messages": HELLO, "audio": {"voice": "alloy"}},
        "bad_setting: presence_penalty": {"messages": HELLO, "presence_penalty": 5},
        "bad_tools": {"messages": HELLO, "tools": [{"type": "function"}]},
        "bad_tools: tool_choice": {"messages": HELLO, "tool_choice": "required"},
        "unsupported_parameter: chat_template_kwargs": {
            "messages": HELLO,
            "chat_template_kwargs": {"chat_template": "x"},
        },
        "unsupported_parameter: echo": {"prompt": "a", "echo": True},
        "bad_setting: max_tokens": {"prompt": "a", "max_tokens": -1},
        "bad_setting: json_schema": {
            "prompt": "a",
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}},
        },
        "bad_messages": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "bad_request: /v1/embeddings": {"input": "a"},
        "bad_request: the body needs prompt": {},
        "prompt_too_long": {"prompt": "a " * 300},
    }
    requests = [*lines({"prompt": "a"}, *wrong.values()), {"url": "/v1/completions"}]
    good, *failed = exported(chatting.run(requests, input=BATCH))
    assert good["error"] is None
    for line, start in zip(failed, [*wrong, "bad_request: in rows.jsonl, the line has no custom_id"], strict=True):
        assert line["response"] is None and "{code}: {message}".format(**line["error"]).startswith(start)


def test_other_addresses_of_the_same_request(chatting):
    chat = {"messages": [{"role": "system", "content": "Grind"}, *HELLO], "max_tokens": 5}
    response = {"instructions": "Grind", "max_output_tokens": 5}
    bodies = {
        "/v1/chat/completions": chat,
        "/chat/completions": chat | {"top_p": 0, "temperature": 1, "parallel_tool_calls": False},
        "/openai/deployments/d/chat/completions?api-version=1": chat,
        "/v1/responses": response | {"input": "the mill"},
        "/responses": response | {"input": [{"role": "user", "content": [{"type": "input_text", "text": "the mill"}]}]},
    }
    run = chatting.run(
        [{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()], input=BATCH
    )
    tokenizer = tokenizer_of(chatting.model)
    prompt = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True, return_dict=False)
    expected = tokenizer.decode(generate_alone(load_reference(chatting.model), prompt, 5)[0])
    assert run["out_text"] == [expected] * 5
    reply = Response.model_validate(exported(run)[3]["response"]["body"], strict=True)
    assert (reply.output_text, reply.status, reply.usage.input_tokens) == (expected, "incomplete", len(prompt))


def test_what_a_line_does_not_get_is_counted(chatting):
    requests = lines(
        {"messages": HELLO, "max_tokens": 10**6},
        {
            "messages": HELLO,
            "stop": ["x"],
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}},
        },
        {"messages": HELLO, "reasoning_effort": "low"},
        {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "grind"}}]},
        {"messages": HELLO, "chat_template_kwargs": {"dated": True}},
    )
    run = chatting.run(requests, input=BATCH)
    assert run.error_codes == [None, None, None, "bad_tools", None]
    assert run.notices == dict.fromkeys(["lowered_limit", "unused_stop", "unused_options"], 1)
    assert run["out_prompt_tokens"][0] + len(run["out_token_ids"][0]) <= 256
    assert run["out_prompt_tokens"][4] > run["out_prompt_tokens"][0]


def test_embeddings(mill):
    expected = mill.run(["a stone", "the river"], task={"kind": "embed"})["out_embedding"]
    mill.write_rows(
        lines(
            {"input": ["a stone", "the river"]},
            {"input": "the river", "encoding_format": "base64"},
            {"input": "a", "dimensions": 3000},
        )
    )
    run = mill.run(input=BATCH, sampling=None, hardware={"max_batch_rows": 1})
    listed, packed, refused = exported(run)
    parsed = CreateEmbeddingResponse.model_validate(listed["response"]["body"], strict=True)
    assert np.allclose([each.embedding for each in parsed.data], expected, atol=1e-5)
    assert (
        np.frombuffer(base64.b64decode(packed["response"]["body"]["data"][0]["embedding"]), "<f4").tolist()
        == run["out_embedding"][1]
    )
    assert refused["error"]["message"].startswith("dimensions")


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (lines({"prompt": "a"}) * 2, {}, "rows 0 and 1"),
        (["a"], {}, "not an OpenAI Batch file"),
        (lines({"prompt": "a"}), {"prompt": {"template": "x"}}, "prompt.template: the lines"),
    ],
)
def test_refusals(mill, rows, settings, message):
    with pytest.raises(JobError, match=message):
        mill.run(rows, input=BATCH, **settings)
