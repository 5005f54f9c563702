"""`rowmill status`: progress and errors, from storage alone."""

import json
from collections.abc import Callable
from textwrap import indent
from typing import Any

from rowmill.runner.metrics import metric_lines
from rowmill.runner.notices import as_data, notice, notice_lines
from rowmill.runner.output.folder import OVERVIEW, PLAN, STALE, OutputFolder
from rowmill.runner.output.footers import finished_parts, level_of, notices_of
from rowmill.runner.output.parts import merge_errors
from rowmill.runner.terminal import shorten
from rowmill.schemas.stored import RULES_VERSION, Overview

# What the members of each kind of whole are called.
MEMBERS = {"steps": "steps", "matrix": "combinations"}


def read_status(output: str | OutputFolder) -> dict[str, Any]:
    folder = OutputFolder(output) if isinstance(output, str) else output
    if overview := folder.overview():
        return _status_of_whole(folder, overview)
    plan, manifest = folder.require_plan(), folder.manifest()
    parts = list(finished_parts(plan, folder.footers()).values())
    errors = merge_errors(part.errors for part in parts)
    notices = manifest.notices if manifest and manifest.plan_id == plan.id else notices_of(plan, parts)
    if parts and plan.rules_version < RULES_VERSION:
        notices = notices | notice("unchecked", sum(part.rows for part in parts))
    return {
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


def _status_of_whole(folder: OutputFolder, overview: Overview) -> dict[str, Any]:
    members: dict[str, dict[str, Any]] = {}
    for member in overview.members:
        own = folder.member(member.name)
        begun = own.exists(PLAN) or own.exists(OVERVIEW)
        found = read_status(own) if begun else {"output": own.name, "complete": False, "metrics": []}
        members[member.name] = found | {"values": member.values, "error": member.error}
    return {
        "output": folder.name,
        "complete": folder.has_current(overview) and all(member["complete"] for member in members.values()),
        "metrics": named_metrics({name: each["metrics"] for name, each in members.items()}),
        MEMBERS[overview.kind]: members,
    }


def named_metrics(by_member: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    return [metric | {"name": f"{name}.{metric['name']}"} for name, own in by_member.items() for metric in own]


def members_of(found: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Of what a command has found out about steps or a matrix. Empty for a single job."""
    return found.get("steps") or found.get("combinations") or {}


def describe_members(found: dict[str, Any], describe: Callable[[dict[str, Any]], str]) -> list[str]:
    word = "step" if found.get("steps") else "combination"
    return [
        f"{word} {label_of(name, own.get('values'))}\n" + indent(describe(own), "  ")
        for name, own in members_of(found).items()
    ]


def label_of(name: str, values: dict[str, Any] | None) -> str:
    return ", ".join(f"{key}={shorten(as_text(value), 60)}" for key, value in (values or {}).items()) or name


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def describe_status(found: dict[str, Any]) -> str:
    state = "complete" if found["complete"] else "unfinished: it is running, or the same `rowmill run` resumes it"
    if found.get("error"):
        return f"state     failed: {found['error']}"
    if found.get("stale"):
        return "state     out of date: its job or an earlier step has changed, and `rowmill run` brings it up to date"
    if members_of(found):
        return "\n\n".join(
            [f"output    {found['output']}\nstate     {state}", *describe_members(found, describe_status)]
        )
    if "rows" not in found:
        return "state     not begun"
    lines = [
        f"output    {found['output']}",
        f"state     {state}",
        f"model     {found['model']}",
        f"rows      {found['rows_finished']:,} of {found['rows']:,} written, {found['rows_failed']:,} failed",
        f"parts     {found['parts_finished']:,} of {found['parts']:,}",
    ]
    if found["reproducibility"]:
        lines.append(f"level     {found['reproducibility']}")
    lines += error_lines(found["errors"]) + notice_lines(found["notices"])
    return "\n".join(lines + metric_lines(found["metrics"]))


def error_lines(errors: dict[str, Any]) -> list[str]:
    return [
        f"errors    {count['rows']:,} x {code}; the first is row {count['row']}: {count['example']}"
        for code, count in errors.items()
    ]
