"""The interface of a task, and the types that a row has on its way through one."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN
from rowmill.backends.types.requests import Request
from rowmill.backends.types.results import Usage
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.notices import Note, Notices, counted
from rowmill.runner.prompts.conditioning import Condition, Conditioner
from rowmill.runner.prompts.prompter import Prompter
from rowmill.runner.prompts.templates import Template
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, Prompt
from rowmill.schemas.public import error_cleaner

# The values of result columns, by name without the prefix. `notes` may hold the codes of notices, between spaces.
Cells = dict[str, Any]
# A sample of several turns. It yields a request for the model or a future, is sent the result, and returns its own.
Turns = Generator[Request | Future[Any], Any, Any]
_UNCONDITIONED = Condition()
# The key of an output row that an attempt of `errors.fallback` leaves out. Such a row has no result.
SKIPPED = "0" * 32


@dataclass(slots=True)
class Slot:
    """One output row. `cells` is what is known without the model, and is never reused from an earlier run."""

    key: str
    cells: Cells
    # Whatever else the task needs to turn the result into cells.
    detail: Any = None


@dataclass(slots=True)
class RowWork:
    """One prepared input row: its output rows, and the request that gives their results."""

    slots: list[Slot]
    # None for a row that failed before it reached the model.
    request: Request | None = None
    notes: tuple[Note, ...] = ()


class Outcome(NamedTuple):
    """The result of a sample of several turns."""

    key: str
    cells: Cells
    # Whether its error may not recur.
    retryable: bool
    # The tokens of its first prompt.
    prompt: Sequence[int]
    # What a server has billed for all its turns.
    usage: Usage | None = None


def row_notices(rows: list[RowWork]) -> Notices:
    """The notices that are known without the model. They count input rows."""
    cuts = [cut for row in rows if (cut := row.slots[0].cells.get("truncated_tokens"))]
    notes = Counter({("cut_rows", ""): len(cuts), ("cut_tokens", ""): sum(cuts)})
    notes.update(note for row in rows for note in row.notes)
    return counted(notes)


@dataclass(frozen=True)
class ModelView:
    """What a task may know of the model."""

    facts: ModelFacts
    # The most positions of one sequence. None: any number, as with XL memory.
    context: int | None
    fingerprint: str
    # None for a task that reads no prompts.
    own_prompter: Prompter | None
    conditioner: Conditioner | None

    @property
    def prompter(self) -> Prompter:
        assert self.own_prompter is not None
        return self.own_prompter

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.own_prompter.tokenizer if self.own_prompter else None

    def condition(self, values: dict[str, Any]) -> Condition:
        if self.own_prompter and self.own_prompter.images:
            return self.own_prompter.image_condition(values)
        return self.conditioner.read(values) if self.conditioner else _UNCONDITIONED


class Task:
    """Turns a row into a request, and its result into cells. By default an input row gives one output row."""

    # The result columns that `show` and the report lead with.
    headline: ClassVar[tuple[str, ...]]
    # The task's own result columns, without the prefix. Their types are final after `fit`.
    fields: pa.Schema
    results_per_row = 1
    # Final after `input_columns`.
    reads_prompts = True
    # Whether cells point to files that the task reads.
    reads_outside = False
    # Whether the task takes prompts out of the row by itself, and so notes what their template drops.
    has_own_prompts = False
    # Whether requests go through `turns`, and whether that may act on the world.
    has_turns = has_side_effects = False
    # Whether the result is a text drawn token by token, which goes another way after a near tie.
    draws_text = False

    def __init__(self, job: Job) -> None:
        self.job = job
        self.templates: list[Template] = []
        # Rows are prepared in one thread and take their turns in another, and a tokenizer is not thread-safe.
        self.lock = threading.Lock()

    @cached_property
    def clean_error(self) -> Callable[[str], str]:
        return error_cleaner(self.job)

    @property
    def prompt(self) -> Prompt:
        return self.job.prompt

    def settings(self) -> dict[str, Any]:
        """The settings that the task adds to the fingerprint."""
        changed = {"task": self.job.task.departures(), "sampling": self.job.sampling.departures()}
        settings = {f"{section}.{key}": value for section, keys in changed.items() for key, value in keys.items()}
        settings.pop(f"task.{self.job.task.roots_key}", None)
        for template in self.templates:
            settings |= template.settings(template.key)
        return settings

    def input_columns(self, schema: pa.Schema) -> set[str]:
        """The columns that the task reads beside the prompt's. Raises JobError if the input lacks one."""
        return {column for template in self.templates for column in template.columns(schema)}

    def expect_tools(self) -> None:
        """Called if the input has a column of tools."""

    def outside_version(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        """A digest of the files that these rows point to."""
        raise NotImplementedError

    def fit(self, facts: ModelFacts) -> None:
        """Settle the types of `fields` from the model's config."""

    def check(self, model: ModelView) -> None:
        """Refuse settings that this model cannot honour."""

    def look_ahead(self, rows: list[dict[str, Any]]) -> None:
        """Called with the rows that are prepared next, for work that is faster in bulk."""

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        """A row's slots and its first request. Raises RowError for a row that cannot be processed."""
        raise NotImplementedError

    def failed_cells(self, index: int) -> Cells:
        """The cells of output row `index` of a row that could not be prepared."""
        return {}

    def error_in(self, slot: Slot, error: str) -> str:
        """A new or reused error as the row of `slot` shows it. Rows with the same key share a result."""
        return error

    def turns(self, request: Request) -> Turns:
        """Take a request of one key to its result. Each request that this yields must have that key."""
        return (yield request)

    def with_stored_replies(self, request: Request, stored: dict[str, Cells]) -> Request:
        """The request for `verify`: all that does not come from the model is taken from the `stored` cells, by key."""
        return request

    def totals(self, request: Request) -> dict[str, float]:
        """What a request adds to the sums that `plan` reports, beside its tokens."""
        return {}

    def inconsistency(self, stored: Cells, request: Request, model: ModelView) -> str | None:
        """For `verify`: how the `stored` cells of a result contradict each other, if they do."""
        return None

    def close(self) -> None:
        """End whatever `turns` has started. The task may be used again afterwards."""

    def cells(self, result: Any, slot: Slot) -> Cells:
        """The cells of a slot's last result."""
        raise NotImplementedError


def require_tokenizer(key: str, model: ModelView) -> None:
    if model.prompter.tokenizer is None:
        raise JobError(f"{key}: it is text, and the model has no tokenizer. Set model.tokenizer.")


def check_embedded(tokens: Iterable[int], model: ModelView) -> None:
    """Raise RowError for a token that the tokenizer has and the model lacks."""
    vocabulary = model.facts.vocabulary
    if outside := [token for token in tokens if vocabulary <= token < FIRST_VIRTUAL_TOKEN]:
        raise RowError(
            "unknown_token",
            f"the tokenizer makes {model.prompter.text_tokenizer.decode(outside[:1])!r} token {outside[0]}, and the "
            f"model has only {vocabulary} embeddings. Remove it from the text.",
        )


def softmax(logits: list[float]) -> list[float]:
    highest = max(logits)
    total = math.fsum(weights := [math.exp(logit - highest) for logit in logits])
    return [weight / total for weight in weights]
