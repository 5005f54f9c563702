"""What every task provides."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pyarrow as pa

from rowmill.backends.api import Request
from rowmill.backends.support import ModelFacts
from rowmill.runner.fingerprint import template_settings
from rowmill.runner.identity import Identity
from rowmill.runner.prompts import Prompter
from rowmill.runner.templates import Template
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job

# Values of result columns, by their names without the prefix.
Cells = dict[str, Any]


@dataclass(frozen=True)
class Slot:
    """One output row. `cells` is what is known without the model, and is never reused from an earlier run."""

    key: str
    cells: Cells


@dataclass(frozen=True)
class RowWork:
    slots: list[Slot]
    # None for a row that failed before it reached the model.
    request: Request | None = None


@dataclass(frozen=True)
class ModelView:
    """What a task may know of the model."""

    prompter: Prompter
    facts: ModelFacts
    # The most positions of one sequence. None: any number, as with XL memory.
    context: int | None
    fingerprint: str


class Task(Protocol):
    # The result columns that a glance at the output shows.
    headline: ClassVar[tuple[str, ...]]
    # The task's own result columns, without the prefix.
    fields: pa.Schema
    results_per_row: int

    def __init__(self, job: Job) -> None: ...

    def settings(self) -> dict[str, Any]:
        """What it adds to the fingerprint."""

    def input_columns(self, schema: pa.Schema) -> set[str]:
        """The columns that it reads beside the prompt's. Refuses any that the input lacks."""

    def check(self, model: ModelView) -> None:
        """Refuse settings that this model cannot honour."""

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        """Raises RowError for a row that cannot be processed."""

    def failed_cells(self, index: int) -> Cells:
        """What the index-th output row of such a row holds."""

    def cells(self, result: Any, slot: Slot) -> Cells: ...


class SingleResultTask:
    """What the tasks with one output row for each input row have in common."""

    results_per_row = 1

    def __init__(self, job: Job) -> None:
        self.job = job
        self.templates: list[Template] = []

    def settings(self) -> dict[str, Any]:
        changed = self.job.model_dump(mode="json", include={"task", "sampling"}, exclude_defaults=True)
        settings = {f"{section}.{key}": value for section, keys in changed.items() for key, value in keys.items()}
        for template in self.templates:
            settings |= template_settings(template.key, template)
        return settings

    def input_columns(self, schema: pa.Schema) -> set[str]:
        return {column for template in self.templates for column in template.columns(schema)}

    def failed_cells(self, index: int) -> Cells:
        return {}


def require_tokenizer(key: str, model: ModelView) -> None:
    if model.prompter.tokenizer is None:
        raise JobError(f"{key}: it is text, and the model has no tokenizer. Set model.tokenizer.")
