"""`rowmill plan`: a dry run, which says what a run would do."""

import json
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from textwrap import indent
from typing import Any

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.requests import Request
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.audit.cost import (
    NO_COST,
    describe_cost,
    total_cost,
    waiting_step_cost,
    with_fallback_cost,
)
from rowmill.runner.audit.estimate import Estimator, describe_estimate, estimate_steps
from rowmill.runner.audit.purchases import WorkLeft, left_for_attempt, work_left
from rowmill.runner.execute import executor_of
from rowmill.runner.execute.assignment import assign
from rowmill.runner.execute.shard_reader import ShardReader
from rowmill.runner.graph import prepared
from rowmill.runner.graph.graph import JobGraph, folder_of, model_stage_of
from rowmill.runner.graph.matrix import combination_graphs, matrix_overview, step_signature
from rowmill.runner.graph.model_stage import is_done, known_columns
from rowmill.runner.graph.publication import check_publication
from rowmill.runner.graph.stage import RunOptions, redacted
from rowmill.runner.metrics import load_graders
from rowmill.runner.notices import as_data, merge_notices, notice_lines
from rowmill.runner.output.attempts import AttemptProgress, progress_of
from rowmill.runner.output.footers import finished_parts
from rowmill.runner.output.parts import count_errors, merge_errors
from rowmill.runner.output.status import describe_members, error_lines, label_of, members_of
from rowmill.runner.plan.attempts import PlannedTable
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.plan.planner import PlannedJob
from rowmill.runner.tasks.costs import may_be_billed, price_of
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import redact
from rowmill.schemas.loader import Work
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.public import public_settings
from rowmill.schemas.steps import Step, TableJob
from rowmill.schemas.stored import ChatTraits, ErrorCount

_SAMPLES = 3
_SAMPLE_LENGTH = 1200
_LEFT_PAD_COST = (
    "left-padded batches share no prefix and wait for their longest row, so generating often takes 3 times as long "
    "or more; a row's bits follow its batch"
)


def dry_run(work: Work, options: RunOptions | None = None, measure: bool = False) -> dict[str, Any]:
    """What `rowmill plan --json` prints. Nothing is written. With `measure`, a sample of the rows is timed."""
    with prepared(work, replace(options or RunOptions(), is_dry=not measure)) as options:
        if not isinstance(work, Matrix):
            graph = JobGraph.of(work, options)
            return _of_graph(graph, measure) | check_publication(graph)
        folder, combinations = matrix_overview(work, options).folder, {}
        graphs = combination_graphs(work, folder, options)
        # By the digest of a step's work: the first combination that has it.
        first_with: dict[str, str] = {}
        for combination in work.combinations:
            graph, label = graphs[combination.name], label_of(combination.name, combination.values)
            try:
                plan = _of_graph(graph, measure)
                for name, preview in plan.get("steps", {"": plan}).items():
                    if "fingerprint" in preview:
                        first = first_with.setdefault(_work_digest(graph, graph.steps[name], preview), label)
                        preview |= {} if first == label else _as_reused(preview, first)
                    elif "cost" in preview:
                        first = first_with.setdefault(_settings_digest(graph, graph.steps[name]), label)
                        preview |= {} if first == label else {"cost": NO_COST}
            except RowmillError as error:
                raise type(error)(f"combination {label}: {error}") from None
            total = _total(plan["steps"], measure) if "steps" in plan else {}
            combinations[combination.name] = plan | total | {"values": combination.values}
        return redact(work.whole, {"output": folder.name, "combinations": combinations} | _total(combinations, measure))


def _work_digest(graph: JobGraph, step: Step, preview: dict[str, Any]) -> str:
    """A digest that is equal for the combinations that agree up to a previewed step."""
    # A step is previewed only when those before it are finished.
    sources = [folder_of(source).require_plan().fingerprint.id for source in graph.lineage(step)[:-1]]
    pairs = zip(graph.lineage(step), [*sources, preview["fingerprint"]], strict=True)
    return digest(
        [(one.name, step_signature(one, fingerprint, public_settings(one.job))) for one, fingerprint in pairs]
    )


def _settings_digest(graph: JobGraph, step: Step) -> str:
    """`_work_digest` for a step that cannot be previewed yet, and so has no fingerprint."""
    lineage = [(one, public_settings(one.job)) for one in graph.lineage(step)]
    ignored = dict.fromkeys(["input", "output", "metrics"])
    return digest([(one.name, step_signature(one, digest(job | ignored), job)) for one, job in lineage])


def _as_reused(preview: dict[str, Any], combination: str) -> dict[str, Any]:
    """What changes in a step's preview, given that an earlier `combination` will have done its work."""
    if preview["rows_reused"] == preview["rows"]:
        return {}
    done = {"rows_reused": preview["rows"], "most_new_tokens_left": 0, "workers": 0, "shared_with": combination}
    done |= {"cost": NO_COST} if "cost" in preview else {}
    return done | ({"estimate": None} if "estimate" in preview else {})


def _of_graph(graph: JobGraph, measure: bool) -> dict[str, Any]:
    """A model whose input is there as it will be is previewed in full. Other steps are checked by their columns."""
    if graph.overview is None:
        preview, is_finished = _preview(graph, graph.steps[""], measure)
        return with_fallback_cost(graph, graph.steps[""], {""} if is_finished else set(), preview)
    steps: dict[str, dict[str, Any]] = {}
    for name, step in graph.steps.items():
        waits_for = [source for source in graph.reads(step) if not steps[source]["finished"]]
        if waits_for or isinstance(step.job, TableJob):
            runs_on, schema = graph.check(step), graph.schemas[name]
            found: dict[str, Any] = (
                {"kind": runs_on} if isinstance(step.job, TableJob) else {"kind": "model", "route": runs_on}
            )
            found["columns"] = None if schema is None else schema.names
            found["finished"] = not graph.outdated([step], waits_for)
        else:
            preview, is_finished = _preview(graph, step, measure)
            found = {"kind": "model", "finished": is_finished} | preview
        finished = {other for other, known in (steps | {name: found}).items() if known["finished"]}
        if waits_for and price_of(step.job):
            found["cost"] = waiting_step_cost(graph, step, finished)
        found = with_fallback_cost(graph, step, finished, found)
        if step.job.task.kind == "embed" and graph.options.is_dry and may_be_billed(step.job):
            graph.schemas[name] = None  # Only a billed request would tell the embeddings' length.
        steps[name] = {"reads": graph.reads(step), "waits_for": waits_for} | found
        if found["finished"] and graph.schemas[name] is None:
            del graph.schemas[name]  # Its folder has the columns.
    if measure and any(not step["finished"] and "estimate" not in step for step in steps.values()):
        for name, estimate in estimate_steps(graph):
            steps[name].setdefault("estimate", estimate)
    return redact(graph.overview.job, {"output": graph.overview.folder.name, "steps": steps} | _total(steps, measure))


def _total(members: dict[str, dict[str, Any]], measure: bool) -> dict[str, Any]:
    """The estimate and the cost of steps or combinations that run one after another."""
    estimates = [member["estimate"] for member in members.values() if member.get("estimate")]
    if not estimates:
        return total_cost(members) | ({"estimate": None} if measure else {})
    summed = {name: sum(estimate[name] for estimate in estimates) for name in estimates[0]}
    memory = max(estimate["memory_bytes"] for estimate in estimates)
    return total_cost(members) | {"estimate": summed | {"memory_bytes": memory}}


def _preview(graph: JobGraph, step: Step, measure: bool) -> tuple[dict[str, Any], bool]:
    """A model's step in full, and whether it is finished. The graph is told the step's columns."""
    job, options = graph.with_upstream_errors(step).job, graph.options_for(step)
    with redacted(job, step.name), closing(executor_of(job, options.warm_pool)) as executor:
        load_graders(job)
        planned = model_stage_of(job).plan(executor, options)
        graph.schemas[step.name] = known_columns(planned)
        footers, _ = planned.stored_parts(range(planned.plan.parts))
        assignment = assign(planned, planned.execution, footers, options.shared_folders(planned.plan.fingerprint.id))
        with work_left(planned, assignment) as work:
            preview = _tokenise(planned, finished_parts(planned.plan, footers), work, measure)
        is_finished = is_done(planned, options)
        if isinstance(planned, PlannedTable):
            preview["fallback"] = entries = _fallbacks(planned, options, is_finished)
            preview["rows_reused"] = max(0, preview["rows_reused"] - sum(entry["rows_left"] for entry in entries))
            preview["most_new_tokens_left"] += sum(entry.get("most_new_tokens_left", 0) for entry in entries)
        return redact(job, preview), is_finished


def _tokenise(planned: PlannedJob, finished: Collection[int], work: WorkLeft, measure: bool) -> dict[str, Any]:
    """Prepare every row, so that the totals are exact."""
    plan, binding, execution = planned.plan, planned.model.binding, planned.execution
    model, reader = work.assignment.builder.model, ShardReader(work.assignment, set())
    tokenizer = model.tokenizer if model else None
    totals: dict[str, Any] = dict.fromkeys(["prompt_tokens", "longest_prompt", "most_new_tokens", "rows_truncated"], 0)
    errors: dict[str, ErrorCount] = {}
    samples: list[dict[str, Any]] = []
    notices = plan.notices
    estimator = Estimator(planned) if measure else None
    rows_reused, rows_left = 0, Counter[int]()
    splits = planned.input.files.splits(planned.input.scan, plan.rows_per_part, range(plan.parts))
    for index, piece in ((split.index, piece) for split in splits for piece in reader.pieces(split)):
        rows = list(zip(piece.positions, piece.rows, strict=True))
        left = [] if index in finished else [request for group in piece.groups for request in group]
        rows_reused += piece.num_rows if index in finished else piece.rows_reused
        rows_left[index] += len(left)
        work.add(left)
        if estimator:
            estimator.offer(piece.rows, left)
        failed = count_errors(slot.cells | {"row": position} for position, row in rows for slot in row.slots)
        errors, notices = merge_errors([errors, failed]), merge_notices([notices, piece.notices])
        for position, row in rows:
            if row.request is None:
                continue
            for name, amount in binding.task.totals(row.request).items():
                totals[name] = totals.get(name, 0) + amount
            length = row.slots[0].cells.get("prompt_tokens", len(row.request.prompt) * binding.task.has_turns)
            totals["prompt_tokens"] += length
            totals["longest_prompt"] = max(totals["longest_prompt"], length)
            totals["most_new_tokens"] += row.request.max_generated_tokens
            totals["rows_truncated"] += bool(row.slots[0].cells["truncated_tokens"])
            if len(samples) < _SAMPLES and binding.task.reads_prompts:
                samples.append({"row": position, **_sample(unbundle(row.request)[0], tokenizer)})
    if not capabilities_of(binding.job).takes_tokens:
        totals |= {"prompt_tokens": None, "longest_prompt": None}
    chat = plan.model.chat or ChatTraits()
    execution = BatchPolicy(execution).without_idle_replicas(rows_left.values())
    return {
        "input_files": len(plan.inputs),
        "input_rows": plan.input_rows,
        "rows": plan.rows,
        "parts": plan.parts,
        "parts_finished": len(finished),
        "rows_reused": rows_reused,
        **work.as_data(),
        "workers": len(execution.devices) if rows_left.total() else 0,
        "rows_per_part": plan.rows_per_part,
        "output": planned.folder.name,
        "columns": planned.output_schema.names,
        "model": plan.model.weights.uri,
        "commit": plan.model.weights.commit,
        "route": execution.summary,
        "engine": execution.engine,
        "weight_bytes": execution.weight_bytes or None,
        "device_bytes": execution.device_bytes or None,
        "left_pad_reason": execution.note if execution.engine == "left_pad" else None,
        "reproducibility": execution.level,
        "may_think": chat.thinks,
        "model_sampling": chat.sampling if planned.job.sampling.is_left_to_model else {},
        "fingerprint": plan.fingerprint.id,
        "chat": bool(model and model.own_prompter and model.prompter.chat),
        **totals,
        "rows_failed": sum(count.rows for count in errors.values()),
        "errors": {code: count.model_dump() for code, count in errors.items()},
        "notices": as_data(notices),
        "samples": samples,
    } | ({"estimate": estimator.estimate(execution)} if estimator else {})


def _fallbacks(planned: PlannedTable, options: RunOptions, is_finished: bool) -> list[dict[str, Any]]:
    progress = [AttemptProgress()] * len(planned.attempts) if is_finished else progress_of(planned.stored_attempts)
    return [
        {"when": list(record.when), "model": record.model.weights.uri, "route": attempt.execution.summary}
        | left_for_attempt(planned, number, progress[number], options)
        for number, (attempt, record) in enumerate(zip(planned.attempts, planned.plan.attempts, strict=True))
        if number
    ]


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


def _thought_lines(plan: dict[str, Any]) -> list[str]:
    sampling = ", ".join(f"{key} {value}" for key, value in plan["model_sampling"].items())
    is_apart = any(name.endswith("reasoning_tokens") for name in plan["columns"])
    where = "a thought gets a column of its own" if is_apart else "a thought stays in the text"
    return [f"thoughts  the model thinks; {where}{sampling and f'; it samples as it asks to: {sampling}'}"] * plan[
        "may_think"
    ]


def _fallback_line(entry: dict[str, Any]) -> str:
    waiting = f"; {entry['rows_left']:,} rows wait for it" if entry["rows_left"] else ""
    return f"fallback  after {', '.join(entry['when'])}: {entry['model']}; {entry['route']}{waiting}"


def _batch_lines(plan: dict[str, Any]) -> list[str]:
    count = sum(attempt.get("requests_in_batches", 0) for attempt in (plan, *plan.get("fallback", ())))
    return [f"batches   {count:,} requests have been submitted already, and are not bought again"] * bool(count)


def _publish_lines(plan: dict[str, Any]) -> list[str]:
    if not (to := plan.get("publish")):
        return []
    table = f"the {'' if to['exists'] else 'new '}{to['format'].capitalize()} table {to['table']}"
    return [f"publish   to {table}, by {', '.join(to['identity'])}"]


def describe_dry_run(plan: dict[str, Any]) -> str:
    if members_of(plan):
        totals = [*_publish_lines(plan), *describe_cost(plan.get("cost")), *describe_estimate(plan.get("estimate"))]
        heading = "\n".join([f"output    {plan['output']}", *totals])
        return "\n\n".join([heading, *describe_members(plan, describe_dry_run)])
    if "samples" in plan:
        return _describe_preview(plan)
    waits = f"checked; its rows are known after {' and '.join(plan['waits_for'])}"
    lines = [
        f"runs on   {plan.get('route', plan['kind'])}",
        f"reads     {', '.join(plan['reads']) or 'the input'}",
        f"state     {'finished' if plan['finished'] else waits if plan['waits_for'] else 'checked'}",
        f"columns   {', '.join(plan['columns'] or ['not known yet; checked during the run'])}",
        *describe_cost(plan.get("cost")),
        *describe_estimate(plan.get("estimate")),
    ]
    return "\n".join(lines)


def _describe_preview(plan: dict[str, Any]) -> str:
    sizes = "tokenised by the server"
    if plan["prompt_tokens"] is not None:
        sizes = "{prompt_tokens:,} tokens, the longest {longest_prompt:,}; {rows_truncated:,} truncated".format(**plan)
    reads = f"prompts   {sizes}; {'through the chat template' if plan['chat'] else 'plain'}"
    if is_audio := "audio_seconds" in plan:
        reads = f"audio     {timedelta(seconds=round(plan['audio_seconds']))} in all"
    commit = f" at {plan['commit'][:12]}" if plan["commit"] else ""
    lines = [
        f"input     {plan['input_rows']:,} rows in {plan['input_files']:,} files",
        f"model     {plan['model']}{commit}",
        f"runs on   {plan['route']}",
        *map(_fallback_line, plan.get("fallback", ())),
        *_memory_lines(plan["weight_bytes"], plan["device_bytes"]),
        *([f"cost      {_LEFT_PAD_COST}"] if plan["left_pad_reason"] and not is_audio else []),
        reads,
        *_thought_lines(plan),
        f"reused    {plan['rows_reused']:,} of {plan['rows']:,} rows"
        + (f", from the combination {plan['shared_with']}" if "shared_with" in plan else ""),
        *_batch_lines(plan),
        *([f"new       at most {plan['most_new_tokens_left']:,} tokens"] if plan["most_new_tokens"] else []),
        *describe_cost(plan.get("cost")),
        f"output    {plan['rows']:,} rows in {plan['parts']:,} parts ({plan['parts_finished']:,} finished), "
        f"to {plan['output']}",
        f"columns   {', '.join(plan['columns'])}",
        *_publish_lines(plan),
        *describe_estimate(plan.get("estimate")),
        *error_lines(plan["errors"]),
        *notice_lines(plan["notices"]),
    ]
    for sample in plan["samples"]:
        text = sample["text"]
        if len(text) > _SAMPLE_LENGTH:
            text = f"{text[: _SAMPLE_LENGTH // 2]}\n[...]\n{text[-_SAMPLE_LENGTH // 2 :]}"
        size = "" if sample["tokens"] is None else f", {sample['tokens']:,} tokens"
        lines += ["", f"row {sample['row']}{size}:", indent(text, "  | ", lambda _: True)]
    return "\n".join(lines)
