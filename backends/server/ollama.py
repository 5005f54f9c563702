"""Converts OpenAI-style requests to Ollama's native API, and its replies back.

Ollama's OpenAI endpoints silently cut a long prompt, wrap plain text in the chat template, and take no `top_k`.
"""

import json
from typing import Any

from rowmill.schemas.errors import RowError

PATHS = {"chat/completions": "chat", "completions": "generate", "embeddings": "embed"}
_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "repeat_penalty")
# Left out, these would be the Modelfile's. The repetition penalty looks at the whole context, as ours does.
_NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "repeat_last_n": -1}


def request_of(body: dict[str, Any]) -> dict[str, Any]:
    """Ollama's request for a body in OpenAI's form. Raises RowError for what Ollama does not support."""
    request = {"model": body["model"], "truncate": False}
    if "input" in body:
        return request | {"input": body["input"]}
    options = _NEUTRAL | {name: body[name] for name in _OPTIONS if name in body} | {"num_predict": body["max_tokens"]}
    request |= {"stream": False, "shift": False, "logprobs": "logprobs" in body}
    request |= {"format": form["json_schema"]["schema"]} if (form := body.get("response_format")) else {}
    if "prompt" in body:
        if not isinstance(body["prompt"], str):
            raise RowError("server_refused", "Ollama takes no token ids. Give it text.")
        return request | {"prompt": body["prompt"], "raw": True, "options": {"stop": []} | options}
    variables = dict(body.get("chat_template_kwargs", {}))
    if (think := variables.pop("enable_thinking", body.get("reasoning_effort"))) is not None:
        request["think"] = think
    for name in variables:
        raise RowError("server_refused", f"Ollama has no prompt.chat_options.{name}. Remove it.")
    request |= {"tools": body["tools"]} if "tools" in body else {}
    return request | {"messages": list(map(_message, body["messages"])), "options": options}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    try:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = [
            {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}} for function in functions
        ]
    except (ValueError, RecursionError):
        raise RowError("bad_messages", "a tool call's arguments are not JSON. Correct them.") from None
    return message | ({"tool_calls": calls} if calls else {})


def as_openai(reply: Any) -> dict[str, Any]:
    """An Ollama reply in OpenAI's form. Raises LookupError, TypeError or AttributeError if it is malformed."""
    usage = {"prompt_tokens": reply.get("prompt_eval_count"), "completion_tokens": reply.get("eval_count")}
    if "embeddings" in reply:
        return {"data": [{"embedding": reply["embeddings"][0]}], "usage": usage}
    # Ollama aborts a reply that repeats one token, and then gives no reason.
    choice = {"finish_reason": reply.get("done_reason") or "length", "logprobs": {"content": reply.get("logprobs")}}
    if "message" in reply:
        choice["message"] = reply["message"] | {"reasoning": reply["message"].get("thinking")}
    else:
        choice["text"] = reply["response"]
    return {"choices": [choice], "usage": usage}
