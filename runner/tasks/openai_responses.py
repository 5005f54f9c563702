"""Lines for /v1/responses: each is asked as a chat."""

from typing import Any

from rowmill.schemas.errors import RowError

# Values that ask for nothing.
_IDLE = {"truncation": "disabled", "include": [], "background": False}
_LOGPROBS = ["message.output_text.logprobs"]


def as_chat_body(body: dict[str, Any]) -> dict[str, Any]:
    """What it does not know stays, to be refused by name."""
    body = {name: value for name, value in body.items() if name not in _IDLE or value != _IDLE[name]}
    given, instructions = body.pop("input", None), body.pop("instructions", None)
    if not isinstance(given, str | list):
        raise RowError("bad_request", "the body needs input, a text or a list.")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        _add(item, messages)
    body["messages"] = messages
    if body.get("include") == _LOGPROBS or body.get("top_logprobs"):
        body["logprobs"] = True
        body = {name: value for name, value in body.items() if (name, value) != ("include", _LOGPROBS)}
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    match body.get("text"):
        case {"format": {"type": "json_schema"} as form, **others} if not others:
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        case {"format": form, **others} if not others:
            body["response_format"] = form
    if "response_format" in body:
        body.pop("text", None)
    if isinstance(reasoning := body.get("reasoning"), dict) and reasoning.keys() == {"effort"}:
        body["reasoning_effort"] = body.pop("reasoning")["effort"]
    if isinstance(body.get("tools"), list):
        body["tools"] = list(map(_chat_tool, body["tools"]))
    return body


def _add(item: Any, messages: list[dict[str, Any]]) -> None:
    match item:
        case {"role": role, "content": content}:
            messages.append({"role": role, "content": content})
        case {"type": "function_call", "name": name}:
            function = {"name": name, "arguments": item.get("arguments")}
            if not (messages and messages[-1]["role"] == "assistant"):
                messages.append({"role": "assistant", "content": ""})
            calls = messages[-1].setdefault("tool_calls", [])
            calls.append({"id": item.get("call_id"), "type": "function", "function": function})
        case {"type": "function_call_output", "output": output}:
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        case {"type": "reasoning"}:
            pass  # Templates leave out the thoughts of earlier turns.
        case _:
            raise RowError(
                "bad_request", "input: only messages, function calls and their outputs are read. Remove others."
            )


def _chat_tool(tool: Any) -> Any:
    if not (isinstance(tool, dict) and tool.get("type") == "function" and "name" in tool):
        return tool
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}
