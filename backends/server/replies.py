"""A server's replies as results."""

import json
import math
from dataclasses import replace
from typing import Any

import numpy as np

from rowmill.backends.server.protocol import LLAMA_CPP, OLLAMA, Dialect, Question, is_chat, is_continued
from rowmill.backends.types.outputs import ALTERNATIVE
from rowmill.backends.types.requests import Decoding, EncodeRequest, Thinking
from rowmill.backends.types.results import Encoding, Generation, Thought, ToolCall, Usage


def result_of(question: Question, reply: Any, dialect: Dialect) -> Generation | Encoding:
    """Raises ValueError if the reply is not one."""
    try:
        counts = reply.get("usage") or {}
        usage = Usage(
            *(n if type(n := counts.get(name)) is int else None for name in ("prompt_tokens", "completion_tokens"))
        )
        notes: tuple[str, ...] = ("server_defaults",) if dialect is OLLAMA else ()
        if isinstance(question, EncodeRequest):
            values = list(map(float, reply["data"][0]["embedding"]))
            if not (values and all(map(math.isfinite, values))):
                raise TypeError
            return Encoding(question.key, values, usage, notes)
        choice = reply["choices"][0]
        text = (choice["message"].get("content") or "") if is_chat(question) else choice["text"]
        text.encode()  # Refuses what is not text, and half of a surrogate pair.
        if dialect is LLAMA_CPP and is_continued(question):
            text = _without_prefill(text, question.content[-1]["content"])  # type: ignore[index]
        decoding, message = question.decoding, choice.get("message") or {}
        # llama.cpp and SGLang use the first name, vLLM and Ollama the second. OpenAI only counts the tokens.
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        thought_tokens = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
        calls = tuple(_call(each["function"]) for each in message.get("tool_calls") or ())
        found = {
            "server_reasoning": (thought or thought_tokens) and not decoding.thinking,
            "server_no_answer": (thought or thought_tokens) and not (text or calls or decoding.thinking),
            "server_filtered": message.get("refusal") or choice.get("finish_reason") == "content_filter",
        }
        notes += tuple(code for code, present in found.items() if present)
        top = _alternatives(choice["logprobs"], decoding.top_logprobs) if decoding.top_logprobs else None
        ending = _reason(choice, decoding), usage, notes
        result = Generation(question.keys[0], text, None, _logprobs(choice), *ending, top=top, calls=calls)
        if not decoding.thinking:
            return result
        thought.encode()
        return _cut_at_stop(_with_thought(result, decoding.thinking, thought, thought_tokens), decoding.stop)
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("it is not a reply to such a request") from None


def _call(function: dict[str, Any]) -> ToolCall:
    given = function["arguments"]
    call = ToolCall(function["name"], given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
    "".join(call).encode()
    return call


def _with_thought(result: Generation, markers: Thinking, thought: str, tokens: Any) -> Generation:
    """A server without a parser for it leaves the thought in the text, perhaps without its start marker."""
    text = result.text or ""
    is_finished = not (thought or tokens) or bool(text or result.calls)
    if not thought and (markers.end in text or text.lstrip().startswith(markers.start)):
        thought, end, text = text.lstrip().removeprefix(markers.start).partition(markers.end)
        is_finished = bool(end)
    found = Thought(thought.strip(), tokens if type(tokens) is int else None, is_finished)
    return replace(result, text=text.lstrip() if thought else text, thought=found)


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


def _reason(choice: dict[str, Any], decoding: Decoding) -> Any:
    reason = choice.get("finish_reason")
    if reason in ("abort", "error"):
        raise ValueError(f"its finish reason is {reason}")
    if reason == "length":
        return reason
    # The API has one word for both. vLLM and SGLang add what matched.
    for name in ("stop_reason", "matched_stop"):
        if name in choice:
            return "stop" if choice[name] in (*decoding.stop, *decoding.stop_token_ids) else "eos"
    return "stop" if (decoding.stop and not decoding.thinking) or decoding.stop_token_ids else "eos"
