"""One shard on its way from input rows to a part."""

from collections.abc import Iterator
from typing import Any

from rowmill.backends.types.requests import Group, Request
from rowmill.backends.types.results import Failure, Result
from rowmill.backends.types.route import Route
from rowmill.runner.inputs.files import Shard
from rowmill.runner.output.parts import count_errors, encode_part, new_tokens, repeat_rows, result_columns, tally
from rowmill.runner.pipeline.groups import cut_groups
from rowmill.runner.pipeline.reuse import ResultIndex
from rowmill.runner.planning.plan import Preparation
from rowmill.runner.tasks.base import Cells, RowWork, Slot
from rowmill.schemas.stored import Environment, PartFooter, combined_level, digest


def read_shards(preparation: Preparation) -> Iterator[Shard]:
    plan, columns = preparation.plan, {*preparation.setup.columns, *preparation.kept.names}
    return preparation.inputs.shards(plan.rows_per_part, plan.input_rows, columns)


def prepare_rows(preparation: Preparation, shard: Shard) -> list[RowWork]:
    return preparation.setup.prepare(shard.values(preparation.setup.columns), shard.first_row)


class ShardWork:
    """Collects a shard's results: from earlier runs where they exist, from the model for the rest."""

    def __init__(self, preparation: Preparation, route: Route, shard: Shard, index: ResultIndex) -> None:
        self._preparation, self._route, self._shard, self.index = preparation, route, shard, shard.index
        self._rows = prepare_rows(preparation, shard)
        self._digest = digest([slot.key for row in self._rows for slot in row.slots])
        self._results: dict[str, Cells] = {}
        self._origins: dict[int, PartFooter] = {}
        self._environments: list[Environment] = []
        self._retryable: set[str] = set()
        # Equal keys have equal results, so each is asked for once, however many output rows wait for it.
        self._waiting: dict[str, list[Slot]] = {}
        self.degraded = False
        self.rows_reused = 0
        whole = cut_groups(route, self._distinct_requests())
        self.groups = [Group(shard.index, left) for each in whole if (left := self._look_up(each, index))]
        # What can be saved as one, once it is finished.
        self._unsaved = [[key for request in group.requests for key in request.keys] for group in self.groups]
        self.rows = sum(len(row.slots) for row in self._rows)
        self.rows_waiting = sum(map(len, self._waiting.values()))

    @property
    def done(self) -> bool:
        return not self._waiting

    def accept(self, result: Result) -> int:
        """Returns how many output rows it completes."""
        slots = self._waiting[result.key]
        if not isinstance(result, Failure):
            self._results[result.key] = self._preparation.task.cells(result, slots[0])
        else:
            if result.retryable:
                self._retryable.add(result.key)
            self._results[result.key] = {"error": result.error}
        del self._waiting[result.key]
        return len(slots)

    def note_environment(self, environment: Environment | None) -> None:
        if environment and environment not in self._environments:
            self._environments.append(environment)

    def part(self) -> tuple[PartFooter, bytes]:
        preparation = self._preparation
        rows: list[Cells] = [
            {**self._results.get(slot.key, {}), **slot.cells, "row": position, "key": slot.key}
            for position, row in enumerate(self._rows, self._shard.first_row)
            for slot in row.slots
        ]
        kept = zip(preparation.kept.names, self._shard.arrays(preparation.kept), strict=True)
        columns = {name: repeat_rows(column, preparation.task.results_per_row) for name, column in kept}
        footer = self._footer(
            len(rows),
            errors=count_errors(rows),
            retryable=[position for position, row in enumerate(rows) if row["key"] in self._retryable],
            prompt_tokens=sum(row.get("prompt_tokens") or 0 for row in rows[:: preparation.task.results_per_row]),
            tallies=tally(rows),
            generated_tokens=sum(map(new_tokens, rows)),
        )
        return footer, encode_part(columns | result_columns(rows, preparation.task, footer.prefix), footer)

    def take_unsaved(self) -> bytes | None:
        """The results since the last call, as a file. At level `batch` only whole groups repeat, so only they count."""
        finished = []
        for keys in self._unsaved:
            waiting = [key for key in keys if key in self._waiting]
            if not waiting or self._route.level != "batch":
                finished += [key for key in keys if key not in self._waiting and key not in self._retryable]
                keys[:] = waiting
        if not finished:
            return None
        rows = [self._results[key] | {"key": key} for key in finished]
        footer = self._footer(len(rows))
        return encode_part(result_columns(rows, self._preparation.task, footer.prefix), footer)

    def _distinct_requests(self) -> list[Request]:
        requests = []
        for row in self._rows:
            if row.request:
                new = [slot.key for slot in row.slots if slot.key not in self._waiting]
                for slot in row.slots:
                    self._waiting.setdefault(slot.key, []).append(slot)
                if new:
                    requests.append(row.request if len(new) == len(row.slots) else row.request.only(set(new)))
        return requests

    def _look_up(self, requests: list[Request], index: ResultIndex) -> list[Request]:
        """Takes what earlier runs have computed, and returns the rest."""
        keys = [] if index.is_empty else [key for request in requests for key in request.keys]
        found = {key: finding for key in keys if (finding := index.find(key, self._digest))}
        if not found:
            return requests
        for key, finding in found.items():
            self._results[key], self._origins[id(finding.origin)] = finding.cells, finding.origin
            self.rows_reused += len(self._waiting.pop(key))
        self.degraded |= len(found) < len(keys)
        return [request.only(self._waiting) for request in requests if not found.keys() >= set(request.keys)]

    def _footer(self, rows: int, **details: Any) -> PartFooter:
        plan = self._preparation.plan
        return PartFooter(
            plan_id=plan.id,
            fingerprint=plan.fingerprint.id,
            index=self._shard.index,
            rows=rows,
            prefix=self._preparation.job.output.prefix,
            input_digest=self._digest,
            **self._provenance(),
            **details,
        )

    def _provenance(self) -> dict[str, Any]:
        """How the results were made, by this run and by those that some of them came from."""
        route, origins = self._route, list(self._origins.values())
        ways = [origin.way for origin in origins]
        accelerators = {origin.accelerator for origin in origins}
        environments = [environment for origin in origins for environment in origin.environments]
        if self.groups or not origins:
            ways.insert(0, (route.level, route.engine, route.limits if route.level == "batch" else None))
            accelerators.add(route.accelerator)
            environments += self._environments or [route.environment]
        level, (_, engine, limits) = combined_level(ways), ways[0]
        # At level `batch`, only whole groups of the very same rows repeat.
        if level == "batch" and (self.degraded or any(origin.input_digest != self._digest for origin in origins)):
            level = "none"
        return {
            "level": level,
            "engine": engine,
            "accelerator": accelerators.pop() if len(accelerators) == 1 else None,
            "environments": [each for i, each in enumerate(environments) if each not in environments[:i]],
            "batch_limits": limits if level == "batch" else None,
        }
