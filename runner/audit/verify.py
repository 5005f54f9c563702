"""`rowmill verify`: checks every part against its records, then recomputes some rows."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from rowmill.runner.audit.attempts import open_attempts, own_overrides
from rowmill.runner.audit.recompute import nearly_equal, open_recomputation
from rowmill.runner.audit.redo import redo_step
from rowmill.runner.metrics import evaluate
from rowmill.runner.metrics.python import GRADES
from rowmill.runner.output.folder import DATA, MANIFEST, STALE, SUCCESS, OutputFolder, part_name
from rowmill.runner.output.footers import level_of
from rowmill.runner.output.migrations import added_figures, has_earlier_rules
from rowmill.runner.output.parts import count_errors
from rowmill.runner.output.results import Results
from rowmill.runner.output.status import MEMBERS, members_of
from rowmill.runner.plan.attempts import named_entry
from rowmill.runner.user_code import may_run, override_for
from rowmill.schemas.errors import DamagedRecordError, JobError, RowmillError, RunError, suggest
from rowmill.schemas.job import Job, redact
from rowmill.schemas.stored import Manifest, Overview, PartFooter, Plan

_PROBLEMS_SHOWN = 20


def verify(output: str | OutputFolder, rows: int, seed: int | None, overrides: Sequence[str]) -> dict[str, Any]:
    """What `rowmill verify --json` prints. `seed` decides which `rows` are computed again."""
    folder = OutputFolder(output) if isinstance(output, str) else output
    seed = random.randrange(10**6) if seed is None else seed
    try:
        if overview := folder.overview():
            return _verify_members(folder, overview, rows, seed, overrides)
        results = Results.open(folder, own_overrides(overrides))
    except DamagedRecordError as error:
        raise RunError(str(error)) from None  # A mismatch like any other, and no mistake in the command.
    footers: list[PartFooter] = []
    verdict: dict[str, Any] = {"output": results.folder.name, "parts": results.plan.parts, "rows": results.plan.rows}
    verdict |= {"seed": seed, "rows_recomputed": 0, "comparison": None, "unchecked": _python_not_run(results.job)}
    try:
        problems = list(_check_storage(results, footers))
        attempts = [] if problems else open_attempts(results, overrides, problems)
        if not problems and rows and not results.plan.runs_model:
            problems, done = redo_step(results, rows, random.Random(seed))
            verdict |= done | {"unchecked": verdict["unchecked"] + done.get("unchecked", [])}
        elif not problems and rows and results.plan.input_rows:
            tables = [(attempt, attempt.footers) for attempt in attempts]
            problems, done = _recompute(tables if tables else [(results, footers)], rows, seed)
            verdict |= done
        if problems and has_earlier_rules(results.plan):
            problems.append("an earlier release wrote it, and may have misread its input. Run its job again to mend it")
    except DamagedRecordError as error:
        raise RunError(str(error)) from None  # An attempt's plan.
    except RowmillError as error:
        raise type(error)(redact(results.job, str(error))) from None
    return redact(results.job, verdict | {"ok": not problems, "problems": problems})


def _recompute(
    attempts: Sequence[tuple[Results, list[PartFooter]]], rows: int, seed: int
) -> tuple[list[str], dict[str, Any]]:
    """The mismatches, and the fields of the verdict that say what was run. A job without a fallback is one attempt."""
    problems: list[str] = []
    comparisons, recomputed = {}, set[tuple[int, int | None]]()
    for number, (results, footers) in enumerate(attempts):
        if footers:
            with named_entry(number), open_recomputation(results, footers) as recomputation:
                label = f"attempt {number}, " * (len(attempts) > 1)
                problems += (label + problem for problem in recomputation.check(rows, random.Random(seed)))
            comparisons[number], recomputed = recomputation.comparison, recomputed | recomputation.recomputed
    comparison = "; ".join(f"attempt {number} {text}" for number, text in comparisons.items())
    is_uniform = len(set(comparisons.values())) == 1
    return problems, {"rows_recomputed": len(recomputed), "comparison": comparisons[0] if is_uniform else comparison}


def _verify_members(
    folder: OutputFolder, overview: Overview, rows: int, seed: int, overrides: Sequence[str]
) -> dict[str, Any]:
    names, problems = [member.name for member in overview.members], []
    if not folder.exists(SUCCESS):
        problems.append(f"it is not complete: {SUCCESS} is missing")
    elif not folder.has_current(overview):
        problems.append(f"one of its {MEMBERS[overview.kind]} has changed since. Run its job again")
    for named in (
        override.split(".")[1] for override in overrides if override.startswith("steps.") and overview.kind == "steps"
    ):
        if named not in names:
            raise JobError(f"command line: steps.{named}: there is no such step. {suggest(named, names)}")
    members: dict[str, dict[str, Any]] = {}
    for member in overview.members:
        inner = folder.member(member.name)
        if (plan := inner.plan()) or inner.overview():
            theirs = _overrides_of(member.name, plan, overrides) if plan and overview.kind == "steps" else overrides
            members[member.name] = verify(inner, rows, seed, theirs) | {"values": member.values}
        else:
            problems.append(f"{member.name} is missing")
    problems += [f"{name}: {problem}" for name, member in members.items() for problem in member["problems"]]
    verdict = {name: sum(member[name] for member in members.values()) for name in ("parts", "rows", "rows_recomputed")}
    unchecked = [
        f"{name}: " + (note.replace(" add ", f" add steps.{name}.") if overview.kind == "steps" else note)
        for name, member in members.items()
        for note in member["unchecked"]
    ]
    details = {"seed": seed, "comparison": None, "unchecked": unchecked, "ok": not problems, "problems": problems}
    return {"output": folder.name} | verdict | details | {MEMBERS[overview.kind]: members}


def _overrides_of(step: str, plan: Plan, overrides: Sequence[str]) -> list[str]:
    """The overrides that apply to a step. One that names no step is for every step with a model."""
    shared = [override for override in overrides if plan.runs_model and not override.startswith("steps.")]
    return shared + [override.split(".", 2)[2] for override in overrides if override.startswith(f"steps.{step}.")]


def _python_not_run(job: Job) -> list[str]:
    named = {f"metrics.{at}.function": metric.function for at, metric in enumerate(job.metrics)}
    return [
        f"its Python was not run. To run it, add {override_for(key, reference)} with the file's path"
        for key, reference in (named | {"python": getattr(job, "python", None)}).items()
        if reference and not may_run(job, reference)
    ]


def describe_verdict(verdict: dict[str, Any]) -> str:
    lines = [_summary(member) for member in members_of(verdict).values()]
    lines += [f"unchecked {note}" for note in verdict["unchecked"]]
    lines += [f"MISMATCH  {problem}" for problem in verdict["problems"][:_PROBLEMS_SHOWN]]
    if len(verdict["problems"]) > _PROBLEMS_SHOWN:
        lines.append(f"and {len(verdict['problems']) - _PROBLEMS_SHOWN:,} more; --json lists all")
    return "\n".join([*lines, _summary(verdict)])


def _summary(verdict: dict[str, Any]) -> str:
    recomputed = f"{verdict['rows_recomputed']:,} of {verdict['rows']:,} rows recomputed"
    if verdict["comparison"]:
        recomputed += f" (--seed {verdict['seed']}) and compared {verdict['comparison']}"
    word = "FAILED" if not verdict["ok"] else "partly checked" if verdict["unchecked"] else "ok"
    return (
        f"{word}: {verdict['output']}: {verdict['parts']:,} part{'s' * (verdict['parts'] != 1)} checked; {recomputed}"
    )


def _check_storage(results: Results, footers: list[PartFooter]) -> Iterator[str]:
    """The problems of the parts and the manifest. The sound parts' footers are added to `footers`."""
    folder, plan = results.folder, results.plan
    manifest = folder.readable_manifest()
    if manifest is None or manifest.plan_id != plan.id:
        is_stale = folder.exists(STALE)
        why = "it is out of date" if is_stale else f"{SUCCESS} or {MANIFEST} is missing, damaged or from another plan"
        yield f"the table is not complete: {why}"
        manifest = None
    expected, present = list(map(part_name, range(plan.parts))), {stamp.path for stamp in folder.listing(DATA)}
    yield from (f"{name} does not belong to the table" for name in sorted(present.difference(expected)))
    schemas: list[Any] = []
    for index, name in enumerate(expected):
        try:
            if name not in present:
                raise ValueError("it is missing")
            footers.append(_check_part(results, index, manifest, schemas))
        except ValueError as error:
            yield f"{name}: {error}"
    if manifest and len(footers) == plan.parts:
        yield from _check_manifest(results, manifest, footers)


def _check_part(results: Results, index: int, manifest: Manifest | None, schemas: list[Any]) -> PartFooter:
    """A sound part's footer. Raises ValueError with what is wrong with any other."""
    folder, plan, name = results.folder, results.plan, part_name(index)
    with folder.open_part(name) as part:
        footer, first = part.footer, index * plan.rows_per_part
        if not plan.owns(footer, index):
            raise ValueError("it belongs to another plan or place")
        if manifest and manifest.part_digests[index : index + 1] != (footer.data_digest,):
            raise ValueError("its content has changed since it was written")
        schemas[:] = schemas or [part.schema]
        if part.schema != schemas[0]:
            raise ValueError("its columns differ from the other parts'")
        # All of its columns are read, to show that they can be.
        if not plan.runs_model:
            deque(part.tables(), maxlen=0)
            return footer
        tables = (table.select([f"{footer.prefix}row", f"{footer.prefix}error"]) for table in part.tables())
        rows = [row for table in tables for row in table.rename_columns(["row", "error"]).to_pylist()]
    positions: Sequence[int] = range(first, min(first + plan.rows_per_part, plan.input_rows))
    if results.job.input.selects:
        positions = sorted(row["row"] for row in rows[:: plan.results_per_row])
    if [row["row"] for row in rows] != [position for position in positions for _ in range(plan.results_per_row)]:
        raise ValueError(f"it does not hold the input's rows from {first} on, each once")
    if count_errors(rows) != footer.errors:
        raise ValueError("its failed rows are not those that its footer counts")
    return footer


def _check_manifest(results: Results, manifest: Manifest, footers: list[PartFooter]) -> Iterator[str]:
    failed = sum(count.rows for footer in footers for count in footer.errors.values())
    if (manifest.rows, manifest.rows_failed, manifest.reproducibility) != (
        results.plan.rows,
        failed,
        level_of(footers),
    ):
        yield f"{MANIFEST}: its counts or its level are not those of the parts"
    if (manifest.job, manifest.fingerprint) != (results.plan.job, results.plan.fingerprint):
        yield f"{MANIFEST}: its settings are not those of the plan"
    yield from (f"{name}: it has changed since it was written" for name in results.folder.altered(manifest.files))
    if GRADES in results.folder.altered(manifest.files):
        return
    added = added_figures(results.plan)
    stored, fresh = (
        [metric.model_dump(exclude=dict.fromkeys(added, True) | {"groups": {"__all__": added}}) for metric in metrics]
        for metrics in (manifest.metrics, evaluate(results).metrics)
    )
    # Another version of a library may round the last digits differently.
    if not nearly_equal(stored, fresh, relative=1e-9, absolute=1e-12):
        yield f"{MANIFEST}: its metrics are not those of the rows"
