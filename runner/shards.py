"""One shard on its way from input rows to a part."""

from collections.abc import Iterator
from typing import Any

from rowmill.backends.api import Failure, Group, Result, Route
from rowmill.runner.inputs import Shard
from rowmill.runner.parts import count_errors, encode_part, repeat_rows, result_columns, tally
from rowmill.runner.plan import Preparation
from rowmill.runner.reuse import ResultIndex
from rowmill.runner.tasks.base import Cells, RowWork, Slot
from rowmill.schemas.stored import Level, PartFooter, digest, lowest_level


def read_shards(preparation: Preparation) -> Iterator[Shard]:
    plan, columns = preparation.plan, {*preparation.setup.columns, *preparation.kept.names}
    return preparation.inputs.shards(plan.rows_per_part, plan.input_rows, columns)


def prepare_rows(preparation: Preparation, shard: Shard) -> list[RowWork]:
    setup = preparation.setup
    return [setup.prepare(values, row) for row, values in enumerate(shard.values(setup.columns), shard.first_row)]


class ShardWork:
    """Collects a shard's results: from earlier runs where they exist, from the model for the rest."""

    def __init__(self, preparation: Preparation, route: Route, shard: Shard, index: ResultIndex) -> None:
        self._preparation, self._route, self._shard = preparation, route, shard
        self._rows = prepare_rows(preparation, shard)
        self._digest = digest([slot.key for row in self._rows for slot in row.slots])
        self._results: dict[str, Cells] = {}
        self._origins: dict[int, PartFooter] = {}
        self._retryable: set[str] = set()
        self._unsaved: list[str] = []
        # Equal keys have equal results, so each is asked for once, however many output rows wait for it.
        self._waiting: dict[str, list[Slot]] = {}
        self.degraded = False
        self.rows_reused = 0
        requests = []
        for row in self._rows:
            if row.request and (missing := {slot.key for slot in row.slots if self._needs_request(slot, index)}):
                requests.append(row.request.only(missing))
        self.group = Group(shard.index, requests)
        self.rows = sum(len(row.slots) for row in self._rows)
        self.rows_waiting = sum(map(len, self._waiting.values()))

    @property
    def done(self) -> bool:
        return not self._waiting

    def accept(self, result: Result) -> int:
        """Returns how many output rows it completes."""
        slots = self._waiting[result.key]
        if isinstance(result, Failure):
            self._results[result.key] = {"error": result.error}
        else:
            self._results[result.key] = self._preparation.task.cells(result, slots[0])
        if isinstance(result, Failure) and result.retryable:
            self._retryable.add(result.key)
        else:
            self._unsaved.append(result.key)
        del self._waiting[result.key]
        return len(slots)

    def part(self) -> bytes:
        preparation = self._preparation
        rows: list[Cells] = [
            self._results.get(slot.key, {}) | slot.cells | {"row": position, "key": slot.key}
            for position, row in enumerate(self._rows, self._shard.first_row)
            for slot in row.slots
        ]
        kept = zip(preparation.kept.names, self._shard.arrays(preparation.kept), strict=True)
        columns = {name: repeat_rows(column, preparation.task.results_per_row) for name, column in kept}
        footer = self._footer(
            len(rows),
            errors=count_errors(rows),
            retryable=[position for position, row in enumerate(rows) if row["key"] in self._retryable],
            prompt_tokens=sum(row.slots[0].cells.get("prompt_tokens", 0) for row in self._rows),
            tallies=tally(rows),
            generated_tokens=sum(len(row.get("token_ids") or ()) for row in rows),
        )
        return encode_part(columns | result_columns(rows, preparation.task, footer.prefix), footer)

    def unsaved(self) -> bytes | None:
        """The results since the last `mark_saved`, as a file. Only at level `row` do single rows repeat."""
        if not self._unsaved or self._route.level != "row":
            return None
        rows = [self._results[key] | {"key": key} for key in self._unsaved]
        footer = self._footer(len(rows), **self._provenance([]))
        return encode_part(result_columns(rows, self._preparation.task, footer.prefix), footer)

    def mark_saved(self) -> None:
        self._unsaved.clear()

    def _needs_request(self, slot: Slot, index: ResultIndex) -> bool:
        if slot.key in self._waiting:
            self._waiting[slot.key].append(slot)
            return False
        if slot.key not in self._results and (found := index.find(slot.key, self._digest)):
            self._results[slot.key] = found.cells
            self._origins[id(found.origin)] = found.origin
        if slot.key in self._results:
            self.rows_reused += 1
            return False
        self._waiting[slot.key] = [slot]
        return True

    def _footer(self, rows: int, **details: Any) -> PartFooter:
        plan = self._preparation.plan
        return PartFooter(
            plan_id=plan.id,
            fingerprint=plan.fingerprint.id,
            index=self._shard.index,
            rows=rows,
            prefix=self._preparation.job.output.prefix,
            input_digest=self._digest,
            **(self._provenance(list(self._origins.values())) | details),
        )

    def _provenance(self, origins: list[PartFooter]) -> dict[str, Any]:
        """How the results were made, given the files that some of them came from."""
        route, computed = self._route, bool(self.group.requests)
        if not computed and len(origins) == 1 and origins[0].input_digest == self._digest:
            return {name: getattr(origins[0], name) for name in ("level", "engine", "environments", "batch_limits")}
        levels: list[Level] = [origin.level for origin in origins]
        environments = [environment for origin in origins for environment in origin.environments]
        engine = route.engine if computed or not origins else origins[0].engine
        if computed or not origins:
            levels.append(route.level)
            environments.append(route.environment)
        level = lowest_level(levels)
        # At level `batch`, only whole batches repeat.
        if (self.degraded and route.level != "row") or (origins and level != "row"):
            level = "none"
        return {
            "level": level,
            "engine": engine,
            "environments": [each for i, each in enumerate(environments) if each not in environments[:i]],
            "batch_limits": route.limits if level == "batch" else None,
        }
