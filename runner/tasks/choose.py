"""The `choose` task."""

import math
from typing import Any, ClassVar

import pyarrow as pa

from rowmill.backends.types.prompts import is_continued
from rowmill.backends.types.results import Scores
from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.templates import Template
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer, softmax
from rowmill.runner.tasks.choices import labelled_choices
from rowmill.runner.tasks.passages import pairs
from rowmill.runner.tasks.score import scoring_work
from rowmill.schemas.errors import RowError
from rowmill.schemas.job import Job


class ChooseTask(Task):
    headline: ClassVar[tuple[str, ...]] = ("choice",)
    fields = pa.schema(
        {
            "choice": pa.string(),
            "choice_index": pa.int32(),
            "choice_logprobs": pa.list_(pa.float64()),
            "choices": pa.list_(pa.string()),
            "choice_probabilities": pa.list_(pa.float64()),
        }
    )
    added_columns = ("choice_probabilities",)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.templates = [Template(f"task.choices.{i}", text, job.params) for i, text in enumerate(job.task.choices)]

    def input_columns(self, schema: pa.Schema) -> set[str]:
        if column := self.job.task.choices_column:
            require_column("task.choices_column", column, schema)
            return {column}
        return super().input_columns(schema)

    def check(self, model: ModelView) -> None:
        require_tokenizer("task.choices", model)

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        choices, delimiter = self._choices(values), self.job.task.delimiter
        if delimiter == "auto":
            delimiter = "" if model.prompter.chat and not is_continued(model.prompter.read(values)) else " "
        scoring = pairs(model, values, [delimiter + choice for choice in choices])
        work = scoring_work(scoring, model, {"choices": choices}, choices)
        work.slots[0].detail = _extensions([passage.tokens[-passage.scored :] for passage in scoring.passages])
        return work

    def cells(self, result: Scores, slot: Slot) -> Cells:
        choices, logprobs = slot.cells["choices"], [math.fsum(own) for own in result.token_logprobs]
        alone = [
            _without(own, [logprobs[at] for at in slot.detail.get(index, ())]) for index, own in enumerate(logprobs)
        ]
        scores = alone
        if self.job.task.length_normalize:
            scores = [logprob / len(choice) for logprob, choice in zip(logprobs, choices, strict=True)]
        best = scores.index(max(scores))
        found = {"choice": choices[best], "choice_index": best, "choice_logprobs": logprobs}
        return found | {"choice_probabilities": softmax(alone)}

    def derive(self, stored: pa.Table) -> dict[str, pa.Array]:
        rows = [own and softmax(own) for own in stored["choice_logprobs"].to_pylist()]
        return {"choice_probabilities": pa.array(rows, pa.list_(pa.float64()))}

    def _choices(self, values: dict[str, Any]) -> list[str]:
        column = self.job.task.choices_column
        choices = (
            labelled_choices(values[column])[0] if column else [template.render(values) for template in self.templates]
        )
        if choices is None:
            raise RowError("null_value", f"{column} is null.")
        if not (isinstance(choices, list) and choices and all(type(each) in (str, int, float) for each in choices)):
            raise RowError("bad_value", f"{column} is not a list of texts, nor {{text, label}} with two lists.")
        if "" in choices:
            raise RowError("empty_continuation", f"choice {choices.index('')} (from 0) is empty.")
        return list(map(str, choices))


def _extensions(endings: list[tuple[int, ...]]) -> dict[int, list[int]]:
    """For each choice whose tokens begin others': those that go on from it, with no third choice in between."""
    places = {tokens: at for at, tokens in enumerate(endings)}
    longer: dict[tuple[int, ...], list[int]] = {}
    lengths = sorted(set(map(len, endings)), reverse=True)
    for tokens, at in places.items():
        if start := next((tokens[:size] for size in lengths if size < len(tokens) and tokens[:size] in places), None):
            longer.setdefault(start, []).append(at)
    return {at: longer[tokens] for at, tokens in enumerate(endings) if tokens in longer}


def _without(logprob: float, longer: list[float]) -> float:
    """The log-probability that the model writes a choice, and does not go on to one of the longer ones."""
    rest = 1 - math.fsum(math.exp(min(0.0, each - logprob)) for each in longer)
    return logprob + math.log(rest) if rest > 0 else -math.inf
