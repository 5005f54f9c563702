"""Gets complete answers from one server, learning from its replies whether and how its model reasons."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace

from rowmill.backends.server import protocol
from rowmill.backends.server.endpoint import Endpoint
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.prompts import options_of
from rowmill.backends.types.requests import GenerateRequest, Sample, SamplingParams
from rowmill.backends.types.results import Failure, Generation, Thought, Usage
from rowmill.schemas.errors import RowError
from rowmill.schemas.sampling import PLAIN_TOKENS, THINKING_TOKENS

# A prompt rarely has more tokens than a third of its bytes, and its template's framing.
_BYTES_PER_TOKEN, _FRAMING_TOKENS = 3, 64
_GREETING_TOKENS, _POLL_SECONDS = 1024, 0.02


class GenerationClient:
    """Sends generation requests to one endpoint, and repeats those that a stop string or the context cut short."""

    def __init__(self, endpoint: Endpoint, model: str, execution: ExecutionConfig) -> None:
        self._endpoint, self._model, self._execution = endpoint, model, execution
        self._thinks = False
        # Whether the model's template opens the thought, and the server leaves that in the text. None: not known yet.
        self._opens_thought: bool | None = None
        self._in_flight, self._greeting = 0, asyncio.Lock()

    async def answer(self, request: GenerateRequest, billed: list[Usage]) -> Generation | Failure:
        """The request's result. Raises what `Endpoint.ask` raises, and adds to `billed` as that does."""
        params, thinking = request.params, request.params.thinking
        # A stop string would end a thought, so a model that thinks runs on, and its reply is cut here.
        sends_stop = bool(params.stop) and (not thinking or (thinking.is_guess and not self._thinks))
        result = await self._within_context(request, sends_stop, billed)
        if not (thinking and isinstance(result, Generation) and result.thought):
            return result
        was_stopped = sends_stop and result.finish_reason == "stop"
        if _shows_no_thought(result) and (was_stopped or result.finish_reason == "length"):
            if await self._began_in_thought(request):
                result = replace(result, text="", thought=Thought((result.text or "").strip(), None, False))
        elif _shows_no_thought(result) and self._opens_thought is None:
            self._opens_thought = False
        assert result.thought is not None
        self._thinks |= not _shows_no_thought(result)
        return await self.answer(request, billed) if sends_stop and not result.thought.is_finished else result

    async def _within_context(
        self, request: GenerateRequest, sends_stop: bool, billed: list[Usage]
    ) -> Generation | Failure:
        """Send the request. An automatic token limit is what the context leaves, halved while the server refuses it."""
        params = request.params
        await self._endpoint.find_dialect()
        limit, context = params.max_new_tokens, self._endpoint.context_of(self._model)
        if params.has_auto_limit and context:
            prompt_json = json.dumps([request.content, options_of(request.content)], ensure_ascii=False, default=str)
            remaining = context - len(prompt_json.encode(errors="replace")) // _BYTES_PER_TOKEN - _FRAMING_TOKENS
            limit = min(THINKING_TOKENS, max(remaining, min(PLAIN_TOKENS, context // 2)))
        shortest = params.thinking_budget + PLAIN_TOKENS
        while True:
            try:
                limited = replace(request, params=replace(params, max_new_tokens=limit))
                return await self._ask(limited, sends_stop, billed)
            except RowError:
                if not params.has_auto_limit or limit <= shortest:
                    raise
                limit = max(limit // 2, shortest)

    async def _ask(self, request: GenerateRequest, sends_stop: bool, billed: list[Usage]) -> Generation | Failure:
        self._in_flight += 1
        try:
            result = await self._endpoint.ask(request, self._model, self._execution, sends_stop, billed)
        finally:
            self._in_flight -= 1
        assert isinstance(result, Generation | Failure)
        if isinstance(result, Generation) and result.thought and not _shows_no_thought(result):
            self._opens_thought = self._opens_thought or result.thought.is_unopened
        return result

    async def _began_in_thought(self, request: GenerateRequest) -> bool:
        """Whether a reply that was cut off before any marker is a thought.

        Another reply that has ended by itself tells whether the template opens the thought. Failing that, one greeting
        is sent to find out.
        """
        dialect, thinking = await self._endpoint.find_dialect(), request.params.thinking
        assert thinking is not None
        if dialect.parses_thoughts or not protocol.is_chat(request) or protocol.is_continued(request):
            return False
        while self._opens_thought is None and self._in_flight:
            await asyncio.sleep(_POLL_SECONDS)
        if not thinking.is_guess and not self._thinks and not self._opens_thought:
            return True  # The job says that the model thinks, and no reply has shown where.
        async with self._greeting:
            if self._opens_thought is None:
                params = SamplingParams(_GREETING_TOKENS, thinking=thinking)
                with suppress(RowError):
                    await self._ask(GenerateRequest((), params, (Sample(""),), content=protocol.GREETING), False, [])
                self._opens_thought = bool(self._opens_thought)
        return bool(self._opens_thought)


def _shows_no_thought(result: Generation) -> bool:
    thought = result.thought
    return not thought or (thought.is_finished and not (thought.text or thought.tokens or thought.is_unopened))
