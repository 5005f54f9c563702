"""`rowmill crosscheck`: a few rows on the job's own back end, precision and mesh, against plain transformers."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from rowmill.backends.configure import capabilities_of
from rowmill.backends.registry import reference_values
from rowmill.backends.types.requests import GenerateRequest, Passage, Request, ScoreRequest
from rowmill.backends.types.results import NOT_A_NUMBER, Encoding, Failure, Generation, Result
from rowmill.backends.types.weight_format import WeightFormat
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.audit.sampling import run_requests
from rowmill.runner.execute import executor_of
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.model import ResolvedModel
from rowmill.runner.plan.page_images import with_page_images
from rowmill.runner.plan.recordings import with_default_task
from rowmill.runner.plan.scanning import linked_files_version
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.runner.tasks.openai_requests import fit_to_batch_file
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.loader import Work

RELATIVE, ABSOLUTE = 1e-2, 1e-3
# In half precision, how many times transformers' own largest error in that type is allowed.
_HALF_MARGIN = 4.0
# The same for int16, against transformers in bfloat16.
_INT16_MARGIN = 0.5
# A quantised model's mean difference may be this share of the values' mean size, and this much more.
_QUANTIZED_SHARE, _QUANTIZED_FLOOR = 0.15, 0.002
_ROWS_READ, _NEW_TOKENS = 256, 32


def crosscheck(job: Work, rows: int) -> dict[str, Any]:
    """Compare a job's first rows with transformers'. XL memory is left out, since transformers has none."""
    if not isinstance(job, Job):
        raise JobError(
            "crosscheck: it takes one job. Add matrix=null, or name a step's own job file, OUT/STEP/_rowmill/job.yaml."
        )
    if not capabilities_of(job).loads_model:
        raise JobError(
            "crosscheck: a server's model is not here to compare with. Run the job on both, and use `compare`."
        )
    if with_default_task(job).task.kind == "transcribe":
        raise JobError(
            "crosscheck: a transcript has no numbers to compare, and comes from transformers' own model. "
            "To check another type or device, run the job on both, and use `compare`."
        )
    executor = executor_of(job)
    job = with_page_images(fit_to_batch_file(job), executor, None)
    limit = max(rows, _ROWS_READ) if job.input.limit is None else job.input.limit
    job = job.model_copy(update={"xl_memory": None, "input": job.input.model_copy(update={"limit": limit})})
    inputs = open_inputs(job, job.output.uri)
    scan = inputs.scan()
    binding = bind(job, scan.schema, has_rows=bool(scan.rows))
    model = ResolvedModel(binding, executor, None)
    if model.facts.trained_window:
        raise JobError("crosscheck: transformers cannot run this model, so there is nothing to compare it with.")
    if binding.images and model.facts.vision:
        model = model.with_chat_images(bool(linked_files_version(binding, inputs, scan.rows)))
    prepared = (
        row
        for shard in inputs.shards(rows, scan.rows, binding.columns)
        for row in model.request_builder.prepare(shard.values(binding.columns), shard.positions)
    )
    chosen = islice((request for row in prepared if row.request for request in unbundle(row.request)), rows)
    requests = list({request.keys[0]: _shortened(request) for request in chosen}.values())
    results = {
        key: result for (_, key), result in run_requests(executor, model, model.execution, {0: requests}).items()
    }
    pairs = [
        _question(request, results[key])
        for request in requests
        for key in request.keys
        if not isinstance(results[key], Failure)
    ]
    failures = [result for result in results.values() if isinstance(result, Failure)]
    broken = [failure.error for failure in failures if failure.retryable or failure.error == NOT_A_NUMBER]
    if not (pairs or broken):
        raise JobError("crosscheck: none of the first rows can be processed. `rowmill plan` says why.")
    outcome = {"route": model.execution.summary, "rows": len(requests), "errors": broken}
    return redact(job, outcome | (_compare(model, pairs) if pairs else {}) | ({"ok": False} if broken else {}))


def _shortened(request: Request) -> Request:
    """The request for a few tokens only, and of an episode for its first turn."""
    if not isinstance(request, GenerateRequest):
        return request
    params = replace(request.params, max_new_tokens=min(request.params.max_new_tokens, _NEW_TOKENS))
    return GenerateRequest(request.prompt, params, request.samples, request.conditions)


def _question(request: Request, result: Result) -> tuple[Request, Any]:
    """What to ask transformers, and our answer. It scores our tokens, so a near tie cannot part the two."""
    if isinstance(result, Generation) and isinstance(request, GenerateRequest) and result.token_ids:
        passage = Passage((*request.prompt, *result.token_ids), len(result.token_ids))
        return ScoreRequest(result.key, (passage,), request.conditions), [result.token_logprobs]
    return request, result.values if isinstance(result, Encoding) else getattr(result, "token_logprobs", None)


def _compare(model: ResolvedModel, pairs: list[tuple[Request, Any]]) -> dict[str, Any]:
    def flat(values: Any) -> list[float]:
        # A masked word is a pair of its id and its log-probability.
        if isinstance(values, tuple):
            return [values[1]]
        return (
            [number for value in values for number in flat(value)]
            if isinstance(values, list | np.ndarray)
            else [values]
        )

    def reference(dtype: Any) -> np.ndarray:
        files, questions = model.sources.fetch(tensors=True), [question for question, _ in pairs]
        values = reference_values(files, model.facts, model.execution, dtype, questions)
        return np.array(flat([values[question.keys[0]] for question in questions]))

    ours, exact, dtype = np.array(flat([answer for _, answer in pairs])), reference("float32"), model.execution.dtype
    dtype, margin = (
        ("bfloat16", _INT16_MARGIN) if model.execution.weights == WeightFormat.INT16 else (dtype, _HALF_MARGIN)
    )
    own_error = 0.0 if dtype == "float32" else float(np.abs(reference(dtype) - exact).max())
    absolute, gaps = ABSOLUTE + margin * own_error, np.abs(ours - exact)
    shares = gaps / (absolute + RELATIVE * np.abs(exact))
    cost: dict[str, Any] = {}
    if model.job.model.quantize:
        cost = {"mean_difference": float(gaps.mean()), "mean_size": float(np.abs(exact).mean())}
        cost["ok"] = bool(gaps.mean() <= _QUANTIZED_FLOOR + _QUANTIZED_SHARE * cost["mean_size"])
        # Generated tokens were chosen by the quantised model, and so flatter it.
        if model.job.task.kind in ("score", "choose"):
            cost["perplexity_ratio"] = float(np.exp((exact - ours).mean()))
    return {
        "ok": bool(shares.max() <= 1),
        "values": len(ours),
        "largest_difference": float(gaps.max()),
        "share_of_tolerance": float(shares.max()),
        "rtol": RELATIVE,
        "atol": absolute,
    } | cost


def describe_crosscheck(outcome: dict[str, Any]) -> str:
    lines = [f"runs on   {outcome['route']}", *(f"error     {error}" for error in outcome["errors"][:3])]
    if "values" in outcome:
        lines.append(f"compared  {outcome['values']:,} values of {outcome['rows']} rows with float32 transformers")
    if "mean_difference" in outcome:
        ratio = outcome.get("perplexity_ratio")
        lines.append(
            f"cost      {outcome['mean_difference']:.3g} on average, in values of about "
            f"{outcome['mean_size']:.3g}; "
            f"at most {outcome['largest_difference']:.3g}" + (f"; perplexity {ratio - 1:+.2%}" if ratio else "")
        )
    elif "values" in outcome:
        lines += [
            f"largest   difference {outcome['largest_difference']:.3g}; the worst value uses "
            f"{outcome['share_of_tolerance']:.1%} of its tolerance "
            f"(rtol {outcome['rtol']:g}, atol {outcome['atol']:.3g})",
        ]
    return "\n".join([*lines, "ok" if outcome["ok"] else "FAILED"])
