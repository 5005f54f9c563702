"""`rowmill plan`: what a run would do."""

import json
from collections import Counter
from textwrap import indent
from typing import Any

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.requests import Request
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.audit.estimate import Trial, describe_estimate
from rowmill.runner.execute import executor_of
from rowmill.runner.execute.assignment import assign
from rowmill.runner.execute.groups import fit_replicas
from rowmill.runner.execute.keeper import WarmPool
from rowmill.runner.execute.pieces import Piece
from rowmill.runner.execute.preparing import ShardPreparer
from rowmill.runner.metrics import load_graders
from rowmill.runner.notices import as_data, merge_notices, notice_lines
from rowmill.runner.output.footers import finished_parts
from rowmill.runner.output.parts import count_errors, merge_errors
from rowmill.runner.output.status import error_lines
from rowmill.runner.plan.planner import Preparation
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.stored import ChatTraits, ErrorCount

_SAMPLES = 3
_SAMPLE_LENGTH = 1200
_LEFT_PAD_COST = (
    "left-padded batches share no prefix and wait for their longest row, so generating often takes 3 times as long "
    "or more; a row's bits follow its batch"
)


def preview(
    job: Job, overwrite: bool = False, measure: bool = False, warm_pool: WarmPool | None = None
) -> dict[str, Any]:
    """Tokenises every row, so the totals are exact."""
    try:
        load_graders(job)
        return redact(job, _scan(Preparation(job, executor_of(job, warm_pool), overwrite), measure))
    except RowmillError as error:
        raise type(error)(redact(job, str(error))) from None


def _scan(preparation: Preparation, measure: bool) -> dict[str, Any]:
    plan, binding = preparation.plan, preparation.setup.binding
    found, _ = preparation.stored_parts(range(plan.parts))
    finished, assignment = finished_parts(plan, found), assign(preparation, preparation.execution, found)
    execution, model, preparer = assignment.execution, assignment.preparer.model, ShardPreparer(assignment, set())
    tokenizer = model.tokenizer if model else None
    totals: dict[str, Any] = dict.fromkeys(["prompt_tokens", "longest_prompt", "most_new_tokens", "rows_truncated"], 0)
    errors: dict[str, ErrorCount] = {}
    samples: list[dict[str, Any]] = []
    notices = plan.notices
    trial = Trial(preparation) if measure else None
    rows_reused, new_tokens_left, rows_left = 0, 0, Counter[int]()
    splits = preparation.inputs.splits(preparation.scan, plan.rows_per_part, range(plan.parts))
    for index, prepared in ((split.index, each) for split in splits for each in preparer.pieces(split)):
        rows = list(zip(prepared.positions, prepared.rows, strict=True))
        piece = Piece(prepared, binding.task, execution)
        left = [] if index in finished else [request for group in piece.groups for request in group]
        rows_reused += piece.rows if index in finished else piece.rows_reused
        new_tokens_left += sum(request.max_generated_tokens for request in left)
        rows_left[index] += len(left)
        if trial:
            trial.offer(prepared.rows, left)
        failed = count_errors(slot.cells | {"row": position} for position, row in rows for slot in row.slots)
        errors, notices = merge_errors([errors, failed]), merge_notices([notices, piece.notices])
        for position, row in rows:
            if row.request is None:
                continue
            length = row.slots[0].cells.get("prompt_tokens", 0)
            totals["prompt_tokens"] += length
            totals["longest_prompt"] = max(totals["longest_prompt"], length)
            totals["most_new_tokens"] += row.request.max_generated_tokens
            totals["rows_truncated"] += bool(row.slots[0].cells["truncated_tokens"])
            if len(samples) < _SAMPLES and binding.task.reads_prompts:
                samples.append({"row": position, **_sample(unbundle(row.request)[0], tokenizer)})
    if not capabilities_of(binding.job).takes_tokens:
        totals |= {"prompt_tokens": None, "longest_prompt": None}
    chat = plan.model.chat or ChatTraits()
    execution = fit_replicas(execution, rows_left.values())
    return {
        "input_files": len(plan.inputs),
        "input_rows": plan.input_rows,
        "rows": plan.rows,
        "parts": plan.parts,
        "parts_finished": len(finished),
        "rows_reused": rows_reused,
        "most_new_tokens_left": new_tokens_left,
        "workers": len(execution.devices) if rows_left.total() else 0,
        "rows_per_part": plan.rows_per_part,
        "output": preparation.folder.name,
        "columns": binding.output_schema.names,
        "model": plan.model.weights.uri,
        "commit": plan.model.weights.commit,
        "route": execution.summary,
        "engine": execution.engine,
        "weight_bytes": execution.weight_bytes or None,
        "device_bytes": execution.device_bytes or None,
        "left_pad_reason": execution.note if execution.engine == "left_pad" else None,
        "reproducibility": execution.level,
        "may_think": chat.thinks,
        "model_sampling": chat.sampling if preparation.job.sampling.is_left_to_model else {},
        "fingerprint": plan.fingerprint.id,
        "chat": bool(model and model.own_prompter and model.prompter.chat),
        **totals,
        "rows_failed": sum(count.rows for count in errors.values()),
        "errors": {code: count.model_dump() for code, count in errors.items()},
        "notices": as_data(notices),
        "samples": samples,
    } | ({"estimate": trial.estimate(execution)} if trial else {})


def _sample(request: Request, tokenizer: Tokenizer | None) -> dict[str, Any]:
    if (content := getattr(request, "content", None)) is not None:
        return {
            "tokens": None,
            "text": content if isinstance(content, str) else json.dumps(content, ensure_ascii=False),
        }
    prompt = request.prompt
    return {"tokens": len(prompt), "text": tokenizer.decode(prompt) if tokenizer else str(list(prompt))}


def _memory_lines(weights: int | None, device: int | None) -> list[str]:
    if not (weights and device):
        return []
    verdict = "" if weights < device else ", so they do not fit"
    return [f"memory    the weights take {weights / 2**30:,.1f} GiB, and a GPU has {device / 2**30:,.1f} GiB{verdict}"]


def _thought_lines(found: dict[str, Any]) -> list[str]:
    own = ", ".join(f"{key} {value}" for key, value in found["model_sampling"].items())
    is_apart = any(name.endswith("reasoning_tokens") for name in found["columns"])
    where = "a thought gets a column of its own" if is_apart else "a thought stays in the text"
    return [f"thoughts  the model thinks; {where}{own and f'; it samples as it asks to: {own}'}"] * found["may_think"]


def describe_preview(found: dict[str, Any]) -> str:
    sizes = "tokenised by the server"
    if found["prompt_tokens"] is not None:
        sizes = "{prompt_tokens:,} tokens, the longest {longest_prompt:,}; {rows_truncated:,} truncated".format(**found)
    commit = f" at {found['commit'][:12]}" if found["commit"] else ""
    lines = [
        f"input     {found['input_rows']:,} rows in {found['input_files']:,} files",
        f"model     {found['model']}{commit}",
        f"runs on   {found['route']}",
        *_memory_lines(found["weight_bytes"], found["device_bytes"]),
        *([f"cost      {_LEFT_PAD_COST}"] if found["left_pad_reason"] else []),
        f"prompts   {sizes}; {'through the chat template' if found['chat'] else 'plain'}",
        *_thought_lines(found),
        f"reused    {found['rows_reused']:,} of {found['rows']:,} rows",
        f"new       at most {found['most_new_tokens_left']:,} tokens",
        f"output    {found['rows']:,} rows in {found['parts']:,} parts ({found['parts_finished']:,} finished), "
        f"to {found['output']}",
        f"columns   {', '.join(found['columns'])}",
        *(describe_estimate(found["estimate"]) if found.get("estimate") else ()),
        *error_lines(found["errors"]),
        *notice_lines(found["notices"]),
    ]
    for sample in found["samples"]:
        text = sample["text"]
        if len(text) > _SAMPLE_LENGTH:
            text = f"{text[: _SAMPLE_LENGTH // 2]}\n[...]\n{text[-_SAMPLE_LENGTH // 2 :]}"
        size = "" if sample["tokens"] is None else f", {sample['tokens']:,} tokens"
        lines += ["", f"row {sample['row']}{size}:", indent(text, "  | ", lambda _: True)]
    return "\n".join(lines)
