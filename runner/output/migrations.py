"""Which rows that earlier rules wrote are right today, and what the others come to without asking the model again.

A correction that changes a prompt changes the row's key, so its old result is simply not found. Those here leave the
key as it is: they read the same tokens, or the same reply of a server, in another way.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rowmill.backends.model.traits import INT8_METHOD
from rowmill.backends.server.replies import FILTERED, with_thought
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import GenerateRequest
from rowmill.backends.types.results import Bundled, Generation, Scores, Thought, ToolCall, Usage
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.tasks.base import Cells, RowWork, Slot, Task
from rowmill.runner.tasks.choose import ChooseTask
from rowmill.runner.tasks.generate import GenerateTask
from rowmill.runner.tasks.openai_batch import OpenAiBatchTask
from rowmill.schemas.stored import FileStamp, Manifest, Plan

# The columns that follow from a result's tokens or scores, with the notices that come with it.
_DERIVED = (
    "text", "reasoning", "reasoning_tokens", "tool_calls", "json", "finish_reason", "response", "error", "notes",
    "choice", "choice_index", "choice_probabilities",
)  # fmt: skip
# Ollama may have cut the prompt; the reply's calls were not stored; the reply ended within a thought that was not.
_LOST = {"server_defaults", "server_tool_calls", "server_no_answer"}


def may_read_otherwise(task: Task) -> bool:
    """Whether today's rules may make other cells of the same results."""
    return isinstance(task, ChooseTask) or bool({"reasoning", "tool_calls", "new_tokens"} & set(task.fields.names))


def may_need_the_model(task: Task) -> bool:
    """Whether `revised` may find that a row of a local model must be computed again."""
    return isinstance(task, OpenAiBatchTask) or (isinstance(task, GenerateTask) and may_read_otherwise(task))


def skipped_pdfs(earlier: Plan, inputs: Sequence[FileStamp]) -> bool:
    """Whether a folder of documents has PDF files that its plan left out."""
    skipped = earlier.rules_version < 2 and "skipped_formats" in earlier.notices
    return skipped and any(stamp.path.lower().endswith(".pdf") for stamp in inputs)


def was_asked_wrongly(row: RowWork, execution: ExecutionConfig) -> bool:
    """Whether the first release put this row to its server in a way that gave another result."""
    if not (execution.server and row.request):
        return False
    from rowmill.backends.server import corrections  # Only a job with a server waits for aiohttp.

    return corrections.was_asked_wrongly(row.request, execution)


def revised(task: Task, row: RowWork, slot: Slot, stored: Cells, rules_version: int) -> Cells | None:
    """A stored row's cells by today's rules. None: it must be computed again."""
    notes = set((stored["notes"] or "").split())
    if notes & _LOST:
        return None
    if "server_filtered" in notes:
        return stored | {"error": f"server_refused: {FILTERED}", "notes": None}
    if isinstance(task, ChooseTask) and stored["choice_logprobs"]:
        cells = task.cells(Scores(slot.key, [[each] for each in stored["choice_logprobs"]], []), slot)
    elif not stored.get("finish_reason"):
        return stored  # It failed, or nothing was generated.
    elif isinstance(task, OpenAiBatchTask):
        if (cells := _line(task, row, slot, stored, notes, rules_version)) is None:
            return None
    else:
        assert isinstance(task, GenerateTask) and isinstance(row.request, GenerateRequest)
        if (result := _generation(task, row.request, slot.key, stored, notes, rules_version)) is None:
            return None
        cells = result if isinstance(result, dict) else task.cells(result, slot)
    # The server sent a thought, and it was not stored.
    cells |= {"reasoning": None, "notes": "server_reasoning"} if "server_reasoning" in notes else {}
    return stored | {name: cells.get(name) for name in _DERIVED if name in stored}


def _line(task: OpenAiBatchTask, row: RowWork, slot: Slot, stored: Cells, notes: set[str], version: int) -> Any:
    """A line of a batch file has columns for its first choice alone, and none for its log-probabilities."""
    assert row.request is not None and isinstance(task.inner, GenerateTask)
    (first, *others), asked = unbundle(row.request), slot.detail.slots[0][0].detail
    assert isinstance(first, GenerateRequest)
    if others or len(first.samples) > 1 or slot.detail.request.logprobs:
        is_split_anew = asked.params.thinking and stored["token_ids"] and stored.get("reasoning") is None
        return None if is_split_anew or notes or (asked.offer and stored["token_ids"]) else stored
    result = _generation(task.inner, first, first.keys[0], stored, notes, version)
    return task.cells(Bundled(slot.key, {result.key: result}), slot) if isinstance(result, Generation) else result


def _generation(
    task: GenerateTask, request: GenerateRequest, key: str, stored: Cells, notes: set[str], rules_version: int
) -> Generation | Cells | None:
    """The result as the model would give it today. The stored cells, if they hold as they are."""
    decoding, thought = request.params, stored.get("reasoning")
    result = Generation(key, stored["text"], stored["token_ids"], None, stored["finish_reason"])
    if result.token_ids is not None:
        if decoding.constraint:
            # The constraint then held from the first token, and left no room for a thought.
            could_not_think = decoding.thinking and decoding.thinking.phase != "answer" and thought is None
            return None if could_not_think else stored
        prompt = request.prompt if task.continues_prompt else ()
        return task.completions.reread(result, prompt, decoding)
    if not (result.text or rules_version):
        return None  # The first release did not note why a reply was empty.
    calls = tuple(ToolCall(**each) for each in stored.get("tool_calls") or ())
    result = replace(result, calls=calls, usage=Usage(stored["prompt_tokens"], stored["new_tokens"]))
    if thought is not None:
        return replace(result, thought=Thought(thought, stored["reasoning_tokens"], "unfinished_thought" not in notes))
    result = with_thought(result, decoding.thinking, "", None) if decoding.thinking else result
    is_stopped_early = result.thought and not result.thought.is_finished and decoding.stop
    return None if is_stopped_early else result


def has_old_int8(record: Plan | Manifest) -> bool:
    """Whether its rows are of the first release's int8. No such row can be computed today, or stand beside new ones."""
    return record.fingerprint.shown.get("model.quantize") == "int8" and INT8_METHOD not in record.fingerprint.digests
