"""`rowmill status`: progress and errors, from storage alone."""

from typing import Any

from rowmill.runner.metrics import metric_lines
from rowmill.runner.notices import as_data, notice, notice_lines
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.footers import finished_parts, level_of, notices_of
from rowmill.runner.output.parts import merge_errors
from rowmill.schemas.stored import RULES_VERSION


def read_status(uri: str) -> dict[str, Any]:
    folder = OutputFolder(uri)
    plan, manifest = folder.require_plan(), folder.manifest()
    parts = list(finished_parts(plan, folder.footers()).values())
    errors = merge_errors(part.errors for part in parts)
    notices = manifest.notices if manifest and manifest.plan_id == plan.id else notices_of(plan, parts)
    if parts and plan.rules_version < RULES_VERSION:
        notices = notices | notice("unchecked", sum(part.rows for part in parts))
    return {
        "output": folder.name,
        "complete": manifest is not None and manifest.plan_id == plan.id and len(parts) == plan.parts,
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


def describe_status(found: dict[str, Any]) -> str:
    state = "complete" if found["complete"] else "unfinished: it is running, or the same `rowmill run` resumes it"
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
