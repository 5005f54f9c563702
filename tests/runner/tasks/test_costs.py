"""`price` and `extra_body`: what rows cost, and which edits buy them again."""

import json

import pytest
from openai.types import CompletionUsage

from rowmill.backends.server.apis import api_of
from rowmill.backends.types.requests import GenerateRequest, Sample, SamplingParams
from rowmill.backends.types.results import Usage
from rowmill.runner.audit.verify import verify
from rowmill.schemas import JobError
from rowmill.schemas.hardware import Price, Server
from tests.support.batch_files import HELLO, lines
from tests.support.inference_servers import mock_server, served
from tests.support.servers import SECRET, free_port

# 1 for a prompt's token, and 10 for a new one. The mock counts a token for each character, and two new ones.
PRICE = {"input": 1e6, "cached_input": 5e5, "output": 1e7}


def reply(reason="stop", **usage):
    counted = {"usage": CompletionUsage(**usage).to_dict()} if usage else {}
    return 200, {"choices": [{"message": {"content": "a"}, "finish_reason": reason}]} | counted


def test_the_price_of_each_kind_of_token():
    usage = Usage(1_000_000, 100_000, cached_tokens=400_000, cache_write_tokens=200_000)
    assert Price(input=2, cached_input=1, output=10).cost(usage) == pytest.approx(0.8 + 0.4 + 0.5 + 1)
    assert Price(input=2, cache_write=4, output=10).cost(usage) == pytest.approx(0.8 + 0.8 + 0.8 + 1)
    assert Price(input=2, output=10).cost(Usage(1_000_000, 100_000, is_batch=True)) == 1.5


def test_each_row_has_what_it_cost(mill):
    counts = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    details = {"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": {"reasoning_tokens": 3}}
    replies = {"cached": reply(**counts, **details), "filtered": reply("content_filter", **counts), "refused": 400}
    replies["uncounted thought"] = reply(**counts | {"total_tokens": 17})
    with mock_server(fault=lambda _, text: replies.get(text)) as mock:
        run = mill.run([*replies, "twice", "twice"], **served(mock.url, price=PRICE))
    assert run["out_cost"] == [58, 60, None, 80, 25, 0] and run.error_codes[1:3] == ["server_refused"] * 2
    assert (run["out_cached_tokens"][0], run["out_reasoning_tokens"][0]) == (4, 3)


@pytest.mark.parametrize(("fault", "then"), [(reply(), 0), ("half", 21), ("junk", 21), (504, 21)])
def test_a_reply_without_usage_counts_at_its_bound(mill, fault, then):
    with mock_server(fault=lambda number, _: None if number else fault) as mock:
        run = mill.run(["a"], **served(mock.url, price=PRICE))
    assert run["out_cost"] == [1.25 * (len(json.dumps(mock.seen[0][2])) + 128) + 8 * 10 + then]


def test_a_batchs_reply_without_usage_is_not_free_either():
    server = Server(urls="http://127.0.0.1", price=PRICE, extra_body={"service_tier": "flex"})
    api, request = api_of(server), GenerateRequest((), SamplingParams(8), (Sample("key"),), content=HELLO)
    body = api.body(request, "m", None)
    assert body == {"model": "m", "messages": HELLO, "max_completion_tokens": 8, "temperature": 0} | server.extra_body
    assert server.price.cost(api.result(request, reply()[1]).usage) > 128 + 8 * 10
    assert api.max_usage(body | {"n": 3, "max_tokens": 20}).new_tokens == 60


def test_embeddings_and_lines_of_a_batch_file(mill):
    with mock_server(fault=lambda _, text: 400 if text == "bad" else None) as mock:
        embedded = mill.run(["abc"], task={"kind": "embed"}, **served(mock.url, price={"input": 1e6}))
        rows = lines({"prompt": ["a", "bb"]}, {"prompt": ["ccc", "bad"]})
        batch = mill.run(rows, input={"format": "openai_batch"}, **served(mock.url, price=PRICE))
    assert (embedded["out_cost"], batch["out_cost"], batch.error_codes) == ([3], [43, 23], [None, "server_refused"])


def test_a_price_or_a_limit_buys_no_row_again(mill):
    with mock_server() as mock:
        free = mill.run(["a"], "out", **served(mock.url))
        assert list(free.manifest["job"]["hardware"]["server"]) == list(Server.model_fields)[:6]
        priced = mill.run(["a"], "out", **served(mock.url, price=PRICE))
        assert ("out_cost" in free.table.column_names, priced["out_cost"]) == (False, [None])
        mill.run(["a", "b"], "out", **served(mock.url, price=PRICE))
        dearer = served(mock.url, price=PRICE | {"input": 2e6}, requests_per_minute=1e6, tokens_per_minute=1e9)
        run = mill.run(["a", "b", "c"], "out", **dearer)
        assert (run["out_cost"], mock.texts) == ([None, 21, 22], ["a", "b", "c"])
        assert verify(str(run.folder), 9, 0, ())["problems"] == []
        assert "out_cost" not in mill.run(["a", "b", "c"], "out", **served(mock.url)).table.column_names


def test_extra_body_is_sent_and_fingerprinted_without_its_secrets(mill, monkeypatch):
    monkeypatch.setenv("TENANT", "tenant-of-ours")
    extra = {"user": "${oc.env:TENANT}", "provider": {"api_key": SECRET}, "chat_template_kwargs": {"b": 2}}
    sections = {"prompt": {"chat_options": {"a": 1}}}
    echo = (400, {"error": f"no such key: {SECRET}"})
    with mock_server(fault=lambda _, text: echo if text == "b" else None) as mock:
        run = mill.run(["a", "b"], "out", **served(mock.url, extra_body=extra), **sections)
        sent = mock.seen[0][2]
        assert (sent["user"], sent["provider"]) == ("tenant-of-ours", {"api_key": SECRET})
        assert sent["chat_template_kwargs"] == {"a": 1, "b": 2} and run["out_error"][1].endswith("no such key: ***.")
        rotated = served(mock.url, extra_body=extra | {"provider": {"api_key": "another-key"}})
        assert mill.run(["a", "b"], "out", **rotated, **sections).result.rows_computed == 0
        for changed in (extra | {"user": "x"}, {}):
            with pytest.raises(JobError, match=r"hardware\.server\.extra_body was") as refusal:
                mill.run(["a", "b"], "out", **served(mock.url, extra_body=changed), **sections)
    stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert not any(secret in stored + str(refusal.value).encode() for secret in (SECRET.encode(), b"tenant-of-ours"))


def test_extra_body_does_not_overrule_a_row(mill):
    rows = lines({"messages": HELLO, "reasoning_effort": "high"}, {"messages": HELLO})
    with mock_server() as mock:
        sections = served(mock.url, extra_body={"reasoning_effort": "low"})
        run = mill.run(rows, input={"format": "openai_batch"}, **sections)
    assert "extra_body would replace" in run["out_error"][0] and run["out_error"][1] is None


@pytest.mark.parametrize(
    ("server", "sections", "message"),
    [
        ({"extra_body": {"max_tokens": 9}}, {}, "extra_body.max_tokens: sampling.max_new_tokens decides"),
        ({"extra_body": {"stream": True}}, {}, "extra_body.stream"),
        ({"extra_body": {"response_format": {}}}, {"sampling": {"choices": ["a"]}}, "sampling.choices decides"),
        ({"extra_body": {"chat_template_kwargs": {"a": 1}}}, {"prompt": {"chat_options": {"a": 2}}}, "kwargs.a"),
        ({"price": {"input": 1}}, {}, "price.output"),
        ({"price": {"input": 1, "cached_input": 2, "output": 1}}, {}, "cached_input: it is above"),
        ({"price": PRICE, "extra_body": {"cache_control": {"ttl": "1h"}}}, {}, "price.cache_write"),
        ({"urls": "http://me:secret@127.0.0.1:9", "api_key_env": "PATH"}, {}, "a login there and api_key_env"),
        ({"api": "anthropic"}, {"task": {"kind": "embed"}}, "no embeddings"),
    ],
)
def test_refusals(mill, server, sections, message):
    with pytest.raises(JobError, match=message):
        mill.run(["a"], **served(f"http://127.0.0.1:{free_port()}", **server), **sections)
