"""A model's side of a chat completion that needs no weights: the request's tokens, and the reply's text and calls."""

import json
from functools import partial
from typing import Any

import pyarrow as pa

from rowmill.backends.model.thought_markers import SWITCHES
from rowmill.backends.types.results import Bundled, Failure, Result
from rowmill.runner.execute import executor_of
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.model import resolve_model
from rowmill.runner.tasks.base import RowWork
from rowmill.runner.tasks.openai_batch import Body, OpenAiBatchTask, reply_body
from rowmill.runner.tasks.openai_requests import CHAT
from rowmill.schemas.errors import JobError, RowError, RunError
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CHAT_TOKENS, THINKING_TOKENS

_LINE = pa.schema(dict.fromkeys(("custom_id", "method", "url", "body"), pa.string()))


class ChatModel:
    """Treats each chat completion as a line of a batch file. Its tokenizer must be used by one thread at a time."""

    def __init__(self, job: Job) -> None:
        """`job` has `input.format: openai_batch`. Reads the model's config and tokenizer, or raises JobError."""
        executor = executor_of(job)
        model = resolve_model(bind(job, _LINE), executor, None)
        model = model.with_chat_images(bool(model.facts.vision))
        self._builder = model.request_builder
        view, task = self._builder.model, self._builder.binding.task
        assert view is not None and isinstance(task, OpenAiBatchTask)
        self._task, self._prompter, self.context = task, view.prompter, view.context
        if not self._prompter.chat:
            raise JobError(
                "model.uri: inspect sends chats, and the model has no chat template. "
                "Use a chat model, or set model.tokenizer to one that has a template."
            )
        self.tokenizer, self.execution = self._prompter.text_tokenizer, model.execution
        # With the model's own settings in place of `auto`.
        self.sampling = task.job.sampling
        # Fetches the weights, and gives the message that has a replica load them.
        self.load = partial(executor.load, model.sources, self.execution)

    def prepare(self, body: Body, identity: str) -> RowWork:
        """The request for a body in OpenAI's form, whose draws follow `identity`. Raises RowError."""
        text = json.dumps(self._with_limit(self._without_thought(body)))
        (work,) = self._builder.prepare([{"custom_id": identity, "method": "POST", "url": CHAT, "body": text}], [0])
        if work.request is None:
            raise RowError(*work.slots[0].cells["error"].split(": ", 1))
        return work

    def reply(self, work: RowWork, result: Result, identity: str) -> Body:
        """The completion in OpenAI's form. Each choice also has its `token_ids`, and the `error` that a row would get.

        The ids of tool calls follow `identity`. Raises RunError if the replica could not compute the request.
        """
        if isinstance(result, Failure):
            raise RunError(result.error.removesuffix(" --retry-errors tries again."))
        assert isinstance(result, Bundled)
        (slot,) = work.slots
        choices = self._task.choices(result, slot)
        body = reply_body(slot.detail.request, choices, slot.cells["prompt_tokens"], identity, self.tokenizer)
        for choice, cells in zip(body["choices"], choices, strict=True):
            choice |= {"token_ids": cells["token_ids"], "error": cells.get("error")}
        return body

    def _with_limit(self, body: Body) -> Body:
        """Give a reply the room that it has in a job's chat. A batch file's default would cut it at 256 tokens."""
        limit = THINKING_TOKENS if self.sampling.value_of("reasoning") else CHAT_TOKENS
        return {"max_tokens": limit} | body if self.sampling.max_new_tokens == "auto" else body

    def _without_thought(self, body: Body) -> Body:
        """Honour `reasoning_effort: none` through the template's switch, or else by ending the thought at once."""
        if body.get("reasoning_effort") != "none":
            return body
        unread = self._prompter.unread_options([*SWITCHES, "reasoning_effort"])
        body = {name: value for name, value in body.items() if name not in unread}
        off: dict[str, Any] = {name: False for name in SWITCHES if name not in unread}
        if off:
            return body | {"chat_template_kwargs": off | body.get("chat_template_kwargs", {})}
        return body | {"thinking_token_budget": 0} if self.sampling.value_of("reasoning") else body
