"""The `choose` task."""

import math
from typing import Any, ClassVar

import pyarrow as pa

from rowmill.backends.types.chats import is_continued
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
        choices = self._choices(values)
        scoring = pairs(model, values, [self.job.task.delimiter + choice for choice in choices])
        work = scoring_work(scoring, model, {"choices": choices}, choices)
        if model.prompter.chat and self.job.task.delimiter == " " and not is_continued(model.prompter.read(values)):
            work.notes = (("chat_delimiter", ""),)
        return work

    def cells(self, result: Scores, slot: Slot) -> Cells:
        choices = slot.cells["choices"]
        logprobs = scores = [math.fsum(own) for own in result.token_logprobs]
        if self.job.task.length_normalize:
            scores = [logprob / len(choice) for logprob, choice in zip(logprobs, choices, strict=True)]
        best = scores.index(max(scores))
        found = {"choice": choices[best], "choice_index": best, "choice_logprobs": logprobs}
        return found | {"choice_probabilities": softmax(logprobs)}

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
