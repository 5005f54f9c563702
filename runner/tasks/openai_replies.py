"""Builds the response body for a line of an OpenAI Batch file. `export` adds the model, the ids and the time."""

import base64
import struct
from collections.abc import Iterable
from typing import Any

from rowmill.backends.model.text import Tokenizer
from rowmill.runner.tasks.base import Cells
from rowmill.runner.tasks.encode import truncate_embedding
from rowmill.runner.tasks.openai_requests import CHAT, EMBEDDINGS, RESPONSES, BatchRequest
from rowmill.schemas.digests import digest

Body = dict[str, Any]


def reply_body(request: BatchRequest, choices: list[Cells], prompt: int, key: str, tokenizer: Tokenizer | None) -> Body:
    """`choices` has the cells of every choice or embedding, and `prompt` is the number of prompt tokens."""
    if request.url == EMBEDDINGS:
        data = [_embedding(index, cells["embedding"], request) for index, cells in enumerate(choices)]
        return {"object": "list", "data": data, "usage": {"prompt_tokens": prompt, "total_tokens": prompt}}
    new = sum(cells.get("new_tokens") or len(cells.get("token_ids") or ()) for cells in choices)
    thought = {"reasoning_tokens": sum(cells.get("reasoning_tokens") or 0 for cells in choices)}
    bodies = [_choice(index, cells, request, key, tokenizer) for index, cells in enumerate(choices)]
    if request.url == RESPONSES:
        read = {"input_tokens": prompt, "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
        written = {"output_tokens": new, "output_tokens_details": thought}
        return _response(bodies[0], request) | {"usage": read | written | {"total_tokens": prompt + new}}
    usage: Body = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    usage |= {"completion_tokens_details": thought} if "reasoning" in choices[0] else {}
    kind = "chat.completion" if request.url == CHAT else "text_completion"
    return {"object": kind, "choices": bodies, "usage": usage}


def _embedding(index: int, embedding: Iterable[float], request: BatchRequest) -> Body:
    values = truncate_embedding(list(map(float, embedding)), request.dimensions)
    vector = base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode() if request.base64 else values
    return {"object": "embedding", "index": index, "embedding": vector}


def _choice(index: int, cells: Cells, request: BatchRequest, key: str, tokenizer: Tokenizer | None) -> Body:
    calls = (cells.get("tool_calls") or [])[: None if request.parallel_calls else 1]
    reason = "length" if cells["finish_reason"] == "length" else "tool_calls" if calls else "stop"
    logprobs = _logprobs(cells, request, tokenizer) if request.logprobs and tokenizer else None
    # The name that DeepSeek's API, SGLang and llama.cpp give it.
    thought = {"reasoning_content": cells["reasoning"]} if cells.get("reasoning") else {}
    if request.url not in (CHAT, RESPONSES):
        return {"index": index, "finish_reason": reason, "text": cells["text"], **thought, "logprobs": logprobs}
    message = {"role": "assistant", "content": cells["text"] or (None if calls else ""), **thought}
    for at, call in enumerate(calls):
        entry = {"id": f"call_{digest(key, index, at)[:24]}", "type": "function", "function": call}
        message.setdefault("tool_calls", []).append(entry)
    return {"index": index, "finish_reason": reason, "message": message, "logprobs": logprobs}


def _logprobs(cells: Cells, request: BatchRequest, tokenizer: Tokenizer) -> Body:
    # The end token is no part of the text, nor is a thought.
    count = len(cells["token_ids"])
    kept = slice(cells.get("reasoning_tokens") or 0, count - (cells["finish_reason"] == "eos"))
    empty: list[list[Any]] = [[]] * count
    ids, values = (cells[name].as_py() if name in cells else empty for name in ("top_token_ids", "top_logprobs"))

    def decode(tokens: list[int], logprobs: list[float]) -> list[tuple[str, float]]:
        return [(tokenizer.decode([token]), value) for token, value in zip(tokens, logprobs, strict=True)]

    def entry(text: str, value: float) -> Body:
        return {"token": text, "logprob": value, "bytes": list(text.encode()) if request.url == RESPONSES else None}

    chosen = decode(cells["token_ids"][kept], cells["token_logprobs"][kept])
    tops = list(map(decode, ids[kept], values[kept]))
    if request.url in (CHAT, RESPONSES):
        pairs = zip(chosen, tops, strict=True)
        return {"content": [entry(*pair) | {"top_logprobs": [entry(*other) for other in top]} for pair, top in pairs]}
    body: Body = {"tokens": [text for text, _ in chosen], "token_logprobs": [value for _, value in chosen]}
    # Of tokens that decode to the same text, the likeliest is kept.
    best = [{text: max(value for same, value in top if same == text) for text, _ in top} for top in tops]
    return body | ({"top_logprobs": best} if "top_logprobs" in cells else {})


def _response(choice: Body, request: BatchRequest) -> Body:
    """A chat completion's choice in the form of /v1/responses."""
    message, is_cut = choice["message"], choice["finish_reason"] == "length"
    status, output = "incomplete" if is_cut else "completed", []
    if thought := message.get("reasoning_content"):
        output.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
    if message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        text |= {"logprobs": choice["logprobs"]["content"]} if choice["logprobs"] else {}
        output.append({"type": "message", "role": "assistant", "status": status, "content": [text]})
    for call in message.get("tool_calls", ()):
        output.append({"type": "function_call", "call_id": call["id"], "status": "completed", **call["function"]})
    named = request.sampling.tool_choice
    functions = (tool.get("function", tool) for tool in request.options.get("tools", ()))
    return {
        "object": "response",
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output,
        "parallel_tool_calls": request.parallel_calls and "tools" in request.options,
        "tool_choice": named if named in ("auto", "none", "required") else {"type": "function", "name": named},
        "tools": [{"parameters": None, "strict": None} | function | {"type": "function"} for function in functions],
    }
