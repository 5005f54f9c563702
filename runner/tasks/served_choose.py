"""The `choose` task on a server, which cannot score a given text."""

import json
from typing import Any

import pyarrow as pa

from rowmill.backends.types.prompts import Chat, is_continued, options_of
from rowmill.backends.types.requests import Constraint, GenerateRequest, Sample, SamplingParams, Thinking
from rowmill.backends.types.results import Generation
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot
from rowmill.runner.tasks.choose import ChoiceTask
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.sampling import CHAT_TOKENS

_INSTRUCTION = "Answer with exactly one of these:"
_FIELDS = {"choice": pa.string(), "choice_index": pa.int32(), "choices": pa.list_(pa.string())}


class ServedChooseTask(ChoiceTask):
    """Has the model answer a chat under the constraint that its reply is one of the choices.

    That gives no probabilities. It needs a chat, in which the model can end its turn after a choice that is the start
    of another: after plain text it would go on, and so take "10" for "1".
    """

    fields = pa.schema(_FIELDS | {"new_tokens": pa.int32(), "reasoning_tokens": pa.int32()})

    def check(self, model: ModelView) -> None:
        fix = "Remove the key, or use backend torch."
        for key in ("delimiter", "length_normalize"):
            if key in self.job.task.model_dump(exclude_defaults=True):
                raise JobError(f"task.{key}: a server answers with a choice, and does not score them. {fix}")
        if not model.prompter.chat:
            key = "tokens_column" if self.job.prompt.tokens_column else "chat"
            raise JobError(f"prompt.{key}: a server can choose only as its answer in a chat. {fix}")
        if self.job.prompt.tools or model.prompter.source.tools_column:
            raise JobError("prompt.tools: a server might call one, and not choose. Offer none, or use backend torch.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        choices, chat = self.choices_of(values), model.prompter.read(values)
        if is_continued(chat):
            raise RowError("bad_messages", "a server cannot choose within a begun answer. End with the user's turn.")
        distinct = list(dict.fromkeys(choices))
        chat, constraint = _listing(chat, distinct), Constraint("choices", json.dumps(distinct))
        is_auto, thinking = (limit := self.job.sampling.max_new_tokens) == "auto", Thinking(is_guess=True)
        limit = CHAT_TOKENS if limit == "auto" else limit
        params = SamplingParams(limit, constraint=constraint, thinking=thinking, has_auto_limit=is_auto)
        key = digest(model.fingerprint, chat, options_of(chat), choices)
        request = GenerateRequest((), params, (Sample(key),), content=chat)
        return RowWork([Slot(key, {"choices": choices, "truncated_tokens": 0})], request)

    def cells(self, result: Generation, slot: Slot) -> Cells:
        assert result.usage is not None
        cells: Cells = {"prompt_tokens": result.usage.prompt_tokens, "new_tokens": result.usage.new_tokens}
        cells["reasoning_tokens"] = result.thought and result.thought.tokens
        choices, text = slot.cells["choices"], result.text or ""
        # A reply that was cut may be the start of a longer choice.
        if result.finish_reason == "length":
            return cells | {
                "error": "cut_short: the reply did not end. Check the token limit and the server's constraints."
            }
        for answer in (text, text.strip()):
            if answer in choices:
                return cells | {"choice": answer, "choice_index": choices.index(answer)}
        return cells | {"error": "bad_output: the reply is none of the choices. Check that the server supports them."}


def _listing(chat: Chat, choices: list[str]) -> Chat:
    """The chat with the choices at the end of the user's turn.

    A model that has not seen them begins an answer of its own, which the constraint bends into any that starts alike.
    """
    text, (*earlier, last) = f"{_INSTRUCTION} {json.dumps(choices, ensure_ascii=False)[1:-1]}", chat
    if last["role"] != "user":
        return Chat.of([*chat, {"role": "user", "content": text}], chat.options)
    return Chat.of([*earlier, last | {"content": f"{last['content']}\n\n{text}"}], chat.options)
