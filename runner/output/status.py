"""`rowmill status`: progress and errors, from storage alone."""

import json
import posixpath
from collections.abc import Callable
from textwrap import indent
from typing import Any

from rowmill.runner.metrics import metric_lines
from rowmill.runner.notices import as_data, notice, notice_lines
from rowmill.runner.output.attempts import StoredAttempt, folder_of_attempt, progress_of, total_counts
from rowmill.runner.output.batch_store import BatchStore
from rowmill.runner.output.folder import OVERVIEW, PLAN, SAVED, STALE, OutputFolder
from rowmill.runner.output.footers import finished_parts, level_of, notices_of
from rowmill.runner.output.ledger import Ledger, describe_spending, is_within, outermost
from rowmill.runner.output.migrations import has_earlier_rules
from rowmill.runner.output.parts import merge_errors
from rowmill.runner.terminal import shorten
from rowmill.schemas.spending import OpenBatch
from rowmill.schemas.stored import Manifest, Overview, PartFooter, Plan

# The key under which commands list the members of each kind of overview.
MEMBERS = {"steps": "steps", "matrix": "combinations"}


def read_status(output: str | OutputFolder) -> dict[str, Any]:
    """What `rowmill status --json` prints."""
    folder = OutputFolder(output) if isinstance(output, str) else output
    status, ledger = _status_of(folder), Ledger(outermost(folder)).read()
    _add_spending(status, ledger, BatchStore(ledger.folder).open_batches(), ledger.path_of(folder))
    return status


def _add_spending(status: dict[str, Any], ledger: Ledger, batches: list[OpenBatch], path: str) -> None:
    if spending := ledger.summary(path):
        status["spending"] = spending
    if batches := [batch for batch in batches if is_within(batch.path, path)]:
        status["batches"] = [{"id": batch.id or None, "requests": batch.requests} for batch in batches]
    for name, member in members_of(status).items() if spending or batches else ():
        _add_spending(member, ledger, batches, posixpath.join(path, name))


def _status_of(folder: OutputFolder) -> dict[str, Any]:
    if overview := folder.overview():
        return _status_of_members(folder, overview)
    plan, manifest = folder.require_plan(), folder.manifest()
    parts = list(finished_parts(plan, folder.footers()).values())
    errors = merge_errors(part.errors for part in parts)
    notices = manifest.notices if manifest and manifest.plan_id == plan.id else notices_of(plan, parts)
    if parts and has_earlier_rules(plan):
        notices = notices | notice("unchecked", sum(part.rows for part in parts))
    return (
        {
            "output": folder.name,
            "complete": manifest is not None and manifest.plan_id == plan.id and len(parts) == plan.parts,
            "stale": manifest is None and folder.exists(STALE),
            "model": plan.model.weights.uri,
            "fingerprint": plan.fingerprint.id,
            "rows": plan.rows,
            "rows_finished": sum(part.rows for part in parts),
            "rows_failed": sum(count.rows for count in errors.values()),
            "parts": plan.parts,
            "parts_finished": len(parts),
            "reproducibility": level_of(parts) if parts else None,
            "errors": {code: count.model_dump() for code, count in errors.items()},
            "notices": as_data(notices),
            "metrics": [metric.model_dump() for metric in manifest.metrics] if manifest else [],
        }
        | ({"attempts": _attempts(folder, plan, parts)} if plan.attempts else {})
        | ({"rows_saved": saved} if (saved := _rows_saved(folder, plan, parts)) else {})
        | _publication_of(folder, manifest)
    )


def _rows_saved(folder: OutputFolder, plan: Plan, parts: list[PartFooter]) -> int:
    """The finished rows that wait for the rest of their part."""
    written, stamps = {part.index for part in parts}, folder.listing(SAVED) if len(parts) < plan.parts else ()
    footers = folder.for_each(lambda stamp: folder.footer(stamp.path, stamp.size), stamps)
    return sum(saved.rows for saved in footers if saved and saved.plan_id == plan.id and saved.index not in written)


def _attempts(folder: OutputFolder, plan: Plan, parts: list[PartFooter]) -> list[dict[str, Any]]:
    """Each attempt's share of the written rows. Until those are merged, the attempts' own parts show progress."""
    attempts = [
        {"model": attempt.model.weights.uri, "when": list(attempt.when), "fingerprint": attempt.fingerprint.id}
        | count.model_dump(exclude={"engines"})
        for attempt, count in zip(plan.attempts, total_counts(plan, parts), strict=True)
    ]
    folders = [folder_of_attempt(folder, attempt.name) for attempt in plan.attempts if len(parts) < plan.parts]
    begun = [
        StoredAttempt(own, stored, attempt.when)
        for own, attempt in zip(folders, plan.attempts, strict=False)
        if (stored := own.plan()) and stored.id == attempt.plan_id
    ]
    for shown, progress in zip(attempts, progress_of(begun), strict=True) if len(begun) == len(attempts) else ():
        shown |= {"rows_tried": progress.rows_tried, "rows_waiting": progress.rows_waiting}
    return attempts


def _publication_of(folder: OutputFolder, manifest: Manifest | None) -> dict[str, Any]:
    if (record := folder.publication()) is None:
        return {}
    return {"published": (record if manifest and manifest.digest == record.output else record.unfinished()).shown}


def _status_of_members(folder: OutputFolder, overview: Overview) -> dict[str, Any]:
    members: dict[str, dict[str, Any]] = {}
    for member in overview.members:
        inner = folder.member(member.name)
        begun = inner.exists(PLAN) or inner.exists(OVERVIEW)
        status = _status_of(inner) if begun else {"output": inner.name, "complete": False, "metrics": []}
        members[member.name] = status | {"values": member.values, "error": member.error}
    return {
        "output": folder.name,
        "complete": folder.has_current(overview) and all(member["complete"] for member in members.values()),
        "metrics": named_metrics({name: member["metrics"] for name, member in members.items()}),
        MEMBERS[overview.kind]: members,
    }


def named_metrics(by_member: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """All members' metrics, named MEMBER.METRIC."""
    return [metric | {"name": f"{name}.{metric['name']}"} for name, metrics in by_member.items() for metric in metrics]


def members_of(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The steps or combinations in a command's report, by name. Empty for a single job."""
    return report.get("steps") or report.get("combinations") or {}


def describe_members(report: dict[str, Any], describe: Callable[[dict[str, Any]], str]) -> list[str]:
    word = "step" if report.get("steps") else "combination"
    return [
        f"{word} {label_of(name, member.get('values'))}\n" + indent(describe(member), "  ")
        for name, member in members_of(report).items()
    ]


def label_of(name: str, values: dict[str, Any] | None) -> str:
    return ", ".join(f"{key}={shorten(as_text(value), 60)}" for key, value in (values or {}).items()) or name


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def describe_status(status: dict[str, Any]) -> str:
    state = "complete" if status["complete"] else "unfinished: it is running, or the same `rowmill run` resumes it"
    if status.get("error"):
        return f"state     failed: {status['error']}"
    if status.get("stale"):
        return "state     out of date: its job, its input or an earlier step has changed, so run the job again"
    if members_of(status):
        if any(member["error"] for member in members_of(status).values()):
            state = "unfinished: its last run failed, as told below"
        heading = "\n".join([f"output    {status['output']}", f"state     {state}", *_spending_lines(status)])
        return "\n\n".join([heading, *describe_members(status, describe_status)])
    if "rows" not in status:
        return "state     no rows yet"
    lines = [
        f"output    {status['output']}",
        f"state     {state}",
        f"model     {status['model']}",
        f"rows      {status['rows_finished']:,} of {status['rows']:,} written, {status['rows_failed']:,} failed"
        + (f"; {status['rows_saved']:,} more are saved" if "rows_saved" in status else ""),
        f"parts     {status['parts_finished']:,} of {status['parts']:,}",
    ]
    lines += [
        f"attempt   {number}: {one['rows_tried']:,} rows tried with {one['model']}, {one['rows']:,} in the table"
        + (f"; {one['rows_waiting']:,} more wait for it" if one.get("rows_waiting") else "")
        for number, one in enumerate(status.get("attempts", ()))
    ]
    if status["reproducibility"]:
        lines.append(f"level     {status['reproducibility']}")
    if published := status.get("published"):
        lines.append(f"published {describe_publication(published)}")
    lines += _spending_lines(status) + error_lines(status["errors"]) + notice_lines(status["notices"])
    return "\n".join(lines + metric_lines(status["metrics"]))


def _spending_lines(status: dict[str, Any]) -> list[str]:
    lines = [f"spent     {describe_spending(status['spending'])}"] if "spending" in status else []
    return lines + [
        f"batch     {batch['id'] or 'not yet confirmed'}, with {batch['requests']:,} requests, is not collected"
        for batch in status.get("batches", ())
    ]


def describe_publication(published: dict[str, Any]) -> str:
    if published["version"] is None:
        return f"not yet: {published['table']} stays as it was until this output is complete and published"
    word = "version" if published["format"] == "delta" else "snapshot"
    counts = "{rows_inserted:,} inserted, {rows_updated:,} updated, {rows_deleted:,} deleted".format(**published)
    return f"{word} {published['version']} of {published['table']}: {counts if published['committed'] else 'no change'}"


def error_lines(errors: dict[str, Any]) -> list[str]:
    return [
        f"errors    {count['rows']:,} x {code}; the first is row {count['row']}: {count['example']}"
        for code, count in errors.items()
    ]
