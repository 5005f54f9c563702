"""Parses a server's replies into results."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rowmill.backends.model.thought_markers import markers_opening, split_thought
from rowmill.backends.server import ollama
from rowmill.backends.server.protocol import (
    CHOICE_KEY,
    LLAMA_CPP,
    OLLAMA,
    Dialect,
    SingleRequest,
    is_chat,
    is_continued,
    supports_choices,
)
from rowmill.backends.types.outputs import ALTERNATIVE
from rowmill.backends.types.requests import EncodeRequest, SamplingParams, Thinking
from rowmill.backends.types.results import Encoding, Failure, FinishReason, Generation, Thought, ToolCall, Usage

FILTERED = "the server's content filter, or its model, refused the reply. Change the prompt."
# What providers call a reply that reached its limit, one that they withheld, and one that they could not finish.
_CUT = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_WITHHELD = ("content_filter", "refusal", "safety", "sensitive", "recitation", "prohibited_content", "blocklist")
_BROKEN = ("abort", "error", "insufficient_system_resource", "network_error")


def result_of(request: SingleRequest, reply: Any, dialect: Dialect, sent_stop: bool) -> Generation | Encoding | Failure:
    """The result in a decoded JSON reply. Raises ValueError if the reply is malformed."""
    try:
        reply = ollama.as_openai(reply) if dialect is OLLAMA else reply
        counts, usage = reply.get("usage") or {}, usage_of(reply)
        if isinstance(request, EncodeRequest):
            values = list(map(float, reply["data"][0]["embedding"]))
            if not (values and all(map(math.isfinite, values))):
                raise TypeError
            return Encoding(request.key, values, usage)
        choice, params, (key,) = reply["choices"][0], request.params, request.keys
        message = choice.get("message") or {}
        if message.get("refusal") or str(choice.get("finish_reason")).lower() in _WITHHELD:
            return Failure(key, f"server_refused: {FILTERED}", usage=usage)
        text = (choice["message"].get("content") or "") if is_chat(request) else choice["text"]
        # llama.cpp and SGLang use the first name, vLLM and Ollama the second. OpenAI only counts the tokens.
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        (text + thought).encode()  # Refuses what is not text, and half of a surrogate pair.
        if dialect is LLAMA_CPP and is_continued(request):
            text = _without_prefill(text, request.content[-1]["content"])  # type: ignore[index]
        if params.constraint and params.constraint.kind == "choices" and not supports_choices(dialect):
            text = choice_in(text)
        thought_tokens = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
        calls = tuple(_call(call["function"]) for call in message.get("tool_calls") or ())
        top = _alternatives(choice["logprobs"], params.top_logprobs) if params.top_logprobs else None
        reason = _reason(choice, params, sent_stop)
        result = Generation(key, text, None, _logprobs(choice), reason, usage, top=top, calls=calls)
        return finished(result, params, thought, thought_tokens)
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("it is not a reply to such a request") from None


def finished(result: Generation, params: SamplingParams, thought: str, thought_tokens: Any) -> Generation:
    """The result with its thought set apart, and cut at a stop string that the server was not told."""
    if params.thinking:
        return _cut_at_stop(with_thought(result, params.thinking, thought, thought_tokens), params.stop)
    if not (thought or thought_tokens):
        return result
    # The job has no column for the thought, but a reply without an answer must still fail.
    return replace(result, notes=("server_reasoning",), thought=Thought("", None, bool(result.text or result.calls)))


def count_in(reply: Any, *path: str) -> int | None:
    """The count of tokens at `path` in a reply, or None if there is no such count."""
    for name in path:
        reply = reply.get(name) if isinstance(reply, dict) else None
    return reply if type(reply) is int and 0 <= reply < 2**31 else None


def usage_of(reply: Any) -> Usage:
    """The usage in a reply of OpenAI's form, as far as it has any."""
    prompt, new = (count_in(reply, "usage", name) for name in ("prompt_tokens", "completion_tokens"))
    cached, written = (
        count_in(reply, "usage", "prompt_tokens_details", name) or 0 for name in ("cached_tokens", "cache_write_tokens")
    )
    thought = count_in(reply, "usage", "completion_tokens_details", "reasoning_tokens") or 0
    usage = Usage(prompt, new, cached, written, thought)
    # Some providers bill a thought, and count it only in the total.
    hidden = 0 if prompt is None or new is None else (count_in(reply, "usage", "total_tokens") or 0) - prompt - new
    return usage.plus(Usage(0, hidden)) if hidden > 0 else usage


def choice_in(text: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return "" + json.loads(text)[CHOICE_KEY]
    return text


def _call(function: dict[str, Any]) -> ToolCall:
    arguments = function["arguments"]
    call = ToolCall(
        function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    )
    "".join(call).encode()
    return call


def with_thought(result: Generation, markers: Thinking, thought: str, tokens: Any) -> Generation:
    """The result with its thought set apart. `thought` and `tokens` are what the server reported of it, if anything.

    A server without a reasoning parser leaves the thought in the text, perhaps without its start marker.
    """
    text, count = result.text or "", tokens if type(tokens) is int else None
    if thought or tokens:
        return replace(result, text=text.lstrip(), thought=Thought(thought.strip(), count, bool(text or result.calls)))
    marked, answer, is_closed = split_thought(text, markers if markers.start else replace(markers, phase="thought"))
    if not marked and markers.is_guess and (known := markers_opening(text)):
        return with_thought(result, known, "", tokens)
    if not marked:
        return replace(result, thought=Thought("", count, True))
    inner = marked.strip().removeprefix(markers.start).removesuffix(markers.end).strip()
    is_unopened = not marked.lstrip().startswith(markers.start)
    return replace(result, text=answer.lstrip(), thought=Thought(inner, count, is_closed, is_unopened))


def _cut_at_stop(result: Generation, stops: tuple[str, ...]) -> Generation:
    text = result.text or ""
    first_stop = min((position for stop in stops if (position := text.find(stop)) >= 0), default=None)
    return result if first_stop is None else replace(result, text=text[:first_stop], finish_reason="stop")


def _alternatives(logprobs: dict[str, Any], count: int) -> np.ndarray:
    """The `count` likeliest tokens at each step.

    llama.cpp gives each token's id. vLLM spells the token as token_id:N, and may list the sampled one as an extra.
    """

    def pair(token: Any, logprob: float) -> tuple[int, float]:
        return int(str(token).removeprefix("token_id:")), float(logprob)

    if logprobs.get("content") is None:
        steps = [[pair(*entry) for entry in step.items()] for step in logprobs["top_logprobs"]]
    else:
        listed = (step["top_logprobs"] for step in logprobs["content"])
        steps = [[pair(entry.get("id", entry["token"]), entry["logprob"]) for entry in step] for step in listed]
    best = [sorted(step, key=lambda entry: -entry[1])[:count] for step in steps]
    return np.array(best, ALTERNATIVE).reshape(len(best), count)


def _without_prefill(text: str, prefill: str) -> str:
    """Strip the prefill. llama.cpp replies with the whole turn, except a thought, which it moves to another field."""
    echoes = (prefill, prefill.lstrip(), prefill.rpartition("</think>")[2].lstrip())
    return next((text[len(echo) :] for echo in echoes if text.startswith(echo)), text)


def _logprobs(choice: dict[str, Any]) -> list[float] | None:
    logprobs = choice.get("logprobs") or {}
    if logprobs.get("content") is not None:
        return [float(token["logprob"]) for token in logprobs["content"]]
    return None if logprobs.get("token_logprobs") is None else list(map(float, logprobs["token_logprobs"]))


def _reason(choice: dict[str, Any], params: SamplingParams, sent_stop: bool) -> FinishReason:
    reason = str(choice.get("finish_reason")).lower()
    if reason in _BROKEN:
        raise ValueError(f"its finish reason is {reason}")
    if reason in _CUT:
        return "length"
    # The API says "stop" for both EOS and a stop string. vLLM and SGLang add what matched.
    for name in ("stop_reason", "matched_stop"):
        if name in choice:
            return "stop" if choice[name] in (*params.stop, *params.stop_token_ids) else "eos"
    return "stop" if sent_stop or params.stop_token_ids else "eos"
