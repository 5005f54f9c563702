"""Checks a table's rows against the model that is said to have made them."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import pyarrow as pa

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.families import DECODING
from rowmill.backends.types.requests import GenerateRequest, Passage, Request, ScoreRequest
from rowmill.backends.types.results import Failure, Scores
from rowmill.runner.audit.sampling import run_requests
from rowmill.runner.execute import Executor, executor_of
from rowmill.runner.inputs.readers.arrow import ArrowBatch
from rowmill.runner.inputs.splits import InputChanged
from rowmill.runner.output.accounts import Payer
from rowmill.runner.output.folder import part_name
from rowmill.runner.output.footers import environments_of, level_of
from rowmill.runner.output.migrations import OLD_INT8_TOLERANCE, added_columns, has_old_int8
from rowmill.runner.output.parts import result_schema, result_table
from rowmill.runner.output.results import Results, input_schema
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.fingerprint import differences
from rowmill.runner.plan.model import resolve_model
from rowmill.runner.plan.skipping import only_samples
from rowmill.runner.tasks.base import SKIPPED, Cells, Outcome, RowWork, Slot, Task
from rowmill.runner.tasks.costs import COST_FIELDS
from rowmill.runner.terminal import shorten
from rowmill.runner.tools.toolsets import with_stored_toolset
from rowmill.schemas.errors import JobError
from rowmill.schemas.stored import PartFooter
from rowmill.schemas.tasks import TaskSettings

# Where bits are not promised: how far a number may be off, relative to its size or to 1.
_TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "int16": 2e-2, "bfloat16": 1e-1, "fp8": 1e-1, "int8": 1e-1}
_OTHER_INPUT = "the input has other rows by now. Restore the input, or run the job again."


@dataclass(frozen=True)
class _Claim:
    """One stored output row, and what it should be the result of."""

    part: int
    # The position among the job's input rows.
    index: int
    stored: Cells
    slot: Slot
    request: Request | None

    def fault(self, what: str) -> str:
        return f"{part_name(self.part)}, row {self.stored['row']}: {what}"


@contextmanager
def open_recomputation(results: Results, footers: list[PartFooter]) -> Iterator["Recomputation"]:
    """A recomputation on one replica, with the engine that made the rows."""
    job = results.job
    hardware: dict[str, Any] = {"data_parallel": 1}
    if job.hardware.batching == "auto" and {footer.engine for footer in footers} in ({"packed"}, {"left_pad"}):
        hardware["batching"] = footers[0].engine
    # Any other accelerator is what `auto` takes where there is one. Without it, rows are checked within tolerances.
    if job.hardware.accelerator == "auto" and {footer.accelerator for footer in footers} == {"cpu"}:
        hardware["accelerator"] = "cpu"
    job = job.model_copy(update={"hardware": job.hardware.model_copy(update=hardware)})
    with closing(executor_of(job)) as executor:
        executor.payer = Payer(results.folder, is_sample=True)
        executor.warm_up(rows=0)  # The replica imports its libraries while the stored rows are checked.
        yield Recomputation(results, footers, executor)


class Recomputation:
    """Computes stored rows again: bit for bit where that is promised, and else within a tolerance."""

    def __init__(self, results: Results, footers: list[PartFooter], executor: Executor) -> None:
        self._results, self._footers, self._executor = results, footers, executor
        job, plan, engines = executor.job, results.plan, {footer.engine for footer in footers}
        job = with_stored_toolset(job, plan.toolset)
        self._model = resolve_model(bind(job, input_schema(plan)), executor, plan)
        if self._model.fingerprint.id != plan.fingerprint.id:
            changed = "; ".join(differences(plan.fingerprint, self._model.fingerprint))
            raise JobError(
                f"The rows cannot be recomputed: {changed}. Name the original files, as in model.uri=FOLDER, "
                "and give a value that was not stored, as in params.NAME=VALUE."
            )
        self._execution, self._level = self._model.execution, level_of(footers)
        if self._level == "batch" and (limits := next((f.batch_limits for f in footers if f.batch_limits), None)):
            self._execution = replace(self._execution, limits=limits.completed_by(plan.batch_limits or limits))
        old_int8, here = has_old_int8(plan), self._execution.environment
        same_machine = not old_int8 and {there.difference_from(here) for there in environments_of(footers)} == {""}
        self._exact = (
            same_machine and engines == {self._execution.engine} and self._level == self._execution.level != "none"
        )
        # Each stored token is then fed in and drawn again, at all positions of a row in one pass.
        self._replays = self._exact and self._level == "row"
        self._tolerance = 0.0 if self._exact else _TOLERANCES[job.model.quantize or plan.model.dtype or "bfloat16"]
        reason = "the level is `none`" if self._level == "none" else "the processor, libraries or engine differ"
        if old_int8:
            reason = "an earlier release quantised them in another way"
            self._tolerance = OLD_INT8_TOLERANCE if job.task.kind in DECODING else self._tolerance
        self.comparison = "bit for bit" if self._exact else f"within {self._tolerance:g}, since {reason}"
        # The input row and the sample of each output row that was computed again.
        self.recomputed: set[tuple[int, int | None]] = set()

    def check(self, count: int, generator: random.Random) -> Iterator[str]:
        """Every row's key and text are checked, and `count` input rows are computed again."""
        plan, rows = self._results.plan, self._results.computed_rows
        chosen = set(generator.sample(rows, min(count, len(rows))))
        if self._exact and self._level == "batch":
            # Only whole batches repeat.
            indexes = [footer.index for footer in self._footers]
            parts = generator.sample(indexes, min(len(indexes), -(-count // plan.rows_per_part)))
            chosen = {
                row for part in parts for row in range(part * plan.rows_per_part, (part + 1) * plan.rows_per_part)
            }
        groups: dict[int, list[_Claim]] = {}
        for claim in self._claims():
            if isinstance(claim, str):
                yield claim
            elif claim.stored["key"] != claim.slot.key:
                yield claim.fault("its key is not that of its input, so one of them was changed")
            elif fault := self._inconsistency(claim):
                yield claim.fault(fault)
            elif claim.index in chosen and claim.request:
                groups.setdefault(claim.part if self._level == "batch" else 0, []).append(claim)
        yield from self._recompute(groups)

    def _claims(self) -> Iterator[_Claim | str]:
        """Every stored row with its request, and a text for each problem found on the way.

        Prompts come from the output's copy of the input columns, so that someone without the input can check it.
        The input is read only where that copy is missing, or has lost something by its change of type.
        """
        results, model, size = self._results, self._model, self._results.plan.results_per_row
        prefix = results.job.output.prefix
        lacking = {name for name in added_columns(model.task) if prefix + name not in results.schema.names}
        names = [name for name in result_schema(model.task).names if name not in lacking]
        dropped = set(filter(results.is_dropped, model.binding.columns))
        kept = pa.schema(
            [field for field in input_schema(results.plan) if field.name in model.binding.columns - dropped]
        )
        shards, needed = None, [*kept.names, *(prefix + name for name in names)]
        for footer in self._footers:
            table, first = results.table(footer.index, needed), footer.index * results.plan.rows_per_part
            stored = table.select([prefix + name for name in names]).rename_columns(names).to_pylist()
            values = [row for batch in table.to_batches() for row in ArrowBatch(batch).values(model.binding.columns)][
                ::size
            ]
            rows = [] if dropped else model.request_builder.prepare(values, [row["row"] for row in stored[::size]])
            # A line that could not be read has left no values there.
            rows = [_as_stored(stored[at * size : (at + 1) * size], row) for at, row in enumerate(rows)]
            rows = _as_tried(stored, rows)
            if [slot.key for row in rows for slot in row.slots] != [row["key"] for row in stored]:
                try:
                    shards = shards or results.shards(model.binding.columns)
                    shard = next(shard for shard in shards if shard.index == footer.index)
                except (JobError, InputChanged) as error:
                    if dropped:
                        reason = _OTHER_INPUT if isinstance(error, InputChanged) else error
                        raise JobError(f"The output lacks the column {min(dropped)!r}, and {reason}") from None
                    shards = None
                else:
                    rows = model.request_builder.prepare(shard.values(model.binding.columns), shard.positions)
                    rows = _as_tried(stored, rows)
                    for name, column in zip(kept.names, shard.arrays(kept), strict=True):
                        pairs = enumerate(zip(column.to_pylist(), table[name].to_pylist()[::size], strict=True), first)
                        where = (f"{part_name(footer.index)}, row {at}" for at, (a, b) in pairs if repr(a) != repr(b))
                        yield from (f"{place}: its input columns are not those of the input" for place in where)
            slots = [(slot, row.request) for row in rows for slot in row.slots]
            for position, (cells, (slot, request)) in enumerate(zip(stored, slots, strict=True)):
                if position not in footer.retryable and slot.key != SKIPPED:
                    yield _Claim(footer.index, first + position // size, cells, slot, request)

    def _inconsistency(self, claim: _Claim) -> str | None:
        stored, model = claim.stored, self._model.request_builder.model
        if claim.request is None:
            return None if stored["error"] else "it has a result, but its input cannot be processed"
        if wrong := [name for name, value in claim.slot.cells.items() if stored.get(name, value) != value]:
            return f"{wrong[0]} does not follow from its input"
        return self._model.task.inconsistency(stored, claim.request, model) if model else None

    def _recompute(self, groups: dict[int, list[_Claim]]) -> Iterator[str]:
        self.recomputed = {(one.index, one.stored.get("sample_index")) for claims in groups.values() for one in claims}
        requests = {index: _requests(claims, self._model.task, self._replays) for index, claims in groups.items()}
        results = run_requests(self._executor, self._model, self._execution, requests)
        task, diverged, unscorable = self._model.task, [], []
        for index, claims in groups.items():
            for claim in claims:
                result = results[index, claim.slot.key]
                cells = {"error": result.error} if isinstance(result, Failure) else task.cells(result, claim.slot)
                if cells.get("error"):
                    cells["error"] = task.error_in(claim.slot, cells["error"])
                row = cells | claim.slot.cells | {name: claim.stored[name] for name in ("row", "key")}
                (fresh,) = result_table([row], result_schema(task)).to_pylist()
                # Rows of an earlier release have no value in a column that was added since.
                held = (name for name in fresh if name not in added_columns(task) or claim.stored.get(name) is not None)
                wrong = [
                    name
                    for name in held
                    if name not in COST_FIELDS and not self._agrees(claim.stored[name], fresh[name])
                ]
                # Without the same bits, two alternatives may change places. Their values are still compared.
                wrong = [name for name in wrong if self._exact or name != "top_token_ids"]
                if wrong == ["response"] and not self._exact:
                    wrong *= not self._agrees(*(json.loads(side["response"] or "0") for side in (claim.stored, fresh)))
                # A near tie may also decide whether a constrained row is cut short.
                other_tokens = (
                    not self._exact
                    and task.draws_text
                    and {"token_ids", "text", "response", "messages", "segments"} & set(wrong)
                    and not isinstance(result, Failure)
                )
                if other_tokens and "token_ids" in wrong and isinstance(claim.request, GenerateRequest):
                    diverged.append((claim, result.prompt if isinstance(result, Outcome) else claim.request.prompt))
                elif other_tokens and (
                    not capabilities_of(task.job).scores_tokens or not isinstance(claim.request, GenerateRequest)
                ):
                    unscorable.append(claim)
                elif wrong:
                    old, new = (shorten(repr(cells[wrong[0]]), 80) for cells in (claim.stored, fresh))
                    yield claim.fault(f"{self._results.job.output.prefix}{wrong[0]} is {old}, recomputed {new}")
        yield from self._rescore(diverged)
        if unscorable:
            self.comparison += f"; {len(unscorable):,} came out with other texts, which cannot be scored here"
        greedy = [claim for claim in unscorable if claim.stored.get("temperature") == 0 or "segments" in claim.stored]
        if len(greedy) > len(self.recomputed) / 2:
            yield greedy[0].fault(
                f"its text differs, like that of {len(greedy):,} of the {len(self.recomputed):,} recomputed rows"
            )

    def _rescore(self, diverged: list[tuple[_Claim, Sequence[int]]]) -> Iterator[str]:
        """Score the stored tokens of rows where a near tie went otherwise. They must have their log-probability.

        Each row comes with its first prompt.
        """
        requests: list[Request] = []
        for index, (claim, prompt) in enumerate(diverged):
            if isinstance(claim.request, GenerateRequest) and (drawn := claim.stored["token_ids"]):
                tokens = (*prompt[: claim.stored["prompt_tokens"]], *drawn)
                passage = Passage(tokens, min(len(drawn), len(tokens) - 1))
                requests.append(ScoreRequest(str(index), (passage,), claim.request.conditions))
        scoring = replace(self._execution, task=TaskSettings(kind="score"))
        results = run_requests(self._executor, self._model, scoring, {0: requests})
        for index, (claim, _) in enumerate(diverged):
            result, logprob = results.get((0, str(index))), None
            if isinstance(result, Scores):
                (scored,) = result.token_logprobs
                mask = claim.stored.get("token_mask")
                logprob = math.fsum(compress(scored, mask[-len(scored) :]) if mask else scored)
            if not self._agrees(claim.stored["logprob"], logprob):
                yield claim.fault(f"its tokens have the log-probability {logprob}, not {claim.stored['logprob']}")
        if diverged:
            self.comparison += f"; {len(diverged):,} came out with other tokens, so the stored ones were scored"

    def _agrees(self, stored: Any, fresh: Any) -> bool:
        return nearly_equal(stored, fresh, self._tolerance, self._tolerance)


def nearly_equal(stored: Any, fresh: Any, relative: float, absolute: float) -> bool:
    """Whether two values are equal, with keys in the same order. Each float within may be off by either tolerance."""
    if isinstance(stored, dict) and isinstance(fresh, dict):
        return list(stored) == list(fresh) and nearly_equal([*stored.values()], [*fresh.values()], relative, absolute)
    if isinstance(stored, list) and isinstance(fresh, list):
        pairs = zip(stored, fresh, strict=True)
        return len(stored) == len(fresh) and all(nearly_equal(a, b, relative, absolute) for a, b in pairs)
    if isinstance(stored, float) and isinstance(fresh, float):
        return math.isclose(stored, fresh, rel_tol=relative, abs_tol=absolute)
    return stored == fresh


def _as_stored(stored: list[Cells], row: RowWork) -> RowWork:
    if row.request is None and all(cells["error"] for cells in stored):
        return RowWork([Slot(cells["key"], {}) for cells in stored])
    return row


def _as_tried(stored: list[Cells], rows: list[RowWork]) -> list[RowWork]:
    """The prepared rows, without the samples that an attempt of `errors.fallback` has skipped."""
    is_tried = (cells["key"] != SKIPPED for cells in stored)
    return [only_samples(row, [next(is_tried, True) for _ in row.slots]) for row in rows]


def _requests(claims: list[_Claim], task: Task, replays: bool) -> list[Request]:
    """The requests that a run would make for these rows: each key once."""
    asked: dict[int, tuple[Request, dict[str, Cells]]] = {}
    seen: set[str] = set()
    for claim in claims:
        if claim.request and claim.slot.key not in seen:
            seen.add(claim.slot.key)
            asked.setdefault(claim.index, (claim.request, {}))[1][claim.slot.key] = claim.stored
    requests: list[Request] = []
    for of_all_samples, stored in asked.values():
        request = task.with_stored_replies(of_all_samples.only(stored), stored)
        requests += _replayed(request, stored) if replays else [request]
    return requests


def _replayed(request: Request, stored: dict[str, Cells]) -> list[Request]:
    """A request for each sample, with its stored tokens. From the first that is not drawn again, it generates."""
    if not isinstance(request, GenerateRequest):
        return [request]
    return [
        replace(request, samples=(replace(sample, stored_output=stored[sample.key]["token_ids"] or (), replay=True),))
        for sample in request.samples
    ]
