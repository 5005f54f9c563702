"""The `ModelAPI` that inspect calls."""

import asyncio
import logging
import re
import sys
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

# inspect has no public way to a sample's id and epoch, nor to an error that it prints without a traceback.
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.log import Transcript, transcript
from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelCall, ModelInfo, ModelOutput, set_model_info
from inspect_ai.solver._task_state import sample_state
from inspect_ai.tool import ToolChoice, ToolInfo
from inspect_ai.util import warn_once
from loguru import logger

from rowmill.backends.types.requests import Bundle
from rowmill.runner.inspect_provider.chat_engine import ChatEngine
from rowmill.runner.inspect_provider.chat_model import ChatModel
from rowmill.runner.inspect_provider.draws import CallHistory
from rowmill.runner.inspect_provider.outputs import model_output
from rowmill.runner.inspect_provider.requests import PARAMETERS, request_body
from rowmill.runner.model_args import job_from_model_args
from rowmill.runner.notices import Note, notice
from rowmill.runner.tasks.openai_batch import Body
from rowmill.runner.terminal import printable
from rowmill.schemas.errors import JobError, RowError, RowmillError
from rowmill.schemas.job import Job

_SECTIONS = ("model", "hardware", "prompt", "sampling")
# The field of GenerateConfig for each name that an error may start with.
_FIELDS = {parameter: name for name, parameter in PARAMETERS.items()} | {"json_schema": "response_schema"}
# With more samples than the batch has rows, it stays full while some of them wait for a tool.
_CONNECTIONS_PER_ROW = 2
_CONNECTIONS_WHILE_UNKNOWN = 128

_log = logging.getLogger(__name__)
# Each run of a sample, a retry too, has a transcript of its own.
_histories: WeakKeyDictionary[Transcript, CallHistory] = WeakKeyDictionary()


class RowmillAPI(ModelAPI):
    """A local model, whose concurrent calls are batched. `model_args` are keys of a job."""

    def __init__(
        self, model_name: str, base_url: str | None = None, api_key: str | None = None,
        config: GenerateConfig | None = None, **model_args: Any,
    ) -> None:  # fmt: skip
        super().__init__(model_name, base_url, api_key, config=config or GenerateConfig())
        _forward_logs()
        self._history_outside_samples = CallHistory()
        self._acquired: ChatEngine | None = None
        try:
            self._job = _job(model_name, base_url, model_args)
            model = self._engine.model
            # Within a sample, as for a grader, other samples would wait too. The first call then has the error.
            if sample_state() is None:
                model.result()
            model.add_done_callback(self._publish_context)
        except RowmillError as error:
            raise PrerequisiteError(f"error: {printable(str(error))}", markup=False) from None

    @property
    def _engine(self) -> ChatEngine:
        """The model's engine. A provider that has been closed acquires it again."""
        self._acquired = self._acquired or ChatEngine.acquire(self._job)
        return self._acquired

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput | tuple[ModelOutput, ModelCall]:
        body, history, engine = request_body(input, tools, tool_choice, config), self._history(), self._engine
        with history.identity(engine.key, body) as identity:
            try:
                work = await engine.with_model(ChatModel.prepare, body, identity)
            except RowError as error:
                code, sentence = error.args
                if code == "prompt_too_long":
                    return ModelOutput.from_content(self.model_name, sentence, "model_length", error=sentence)
                raise JobError(re.sub(r"^\w+(?=:)", lambda name: _FIELDS.get(name[0], name[0]), sentence)) from None
            _check_notes(work.notes)
            _warn_of_equal_draws(engine.model.result(), body)
            assert isinstance(work.request, Bundle)
            result = await engine.compute(work.request, history.route)
            reply = await engine.with_model(ChatModel.reply, work, result, identity)
        context_is_limit, parallel_calls = ("lowered_limit", "") in work.notes, config.parallel_tool_calls is not False
        output = model_output(reply, self.model_name, identity, context_is_limit, parallel_calls)
        return output, ModelCall.create(body, reply)

    async def tokenize(self, text: str) -> list[int]:
        return await self._engine.with_model(lambda model: model.tokenizer.encode(text))

    async def count_text_tokens(self, text: str) -> int:
        return len(await self.tokenize(text))

    def input_tokens_name(self) -> str:
        # Not the model's own name, under which the user may have registered its facts and prices.
        return f"rowmill-context/{self.model_name}"

    def max_connections(self) -> int:
        if not (model := self._engine.model).done():
            return _CONNECTIONS_WHILE_UNKNOWN
        execution = model.result().execution
        return _CONNECTIONS_PER_ROW * execution.limits.max_batch_rows * len(execution.devices)

    def connection_key(self) -> str:
        return self.model_name

    # Many chat templates want one system message, and then turns that alternate.
    def collapse_system_messages(self) -> bool:
        return True

    def collapse_user_messages(self) -> bool:
        return True

    def collapse_assistant_messages(self) -> bool:
        return True

    def close(self) -> None:
        engine, self._acquired = self._acquired, None
        if engine:
            engine.release().result()

    async def aclose(self) -> None:
        engine, self._acquired = self._acquired, None
        if engine:
            await asyncio.shield(asyncio.wrap_future(engine.release()))

    def _history(self) -> CallHistory:
        if (state := sample_state()) is None:
            return self._history_outside_samples
        if (run := transcript()) not in _histories:
            _histories[run] = CallHistory(str(state.sample_id), state.epoch)
        return _histories[run]

    def _publish_context(self, model: Future[ChatModel]) -> None:
        """Tell inspect the context's length, at a share of which it compacts a conversation."""
        if not model.exception():
            set_model_info(self.input_tokens_name(), ModelInfo(context_length=model.result().context))


def _job(model_name: str, base_url: str | None, model_args: dict[str, Any]) -> Job:
    base = {"input": {"format": "openai_batch"}, "model": {"uri": model_name}}
    job = job_from_model_args(base, model_args, "-M", _SECTIONS)
    if base_url or job.hardware.backend == "server":
        key = "--model-base-url" if base_url else "hardware.backend"
        raise JobError(f"{key}: rowmill runs the model here. For a server, use one of inspect's own providers.")
    if job.hardware.executor != "local":
        raise JobError("hardware.executor: for inspect, the model runs on this machine. Remove the key.")
    return job


def _check_notes(notes: tuple[Note, ...]) -> None:
    """Refuse a setting that a batch file would ignore with a notice, and warn of what the template changes."""
    for code, detail in notes:
        if code == "unused_options":
            raise JobError(f"{detail}: the model's chat template does not read it. Remove it.")
        if code == "unused_stop":
            raise JobError("stop_seqs: response_schema or tool_choice already decides where the text ends. Remove it.")
        if code in ("converted_role", "unused_text"):
            warn_once(_log, f"Some {notice(code, 1, detail)[code].message}")
        if code == "loose_schema":
            warn_once(_log, f"response_schema or a tool's schema has {detail}, which is not enforced.")


def _warn_of_equal_draws(model: ChatModel, body: Body) -> None:
    state = sample_state()
    repeats = body.get("n", 1) > 1 or (state is not None and state.epoch > 1)
    if repeats and "temperature" not in body and model.sampling.temperature == "auto":
        warn_once(_log, "temperature: without it the model is greedy, so all epochs and choices are the same. Set it.")


@cache
def _forward_logs() -> None:
    """Send rowmill's log to inspect's, in place of loguru's default handler, which would write over its display."""

    def forward(line: Any) -> None:
        _log.log(line.record["level"].no, "%s", printable(line.record["message"]))

    with suppress(ValueError):  # The user has set up loguru already.
        logger.remove(0)
        logger.add(sys.stderr, filter={"rowmill": False})
        logger.add(forward, filter="rowmill")
