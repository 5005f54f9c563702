"""A provider on loopback that keeps a bill. It speaks OpenAI's and Anthropic's APIs, live and in batches.

Requests are validated by the SDKs' types of parameters, and replies are built from their models.
"""

import http.server
import json
import re
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.parser import BytesParser
from email.utils import formatdate
from functools import cache
from itertools import count
from urllib.parse import parse_qsl, urlsplit

from anthropic.types import ErrorResponse, Message
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse
from openai.types import Batch, BatchCreateParams, CreateEmbeddingResponse, EmbeddingCreateParams, FileObject
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter

from tests.support.mill import merged

KEY, KEY_VARIABLE = "sk-dummy-0123456789", "BILLING_KEY"
# For a million tokens. Dear, so that amounts are easy to read.
PRICE = {"input": 1000.0, "cached_input": 100.0, "output": 4000.0}
CACHED_TOKENS, THOUGHT_TOKENS = 2, 1
_PARAMETERS = {
    "/v1/chat/completions": CompletionCreateParamsNonStreaming,
    "/v1/embeddings": EmbeddingCreateParams,
    "/v1/messages": MessageCreateParamsNonStreaming,
    "/v1/batches": BatchCreateParams,
}
_ANTHROPIC_ERRORS = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error", 500: "api_error"}


def answer_to(prompt):
    # U+2028 ends a line for `str.splitlines`, and none in JSON Lines.
    return f"re:\u2028{prompt}"


@dataclass
class StoredBatch:
    id: str
    api: str
    created: float
    # (custom_id, path, body)
    requests: list
    fields: dict = field(default_factory=dict)
    # Why it has failed as a whole, as OpenAI's errors.
    errors: list = field(default_factory=list)
    # (is_success, line), once it has ended.
    results: list | None = None
    is_archived: bool = False


class Provider:
    """The state of one account. Its clock is years behind, and moves on by `tick` seconds with each call."""

    def __init__(self, api):
        self.api, self.url, self.lock = api, "", threading.RLock()
        self.reset()

    def reset(self):
        # (prompt, cost)
        self.bill, self.calls, self.mistakes = [], [], []
        self.batches, self.files, self._ids = {}, {}, count()
        self.now, self.tick = 1_500_000_000.0, 100.0
        # How long a batch takes, and how long the list takes to show it.
        self.batch_seconds, self.list_seconds = 250.0, 0.0
        # The most requests in batches that have not ended.
        self.queue_size = float("inf")
        self.tries = Counter()
        # Given a prompt and which try this is: a status, "expired", "canceled", or "malformed" for its whole batch.
        self.outcome = lambda prompt, attempt: 200
        # Given a call's number, method and path: None, a status, "drop" before it takes effect, or after that "lose"
        # for no reply, "cut" for half of one, or a status as text.
        self.fault = lambda number, method, path: None

    @property
    def total(self):
        return sum(cost for _, cost in self.bill)

    @property
    def billed(self):
        return Counter(prompt for prompt, _ in self.bill)

    def settings(self, batch=False, max_cost=None, hardware=None, **server):
        """The sections of a job that buys here."""
        server = {"urls": [self.url], "api": self.api, "api_key_env": KEY_VARIABLE, "price": PRICE, **server}
        own = {"backend": "server", "accelerator": None, "threads": None, "server": server | {"batch": batch}}
        return {"model": {"uri": "paid"}, "hardware": merged(own, hardware or {}), "budget": {"max_cost": max_cost}}

    def add_strangers_batch(self, size):
        body = {"model": "paid", "max_tokens": 8, "messages": [{"role": "user", "content": "a stranger's"}]}
        path = "/v1/messages" if self.api == "anthropic" else "/v1/chat/completions"
        fields = {"endpoint": path, "input_file_id": "file-x", "completion_window": "24h"}
        return self._add_batch([(f"request-{at}", path, body) for at in range(size)], fields)

    def finish(self):
        """Let every batch end."""
        self.now += min(self.batch_seconds, 1e6)
        self.batch_seconds = 250.0 if self.batch_seconds == float("inf") else self.batch_seconds
        self._work()

    def handle(self, method, path, query, content_type, data):
        """The reply's status and its body."""
        self._work()
        name, _, rest = path.removeprefix("/v1/").removeprefix("messages/").partition("/")
        batch = self.batches.get(rest.partition("/")[0])
        match method, name, rest.partition("/")[2]:
            case "GET", "models", _:
                return 200, {"object": "list", "data": []}
            case "POST", "chat" | "embeddings" | "messages", _:
                return self._reply(path, json.loads(data), is_batch=False)
            case "POST", "files", _:
                return 200, self._add_file(content_type, data)
            case "GET", "files", "content" if rest.partition("/")[0] in self.files:
                return 200, self.files[rest.partition("/")[0]]
            case "POST", "batches", _:
                return self._create(json.loads(data))
            case "GET", "batches", _ if not rest:
                return 200, self._page(query)
            case "GET", "batches", "" if batch:
                return 200, self._shown(batch)
            case "GET", "batches", "results" if batch:
                return 200, _lines(line for _, line in batch.results)
        return 404, self.error(404)

    def error(self, status, message=None):
        message = message or f"error {status}, with the key {KEY}"
        if self.api == "openai":
            return {"error": {"message": message, "type": "error", "param": None, "code": None}}
        error = {"type": _ANTHROPIC_ERRORS.get(status, "api_error"), "message": message}
        return _built(ErrorResponse, type="error", error=error)

    def _reply(self, path, body, is_batch, status=None):
        _validate(path, body)
        prompt = _prompt_of(body)
        if (status := status or self._outcome_of(prompt)) != 200:
            return status, self.error(status)
        # As dear as a request can be: a token for each byte, and all that its limit allows.
        tokens = len(prompt.encode()) + CACHED_TOKENS
        new = min(64, body.get("max_tokens") or body.get("max_completion_tokens") or 0)
        cached = CACHED_TOKENS * bool(new)
        cost = (tokens - cached) * PRICE["input"] + cached * PRICE["cached_input"] + new * PRICE["output"]
        if prompt != "a stranger's":
            self.bill.append((prompt, cost / 1e6 / (2 if is_batch else 1)))
        if path == "/v1/embeddings":
            data = [{"object": "embedding", "index": 0, "embedding": [float(len(prompt)), float(ord(prompt[-1]))]}]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return 200, _built(CreateEmbeddingResponse, object="list", model="paid", data=data, usage=usage)
        if path == "/v1/messages":
            usage = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached, "output_tokens": new}
            usage["output_tokens_details"] = {"thinking_tokens": THOUGHT_TOKENS}
            fields = {"content": [{"type": "text", "text": answer_to(prompt)}], "stop_reason": "end_turn"}
            return 200, _built(Message, id="msg", type="message", role="assistant", model="paid", usage=usage, **fields)
        usage = {"prompt_tokens": tokens, "completion_tokens": new, "total_tokens": tokens + new}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        usage["completion_tokens_details"] = {"reasoning_tokens": THOUGHT_TOKENS}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer_to(prompt)}}
        fields = {"id": "chat", "object": "chat.completion", "created": int(self.now), "model": "paid"}
        return 200, _built(ChatCompletion, choices=[choice], usage=usage, **fields)

    def _outcome_of(self, prompt):
        self.tries[prompt] += 1
        return self.outcome(prompt, self.tries[prompt])

    def _add_file(self, content_type, data):
        form = BytesParser().parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode() + data)
        parts = {part.get_param("name", header="content-disposition"): part for part in form.get_payload()}
        assert parts["purpose"].get_payload() == "batch"
        assert parts["file"].get_filename().endswith(".jsonl")
        self.files[name := f"file-{next(self._ids)}"] = content = parts["file"].get_payload(decode=True)
        fields = {"object": "file", "purpose": "batch", "status": "processed", "filename": "batch.jsonl"}
        return _built(FileObject, id=name, bytes=len(content), created_at=int(self.now), **fields)

    def _create(self, body):
        if self.api == "openai":
            _validate("/v1/batches", body)
            lines = list(map(json.loads, self.files[body["input_file_id"]].splitlines()))
            assert {(line["method"], line["url"]) for line in lines} == {("POST", body["endpoint"])}
            requests = [(line["custom_id"], line["url"], line["body"]) for line in lines]
        else:
            requests = [(one["custom_id"], "/v1/messages", one["params"]) for one in body.pop("requests")]
        assert len({name for name, _, _ in requests}) == len(requests) > 0
        assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) for name, _, _ in requests)
        queued = sum(len(one.requests) for one in self.batches.values() if one.results is None)
        is_full = queued + len(requests) > self.queue_size
        if is_full and self.api == "anthropic":
            return 429, self.error(429)
        batch = self._add_batch(requests, body)
        batch.errors = [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}] * is_full or [
            {"code": "invalid_request", "line": number, "message": "This line is malformed"}
            for number, (_, _, request) in enumerate(requests, 1)
            if self.outcome(_prompt_of(request), 0) == "malformed"
        ]
        reply = self._shown(batch) | ({"status": "validating", "errors": None} if self.api == "openai" else {})
        batch.results = [] if batch.errors else None
        return 200, reply

    def _add_batch(self, requests, fields):
        batch = StoredBatch(f"batch_{next(self._ids)}", self.api, self.now, requests, fields)
        self.batches[batch.id] = batch
        return batch

    def _work(self):
        for batch in self.batches.values():
            if batch.results is None and self.now >= batch.created + self.batch_seconds:
                batch.results = [self._result(*request) for request in reversed(batch.requests)]
                for name, wanted in (("output", True), ("error", False)):
                    if lines := [line for is_success, line in batch.results if is_success == wanted]:
                        self.files[f"{batch.id}-{name}"] = _lines(lines)

    def _result(self, custom_id, path, body):
        outcome = self._outcome_of(_prompt_of(body))
        status, reply = self._reply(path, body, True, outcome) if isinstance(outcome, int) else (None, None)
        if self.api == "anthropic":
            result = {"type": "succeeded", "message": reply} if status == 200 else {"type": "errored", "error": reply}
            result = result if status else {"type": outcome}
            return status == 200, _built(MessageBatchIndividualResponse, custom_id=custom_id, result=result)
        # The SDK has no type for these lines. They are as OpenAI's guide shows them.
        response = status and {"status_code": status, "request_id": "request", "body": reply}
        error = None if status else {"code": f"batch_{outcome}", "message": f"The batch was {outcome}."}
        return status == 200, {"id": "line", "custom_id": custom_id, "response": response, "error": error}

    def _shown(self, batch):
        results, size = batch.results, len(batch.requests)
        succeeded = sum(is_success for is_success, _ in results or ())
        if self.api == "anthropic":
            counts = Counter(line["result"]["type"] for _, line in results or ())
            counts = {name: counts[name] for name in ("succeeded", "errored", "canceled", "expired")}
            has_results = results is not None and not batch.is_archived
            return _built(
                MessageBatch,
                id=batch.id,
                type="message_batch",
                created_at=datetime.fromtimestamp(batch.created, UTC),
                expires_at=datetime.fromtimestamp(batch.created + 86_400, UTC),
                processing_status="in_progress" if results is None else "ended",
                request_counts=counts | {"processing": size * (results is None)},
                results_url=f"{self.url}/messages/batches/{batch.id}/results" if has_results else None,
            )
        files = {f"{name}_file_id": f"{batch.id}-{name}" for name in ("output", "error")}
        exists = {"output_file_id": succeeded, "error_file_id": len(results or ()) - succeeded}
        codes = {(line["error"] or {}).get("code") for _, line in results or ()}
        ended = "expired" if "batch_expired" in codes else "cancelled" if "batch_canceled" in codes else "completed"
        return _built(
            Batch,
            id=batch.id,
            object="batch",
            created_at=int(batch.created),
            status="failed" if batch.errors else "in_progress" if results is None else ended,
            errors={"object": "list", "data": batch.errors} if batch.errors else None,
            request_counts={"total": size, "completed": succeeded, "failed": exists["error_file_id"]},
            **{name: file for name, file in files.items() if exists[name]},
            **batch.fields,
        )

    def _page(self, query):
        """Pages are short, so that every search meets more than one."""
        listed = [one for one in reversed(self.batches.values()) if self.now >= one.created + self.list_seconds]
        after = query.get("after") or query.get("after_id")
        start = [one.id for one in listed].index(after) + 1 if after else 0
        data = list(map(self._shown, listed[start : start + 2]))
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
        return {"object": "list", "data": data, "has_more": start + 2 < len(listed), **ends}


@contextmanager
def billing_server(api):
    """A `Provider` at its `url`. Export `KEY` as `KEY_VARIABLE` to reach it."""
    provider = Provider(api)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def serve(self):
            data, url = self._body(), urlsplit(self.path)
            with provider.lock:
                provider.calls.append((self.command, url.path))
                provider.now += provider.tick
                number = len(provider.calls) - 1
            fault = provider.fault(number, self.command, url.path)
            with provider.lock:
                status, body = self._answer(fault, url, data)
            if fault in ("drop", "lose"):
                self.close_connection = True
                return
            if isinstance(fault, str) and fault.isdigit():
                status, body = int(fault), provider.error(int(fault))
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response_only(status)
            headers = {"Content-Type": "application/json", "Content-Length": len(data)}
            for name, value in (headers | {"Date": formatdate(provider.now, usegmt=True)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.close_connection = fault == "cut"
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

        def _answer(self, fault, url, data):
            if fault == "drop" or isinstance(fault, int) or data is None:
                return fault if isinstance(fault, int) else 400, provider.error(fault)
            if KEY not in (self.headers.get("X-Api-Key"), self.headers.get("Authorization", "").partition(" ")[2]):
                return 401, provider.error(401, "no valid key")
            try:
                query = dict(parse_qsl(url.query))
                return provider.handle(self.command, url.path, query, self.headers.get("Content-Type"), data)
            except Exception:
                provider.mistakes.append(traceback.format_exc())
                return 400, provider.error(400, "the request does not fit the SDK's types")

        def _body(self):
            """None if the client was killed while it sent the request."""
            size = int(self.headers.get("Content-Length", 0))
            return data if len(data := self.rfile.read(size)) == size else None

        do_GET = do_POST = serve

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            """Killed clients leave broken connections."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        provider.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield provider
        finally:
            server.shutdown()
    assert not provider.mistakes, provider.mistakes[0]


def _prompt_of(body):
    content = body["input"] if "input" in body else body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def _built(model, /, **fields):
    return model.model_validate(fields).model_dump(mode="json", exclude_unset=True)


def _lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode()


@cache
def _adapter(path):
    return TypeAdapter(_PARAMETERS[path])


def _validate(path, body):
    assert _consumed(_adapter(path).validate_python(body)) == body, f"the SDK's types lack a field: {body}"


def _consumed(value):
    """pydantic validates an iterable only as it is read."""
    if isinstance(value, dict):
        return {name: _consumed(inner) for name, inner in value.items()}
    return list(map(_consumed, value)) if isinstance(value, list | Iterator) else value
