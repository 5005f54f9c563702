"""`rowmill plan`: what a run would do."""

from textwrap import indent
from typing import Any

from rowmill.runner.manifest import finished_parts
from rowmill.runner.parts import count_errors, merge_errors, result_schema
from rowmill.runner.plan import Preparation
from rowmill.runner.shards import prepare_rows, read_shards
from rowmill.runner.status import error_lines
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.stored import ErrorCount

_SAMPLES = 3
_SAMPLE_LENGTH = 1200


def preview(job: Job, overwrite: bool = False) -> dict[str, Any]:
    """Tokenises every row, so the totals are exact."""
    try:
        return redact(job, _survey(Preparation(job, overwrite)))
    except RowmillError as error:
        raise type(error)(redact(job, str(error))) from None


def _survey(preparation: Preparation) -> dict[str, Any]:
    plan, route, model = preparation.plan, preparation.route, preparation.setup.model
    tokenizer = model and model.tokenizer
    totals = dict.fromkeys(["prompt_tokens", "longest_prompt", "most_new_tokens", "rows_truncated"], 0)
    errors: dict[str, ErrorCount] = {}
    samples: list[dict[str, Any]] = []
    for shard in read_shards(preparation):
        rows = list(enumerate(prepare_rows(preparation, shard), shard.first_row))
        failed = count_errors(slot.cells | {"row": position} for position, row in rows for slot in row.slots)
        errors = merge_errors([errors, failed])
        for position, row in rows:
            if row.request is None:
                continue
            prompt = row.request.prompt
            length = row.slots[0].cells["prompt_tokens"]
            totals["prompt_tokens"] += length
            totals["longest_prompt"] = max(totals["longest_prompt"], length)
            totals["most_new_tokens"] += row.request.most_new_tokens
            totals["rows_truncated"] += bool(row.slots[0].cells["truncated_tokens"])
            if len(samples) < _SAMPLES and preparation.task.reads_prompts:
                text = tokenizer.decode(prompt) if tokenizer else str(list(prompt))
                samples.append({"row": position, "tokens": len(prompt), "text": text})
    prefix = preparation.job.output.prefix
    return {
        "input_files": len(plan.inputs),
        "input_rows": plan.input_rows,
        "rows": plan.rows,
        "parts": plan.parts,
        "parts_finished": len(finished_parts(plan, preparation.folder.footers())),
        "rows_per_part": plan.rows_per_part,
        "output": preparation.folder.name,
        "columns": preparation.kept.names + [prefix + name for name in result_schema(preparation.task).names],
        "model": plan.model.weights.uri,
        "commit": plan.model.weights.commit,
        "route": route.summary,
        "engine": route.engine,
        "reproducibility": route.level,
        "fingerprint": plan.fingerprint.id,
        "chat": bool(model and model.own_prompter and model.prompter.chat),
        **totals,
        "rows_failed": sum(count.rows for count in errors.values()),
        "errors": {code: count.model_dump() for code, count in errors.items()},
        "samples": samples,
    }


def describe_preview(found: dict[str, Any]) -> str:
    commit = f" at {found['commit'][:12]}" if found["commit"] else ""
    lines = [
        f"input     {found['input_rows']:,} rows in {found['input_files']:,} files",
        f"model     {found['model']}{commit}",
        f"runs on   {found['route']}",
        f"prompts   {found['prompt_tokens']:,} tokens, the longest {found['longest_prompt']:,}; "
        f"{found['rows_truncated']:,} truncated; {'through the chat template' if found['chat'] else 'plain'}",
        f"new       at most {found['most_new_tokens']:,} tokens",
        f"output    {found['rows']:,} rows in {found['parts']:,} parts ({found['parts_finished']:,} finished), "
        f"to {found['output']}",
        f"columns   {', '.join(found['columns'])}",
        *error_lines(found["errors"]),
    ]
    for sample in found["samples"]:
        text = sample["text"]
        if len(text) > _SAMPLE_LENGTH:
            text = f"{text[: _SAMPLE_LENGTH // 2]}\n[...]\n{text[-_SAMPLE_LENGTH // 2 :]}"
        lines += ["", f"row {sample['row']}, {sample['tokens']:,} tokens:", indent(text, "  | ", lambda _: True)]
    return "\n".join(lines)
