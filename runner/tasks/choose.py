"""The `choose` task."""

import math
from typing import Any

import pyarrow as pa

from rowmill.backends.types.prompts import is_continued
from rowmill.backends.types.results import Scores
from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.messages import decoded, without_padding
from rowmill.runner.prompts.templates import Template
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer, softmax
from rowmill.runner.tasks.passages import score_continuations
from rowmill.schemas.errors import RowError
from rowmill.schemas.job import Job

_FIELDS = {
    "choice": pa.string(),
    "choice_index": pa.int32(),
    "choice_logprobs": pa.list_(pa.float64()),
    "choices": pa.list_(pa.string()),
    "choice_probabilities": pa.list_(pa.float64()),
}


class ChoiceTask(Task):
    """A task whose rows have choices."""

    headline = ("choice",)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._column = job.task.choices_column
        self.templates = [Template(f"task.choices.{i}", text, job.params) for i, text in enumerate(job.task.choices)]

    def input_columns(self, schema: pa.Schema) -> set[str]:
        if self._column:
            require_column("task.choices_column", self._column, schema)
        return {self._column} if self._column else super().input_columns(schema)

    def choices_of(self, values: dict[str, Any]) -> list[str]:
        column = self._column
        choices = labelled_choices(values[column])[0] if column else [text.render(values) for text in self.templates]
        if choices is None:
            raise RowError("null_value", f"{column} is null.")
        if not (isinstance(choices, list) and choices and set(map(type, choices)) <= {str, int, float}):
            raise RowError("bad_value", f"{column} is not a list of texts, nor {{text, label}} with two lists.")
        if "" in choices:
            raise RowError("empty_continuation", f"choice {choices.index('')} (from 0) is empty.")
        return list(map(str, choices))


class ChooseTask(ChoiceTask):
    """Scores every choice as a continuation of the prompt, and picks the likeliest."""

    fields = pa.schema(_FIELDS)

    def check(self, model: ModelView) -> None:
        require_tokenizer("task.choices", model)

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        choices, delimiter = self.choices_of(values), self.job.task.delimiter
        if delimiter == "auto":
            delimiter = "" if model.prompter.chat and not is_continued(model.prompter.read(values)) else " "
        scoring = score_continuations(model, values, [delimiter + choice for choice in choices])
        work = scoring.work(model, {"choices": choices}, choices)
        work.slots[0].detail = _extensions([passage.tokens[-passage.scored :] for passage in scoring.passages])
        return work

    def cells(self, result: Scores, slot: Slot) -> Cells:
        choices, logprobs = slot.cells["choices"], list(map(math.fsum, result.token_logprobs))
        longer = ([logprobs[other] for other in slot.detail.get(index, ())] for index in range(len(logprobs)))
        scores = exclusive = list(map(_exclusive_logprob, logprobs, longer))
        if self.job.task.length_normalize:
            scores = [logprob / len(choice) for logprob, choice in zip(logprobs, choices, strict=True)]
        best = scores.index(max(scores))
        picked = {"choice": choices[best], "choice_index": best}
        return picked | {"choice_logprobs": logprobs, "choice_probabilities": softmax(exclusive)}


def labelled_choices(cell: Any) -> tuple[Any, list[str] | None]:
    """The texts in a cell of choices, unchecked, and their labels if the dataset gives any."""
    match choices := without_padding(decoded(cell)):
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            return texts, list(map(str, labels))
        case [dict(), *_] if all(isinstance(item, dict) and {"text", "label"} <= item.keys() for item in choices):
            return [item["text"] for item in choices], [str(item["label"]) for item in choices]
        case dict() if all(len(label) == 1 for label in choices):  # {"A": ..., "B": ...}
            return list(choices.values()), list(choices)
    return choices, None


def _extensions(endings: list[tuple[int, ...]]) -> dict[int, list[int]]:
    """By index, the choices that extend a choice's tokens, with no third choice between: "1" has "10", not "100"."""
    indexes = {tokens: at for at, tokens in enumerate(endings)}
    longer: dict[tuple[int, ...], list[int]] = {}
    lengths = sorted(set(map(len, endings)), reverse=True)
    for tokens, at in indexes.items():
        if start := next((tokens[:size] for size in lengths if size < len(tokens) and tokens[:size] in indexes), None):
            longer.setdefault(start, []).append(at)
    return {at: longer[tokens] for at, tokens in enumerate(endings) if tokens in longer}


def _exclusive_logprob(logprob: float, longer: list[float]) -> float:
    """The log-probability that the model writes a choice, and does not go on to one of the longer ones."""
    rest = 1 - math.fsum(math.exp(min(0.0, other - logprob)) for other in longer)
    return logprob + math.log(rest) if rest > 0 else -math.inf
