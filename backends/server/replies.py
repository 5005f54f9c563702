"""A server's replies as results."""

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
    Question,
    has_own_choices,
    is_chat,
    is_continued,
)
from rowmill.backends.types.outputs import ALTERNATIVE
from rowmill.backends.types.requests import EncodeRequest, SamplingParams, Thinking
from rowmill.backends.types.results import Encoding, Failure, FinishReason, Generation, Thought, ToolCall, Usage

FILTERED = "the server's content filter, or its model, refused the reply. Change the prompt."
# What providers call a reply that reached its limit, one that they withheld, and one that they could not finish.
_CUT = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_WITHHELD = ("content_filter", "refusal", "safety", "sensitive", "recitation", "prohibited_content", "blocklist")
_BROKEN = ("abort", "error", "insufficient_system_resource", "network_error")


def result_of(question: Question, reply: Any, dialect: Dialect, sent_stop: bool) -> Generation | Encoding | Failure:
    """Raises ValueError if the reply is not one."""
    try:
        reply = ollama.as_openai(reply) if dialect is OLLAMA else reply
        counts = reply.get("usage") or {}
        usage = Usage(
            *(n if type(n := counts.get(name)) is int else None for name in ("prompt_tokens", "completion_tokens"))
        )
        if isinstance(question, EncodeRequest):
            values = list(map(float, reply["data"][0]["embedding"]))
            if not (values and all(map(math.isfinite, values))):
                raise TypeError
            return Encoding(question.key, values, usage)
        choice, decoding, (key,) = reply["choices"][0], question.params, question.keys
        message = choice.get("message") or {}
        if message.get("refusal") or str(choice.get("finish_reason")).lower() in _WITHHELD:
            return Failure(key, f"server_refused: {FILTERED}")
        text = (choice["message"].get("content") or "") if is_chat(question) else choice["text"]
        # llama.cpp and SGLang use the first name, vLLM and Ollama the second. OpenAI only counts the tokens.
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        (text + thought).encode()  # Refuses what is not text, and half of a surrogate pair.
        if dialect is LLAMA_CPP and is_continued(question):
            text = _without_prefill(text, question.content[-1]["content"])  # type: ignore[index]
        if decoding.constraint and decoding.constraint.kind == "choices" and not has_own_choices(dialect):
            text = _choice_in(text)
        thought_tokens = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
        calls = tuple(_call(each["function"]) for each in message.get("tool_calls") or ())
        top = _alternatives(choice["logprobs"], decoding.top_logprobs) if decoding.top_logprobs else None
        reason = _reason(choice, decoding, sent_stop)
        result = Generation(key, text, None, _logprobs(choice), reason, usage, top=top, calls=calls)
        if decoding.thinking:
            return _cut_at_stop(with_thought(result, decoding.thinking, thought, thought_tokens), decoding.stop)
        if not (thought or thought_tokens):
            return result
        # The job has no column for the thought, but a reply without an answer must still fail.
        return replace(result, notes=("server_reasoning",), thought=Thought("", None, bool(text or calls)))
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("it is not a reply to such a request") from None


def _choice_in(text: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return "" + json.loads(text)[CHOICE_KEY]
    return text


def _call(function: dict[str, Any]) -> ToolCall:
    given = function["arguments"]
    call = ToolCall(function["name"], given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
    "".join(call).encode()
    return call


def with_thought(result: Generation, markers: Thinking, thought: str, tokens: Any) -> Generation:
    """A server without a parser for it leaves the thought in the text, perhaps without its start marker."""
    text, count = result.text or "", tokens if type(tokens) is int else None
    if thought or tokens:
        return replace(result, text=text.lstrip(), thought=Thought(thought.strip(), count, bool(text or result.calls)))
    found, answer, is_closed = split_thought(text, markers if markers.start else replace(markers, phase="thought"))
    if not found and markers.is_guess and (known := markers_opening(text)):
        return with_thought(result, known, "", tokens)
    if not found:
        return replace(result, thought=Thought("", count, True))
    inner = found.strip().removeprefix(markers.start).removesuffix(markers.end).strip()
    is_unopened = not found.lstrip().startswith(markers.start)
    return replace(result, text=answer.lstrip(), thought=Thought(inner, count, is_closed, is_unopened))


def _cut_at_stop(result: Generation, stops: tuple[str, ...]) -> Generation:
    text = result.text or ""
    found = min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)
    return result if found is None else replace(result, text=text[:found], finish_reason="stop")


def _alternatives(given: dict[str, Any], count: int) -> np.ndarray:
    """llama.cpp gives each token's id, and vLLM spells the token as token_id:N. That may add the sampled one."""

    def pair(token: Any, logprob: float) -> tuple[int, float]:
        return int(str(token).removeprefix("token_id:")), float(logprob)

    if given.get("content") is None:
        steps = [[pair(*each) for each in step.items()] for step in given["top_logprobs"]]
    else:
        listed = (step["top_logprobs"] for step in given["content"])
        steps = [[pair(each.get("id", each["token"]), each["logprob"]) for each in step] for step in listed]
    best = [sorted(step, key=lambda each: -each[1])[:count] for step in steps]
    return np.array(best, ALTERNATIVE).reshape(len(best), count)


def _without_prefill(text: str, prefill: str) -> str:
    """llama.cpp's reply is the whole turn, but for a thought, which it moves to a field of its own."""
    echoes = (prefill, prefill.lstrip(), prefill.rpartition("</think>")[2].lstrip())
    return next((text[len(echo) :] for echo in echoes if text.startswith(echo)), text)


def _logprobs(choice: dict[str, Any]) -> list[float] | None:
    given = choice.get("logprobs") or {}
    if given.get("content") is not None:
        return [float(token["logprob"]) for token in given["content"]]
    return None if given.get("token_logprobs") is None else list(map(float, given["token_logprobs"]))


def _reason(choice: dict[str, Any], decoding: SamplingParams, sent_stop: bool) -> FinishReason:
    reason = str(choice.get("finish_reason")).lower()
    if reason in _BROKEN:
        raise ValueError(f"its finish reason is {reason}")
    if reason in _CUT:
        return "length"
    # The API has one word for both. vLLM and SGLang add what matched.
    for name in ("stop_reason", "matched_stop"):
        if name in choice:
            return "stop" if choice[name] in (*decoding.stop, *decoding.stop_token_ids) else "eos"
    return "stop" if sent_stop or decoding.stop_token_ids else "eos"
