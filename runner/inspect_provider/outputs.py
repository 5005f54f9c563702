"""Turns a chat completion in OpenAI's form into inspect's output."""

import json

from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessageAssistant,
    Content,
    ContentReasoning,
    ContentText,
    Logprobs,
    ModelOutput,
    ModelUsage,
    StopReason,
)
from inspect_ai.tool import ToolCall

from rowmill.runner.tasks.openai_batch import Body
from rowmill.schemas.errors import JobError

# Words of the two errors of a row that need more than its text and its stop reason. Scorers and inspect's own check of
# arguments deal with the others, such as JSON that breaks its schema.
_UNREADABLE_CALL, _UNMARKED_THOUGHT = "a tool call that cannot be read", "sampling.reasoning: true"
_PARSE_ERROR = "The tool call cannot be parsed. Write it again, exactly in the format for tool calls."


def model_output(reply: Body, model: str, identity: str, context_is_limit: bool, parallel_calls: bool) -> ModelOutput:
    """`reply` is from `ChatModel.reply`. `context_is_limit` says that the context had less room than `max_tokens`."""
    usage, choices = reply["usage"], []
    for choice in reply["choices"]:
        if _UNMARKED_THOUGHT in (choice["error"] or ""):
            raise JobError(choice["error"].partition(": ")[2])
        calls = _calls(choice, identity)[: None if parallel_calls else 1]
        reason: StopReason = "tool_calls" if calls else "stop"
        if choice["finish_reason"] == "length":
            reason = "model_length" if context_is_limit else "max_tokens"
        message = ChatMessageAssistant(
            content=_content(choice["message"]), tool_calls=calls or None, model=model, source="generate"
        )
        logprobs = choice["logprobs"] and Logprobs.model_validate(choice["logprobs"])
        choices.append(ChatCompletionChoice(message=message, stop_reason=reason, logprobs=logprobs))
    tokens = ModelUsage(
        input_tokens=usage["prompt_tokens"],
        output_tokens=usage["completion_tokens"],
        total_tokens=usage["total_tokens"],
        reasoning_tokens=usage.get("completion_tokens_details", {}).get("reasoning_tokens"),
    )
    return ModelOutput(model=model, choices=choices, usage=tokens)


def _content(message: Body) -> str | list[Content]:
    text = message["content"] or ""
    if thought := message.get("reasoning_content"):
        return [ContentReasoning(reasoning=thought), ContentText(text=text)]
    return text


def _calls(choice: Body, identity: str) -> list[ToolCall]:
    """The choice's calls. One that cannot be parsed gets a `parse_error`, which inspect sends back to the model."""
    calls = [
        ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in choice["message"].get("tool_calls", ())
    ]
    if _UNREADABLE_CALL in (choice["error"] or ""):
        calls.append(ToolCall(f"call_{identity[:20]}{choice['index']:04}", "unknown", {}, parse_error=_PARSE_ERROR))
    return calls
