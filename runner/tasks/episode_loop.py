"""Plays one episode: the assistant's turns, and between them the tools' replies or the user's."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from rowmill.backends.model.chat import PLAIN_REPLIES
from rowmill.backends.model.turns import followed_by
from rowmill.backends.types.prompts import SERVER_BLOCKS, Chat, Messages, is_continued, text_of, with_text
from rowmill.backends.types.requests import GenerateRequest, Sample, SamplingParams, packed_ids
from rowmill.backends.types.results import Failure, Generation, total_usage
from rowmill.runner.prompts.messages import Tools
from rowmill.runner.tasks.base import Cells, ModelView, Outcome, Turns, check_embedded
from rowmill.runner.tasks.generate import GenerateTask, ReplyContext
from rowmill.runner.tasks.tool_calls import ToolOffer, offer_of
from rowmill.runner.tasks.transcript import Transcript
from rowmill.runner.tools import ToolFailure, ToolSession
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RowError
from rowmill.schemas.sampling import Sampling

# Chat templates want the other side to speak first, so the user whom the model plays is greeted.
GREETING = "Hello! How can I help you?"
# A turn's draft begins where the stored episode has the same last tokens of a prompt.
_DRAFT_ANCHOR = 4


@dataclass(frozen=True)
class Opening:
    """What a row brings to each of its episodes."""

    # Before it is fitted to the chat template.
    chat: Chat
    sampling: Sampling
    offer: ToolOffer | None
    # The arguments of the environment's `reset`.
    row: dict[str, Any]
    user_turns: list[str]
    # The system message of the user whom the model plays.
    user_system: str | None


@dataclass(slots=True, kw_only=True)
class EpisodeRequest(GenerateRequest):
    """The first turn of a row's episodes, with all that later turns need. No back end ever gets one."""

    opening: Opening
    # By a sample's key: the seed of its tools, and for a replay its stored cells.
    seeds: dict[str, int]
    stored: dict[str, Cells] | None = None
    max_turns: int

    @property
    def max_generated_tokens(self) -> int:
        return self.params.max_new_tokens * len(self.samples) * self.max_turns


class _Failed(Exception):
    """The model gave no result for a turn."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.error)
        self.retryable = failure.retryable


class EpisodeLoop:
    """One sample's episode. Its methods are generators that yield what they wait for, as `Task.turns` does."""

    def __init__(
        self, task: GenerateTask, model: ModelView, request: EpisodeRequest, session: ToolSession | None
    ) -> None:
        self._task, self._model, self._request, self._session = task, model, request, session
        self._settings, self._opening, (self._sample,) = task.job.episode, request.opening, request.samples
        self._prompter, self._transcript = model.prompter, Transcript(request.opening.chat)
        # The chat as the template gets it, and the tokens of the assistant's next prompt.
        self._chat, self._prompt = request.opening.chat, list(request.prompt)
        self._params, self._offer = request.params, request.opening.offer
        self._user_turns, self._draft = 0, list(self._sample.stored_output)

    def play(self) -> Turns:
        cells: Cells = {}
        retryable = False
        try:
            try:
                yield from self._open()
                cells = yield from self._converse()
            except RowError as error:  # The model has ended the episode, so the environment can still judge it.
                cells = {"error": str(error)}
            if self._session and self._settings.environment:
                cells["reward"] = yield self._session.reward()
        except (ToolFailure, _Failed) as failure:
            cells, retryable = {"error": cells.get("error") or str(failure)}, failure.retryable
        vision = self._model.facts.vision
        cells = self._transcript.cells(vision.token if vision else 0) | cells
        if cells.get("error") and cells.get("finish_reason") != "length":
            cells["finish_reason"] = None  # Its last turn may have ended well, but the episode has not.
        notes = f"{cells['notes']} {'max_turns' * (cells.get('finish_reason') == 'max_turns')}".strip()
        cells |= {"notes": notes or None, "error": cells.get("error") and self._task.clean_error(cells["error"])}
        return Outcome(
            self._sample.key, cells, retryable, self._transcript.prompt, total_usage(self._transcript.billed)
        )

    def _open(self) -> Turns:
        """Complete the row's last message: with what `reset` returns, as in TRL, or else by the model's user."""
        *earlier, last = self._chat
        addition = None
        if self._session and self._settings.environment:
            addition = yield self._session.reset(self._opening.row)
        if not (addition or last["content"] or earlier[1:]):
            addition = (yield from self._play_user([])) if self._opening.user_system else None
            if not addition:
                raise RowError("empty_prompt", "the episode's first message is empty. Give this row a prompt.")
        if addition:
            self._chat = Chat.of([*earlier, with_text(last, text_of(last["content"]) + addition)], self._chat.options)
            self._transcript.messages = list(self._chat)
            self._prompt = self._encode(self._chat)

    def _converse(self) -> Generator[Any, Any, Cells]:
        for turn in count(1):
            result, cells = yield from self._assistants_turn(turn)
            answer = self._record_answer(cells)
            if error := cells.get("error"):
                raise RowError(*error.split(": ", 1))
            calls = answer.get("tool_calls")
            if not (calls or self._user_has_more):
                break
            if turn == self._settings.max_turns:
                return {"finish_reason": "max_turns"}
            if not (replies := (yield from self._call_tools(calls) if calls else self._users_turn())):
                break
            self._transcript.messages += replies
            self._go_on(result, answer, replies)
        return {}

    def _assistants_turn(self, turn: int) -> Generator[Any, Any, tuple[Generation, Cells]]:
        draft, replays = self._next_draft()
        sample = replace(self._sample, stored_output=draft, replay=replays)
        if turn > 1:
            sample.seed = self._seed_of("assistant", turn)
        result, cells = yield from self._generate(self._chat, self._prompt, self._params, self._offer, sample)
        self._transcript.add_turn(self._prompt, result, cells)
        return result, cells

    def _generate(
        self, chat: Chat, prompt: list[int], params: SamplingParams, offer: ToolOffer | None, sample: Sample
    ) -> Generator[Any, Any, tuple[Generation, Cells]]:
        """One reply and its cells, within what the context leaves."""
        context = self._model.context if self._prompter.tokenises else None
        if context and len(prompt) >= context:
            raise _context_full(f"the episode has {len(prompt):,} tokens", context)
        if chat is not self._opening.chat:  # The task has fitted both to the row's own prompt.
            offer = offer and offer._replace(prompt=tuple(prompt))
            params, offer = self._task.after_prompt(ReplyContext(params, offer), prompt, chat, self._model)
        if context:
            params = replace(params, max_new_tokens=min(params.max_new_tokens, context - len(prompt)))
        content = None if self._prompter.tokenises else self._prompter.fit(chat)
        result = yield GenerateRequest(packed_ids(prompt), params, (sample,), self._request.conditions, content)
        self._transcript.billed.append(result.usage)
        if isinstance(result, Failure):
            raise _Failed(result)
        cells = self._task.reply_cells(result, ReplyContext(params, offer))
        self._transcript.is_cut |= result.finish_reason == "length"
        is_own_limit = params.max_new_tokens == self._opening.sampling.max_new_tokens
        if result.finish_reason == "length" and len(prompt) + params.max_new_tokens == context and not is_own_limit:
            cells["error"] = str(_context_full("the reply did not end", context or 0))
        return result, cells

    def _record_answer(self, cells: Cells) -> dict[str, Any]:
        messages, first = self._transcript.messages, self._transcript.num_calls + 1
        prefill = text_of(messages.pop()["content"]) if is_continued(messages) else ""
        answer: dict[str, Any] = {"role": "assistant", "content": prefill + (cells["text"] or "")}
        if cells.get("reasoning") or cells.get("reasoning_tokens"):
            answer["reasoning_content"] = cells["reasoning"] or ""
        if calls := cells.get("tool_calls"):
            # Mistral's templates take only ids of nine letters and digits.
            numbered = enumerate(calls, first)
            answer["tool_calls"] = [
                {"id": f"call{at:05}", "type": "function", "function": call} for at, call in numbered
            ]
        messages.append(answer)
        return answer

    def _call_tools(self, calls: Tools) -> Generator[Any, Any, Messages]:
        assert self._session is not None
        replies = yield self._session.call(
            [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        )
        self._transcript.tool_errors += sum(reply.failed for reply in replies)
        return [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": reply.text}
            for call, reply in zip(calls, replies, strict=True)
        ]

    @property
    def _user_has_more(self) -> bool:
        user = self._settings.user
        return self._user_turns < (user.turns if user else len(self._opening.user_turns))

    def _users_turn(self) -> Generator[Any, Any, Messages]:
        """The user's next message. There is none if the model, as the user, has nothing more to say."""
        self._user_turns += 1
        if not self._settings.user:
            return [{"role": "user", "content": self._opening.user_turns[self._user_turns - 1]}]
        text = yield from self._play_user(self._transcript.messages)
        return [{"role": "user", "content": text}] if text else []

    def _play_user(self, messages: Messages) -> Generator[Any, Any, str]:
        chat = Chat([{"role": "system", "content": self._opening.user_system}, *_from_the_users_side(messages)])
        params = replace(self._request.params, constraint=None, tool_choice="auto", top_logprobs=0)
        sample = Sample(self._sample.key, self._sample.temperature, self._seed_of("user", self._user_turns))
        _, cells = yield from self._generate(chat, self._encode(chat), params, None, sample)
        if error := cells.get("error"):
            code, sentence = error.split(": ", 1)
            raise RowError(code, f"in the user's turn, {sentence}")
        return (cells["text"] or "").strip()

    def _go_on(self, result: Generation, answer: dict[str, Any], replies: Messages) -> None:
        """Make the assistant's next prompt: the tokens so far, and the template's framing of the replies."""
        if self._opening.sampling.requires_call:  # In every turn, that would leave no way to answer.
            self._params = replace(self._params, constraint=None, tool_choice="auto")
            sampling = self._opening.sampling.model_copy(update={"tool_choice": "auto"})
            self._offer = offer_of(self._chat.options["tools"], sampling)
        asked, drawn = self._chat, result.token_ids or []
        if not self._prompter.tokenises:
            if not answer.get("reasoning_content"):  # An API that only counts a thought has no field for it.
                answer = {name: value for name, value in answer.items() if name != "reasoning_content"}
            self._chat = followed_by(asked, answer | ({SERVER_BLOCKS: result.blocks} if result.blocks else {}), replies)
            return
        asked = Chat.of(asked, asked.options | {PLAIN_REPLIES: True})
        markers = self._params.thinking or self._prompter.markers
        encoder = self._prompter.turn_encoder(asked, self._params.stop_token_ids, markers)
        plain = {name: value for name, value in answer.items() if name != "reasoning_content"}
        answer = encoder.with_thought(plain, answer.get("reasoning_content"))
        self._chat = followed_by(asked, answer, replies)
        has_ended = result.finish_reason == "eos" or drawn[-1] in self._params.stop_token_ids
        # A stop string is among the tokens, and no part of the message.
        is_cut = not has_ended and result.finish_reason == "stop" and self._params.stop
        with self._prompter.template_errors():
            framing = None if is_cut else encoder.framing(asked, answer, replies)
        if framing is None:
            self._prompt = self._encode(self._chat)
        else:
            check_embedded(framing, self._model)
            self._prompt = [*self._prompt, *drawn, *framing[encoder.ends_turn(drawn[-1]) :]]

    def _encode(self, chat: Chat) -> list[int]:
        """A chat's tokens from its text alone. Empty for a server."""
        tokens = self._prompter.encode_chat(self._prompter.fit(chat)) if self._prompter.tokenises else []
        check_embedded(tokens, self._model)
        return tokens

    def _next_draft(self) -> tuple[Sequence[int], bool]:
        """The stored episode's tokens from this turn on, and whether they should recur exactly."""
        stored, so_far = self._sample.stored_output, self._prompt[len(self._transcript.prompt or self._prompt) :]
        if list(stored[: len(so_far)]) == so_far:
            self._draft = list(stored[len(so_far) :])
            if not (self._request.stored and self._sample.replay):
                return self._draft, False
            cells = self._request.stored[self._sample.key]
            mask = [*(cells["token_mask"] or ())[len(so_far) :], 0]
            return self._draft[: mask.index(0)], not cells["rewrites"]
        anchor = self._prompt[-_DRAFT_ANCHOR:]
        with suppress(StopIteration):
            start = next(at for at in range(len(self._draft)) if self._draft[at : at + _DRAFT_ANCHOR] == anchor)
            self._draft = self._draft[start + _DRAFT_ANCHOR :]
        return self._draft, False

    def _seed_of(self, speaker: str, turn: int) -> int:
        return int(digest(self._sample.seed, speaker, turn)[:16], 16)


def _from_the_users_side(messages: Messages) -> Messages:
    """The chat with the roles swapped, and without what a user does not see: system messages, calls and replies."""
    swapped: Messages = [{"role": "user", "content": GREETING}]
    for message in messages:
        if role := {"user": "assistant", "assistant": "user"}.get(message["role"]):
            earlier = swapped.pop()["content"] if swapped[-1]["role"] == role else ""
            swapped.append({"role": role, "content": f"{earlier}\n\n{text_of(message['content'])}".strip()})
    return swapped


def _context_full(what: str, context: int) -> RowError:
    fix = "Shorten the tools' replies, lower episode.max_turns, or use a model with a longer context"
    return RowError("context_full", f"{what}, and the model has {context:,} positions. {fix}.")
