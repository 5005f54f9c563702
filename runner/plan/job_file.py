"""`_rowmill/job.yaml`: the job with its pins and its small files, so that it runs as it is."""

import json
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.backends.model.torchvision_models import TORCHVISION
from rowmill.runner.inputs.hub import at_known_commit
from rowmill.runner.inputs.readers.records import RecordBatch
from rowmill.runner.inputs.snapshots import Snapshots
from rowmill.runner.output.folder import EXAMPLES, JOB
from rowmill.runner.plan.binding import Binding
from rowmill.runner.prompts.messages import job_tools
from rowmill.runner.tasks.structured import job_schema
from rowmill.schemas.job import Job
from rowmill.schemas.public import add_catalog_references, job_file_text, public_settings, storage_references
from rowmill.schemas.stored import ModelPin, Plan

_HEADER = """\
# The job that wrote this folder. `rowmill run` on this file resumes it; add output.uri=FOLDER to compute it anew.
# Storage options are kept only where they came from the environment.
"""


def job_files(binding: Binding, plan: Plan, attempts: Sequence[Job] = ()) -> dict[str, bytes]:
    """The job file and its few-shot examples, by their names in the folder. `attempts` are the jobs as written."""
    job, files = binding.job, {}
    settings = public_settings(job, exclude_defaults=True)
    settings["task"] = {"kind": job.task.kind} | settings.get("task", {})
    settings["output"] |= {"uri": "..", "rows_per_part": plan.rows_per_part}
    settings["output"].pop("reuse_from", None)
    snapshots = Snapshots(plan.snapshots)
    settings["input"]["uri"] = [at_known_commit(snapshots, uri) for uri in settings["input"]["uri"]]
    settings["model"] |= _pins(job, plan.model)
    if attempts:
        _pin_entries(job, plan, attempts, settings["errors"]["fallback"])
    if binding.template and settings["prompt"].pop("template_file", None):
        settings["prompt"]["template"] = binding.template.source
    if job.prompt.tools:
        settings["prompt"]["tools"] = json.loads(json.dumps(job_tools(job)))
    if job.sampling.json_schema is not None:
        settings["sampling"]["json_schema"] = json.loads(json.dumps(job_schema(job)))
    if binding.examples:
        extension, data = _table_file(*binding.examples.chosen_rows())
        files[EXAMPLES + extension] = data
        settings["prompt"]["examples"]["uri"] = posixpath.basename(EXAMPLES + extension)
    for section in ("input", "model", "output"):
        if references := storage_references(job, getattr(job, section).storage_options):
            settings[section]["storage_options"] = references
    add_catalog_references(job, settings)
    return files | {JOB: (_HEADER + job_file_text(job, settings)).encode()}


def _pins(job: Job, pin: ModelPin) -> dict[str, Any]:
    """The keys of `model` that hold a job to the files and the dtype that it has run with."""
    # model.uri may name an adapter, which names the weights.
    named = pin.weights if job.model.adapter else pin.adapter or pin.weights
    revision = None if job.model.uri.startswith(TORCHVISION) else named.commit
    return {key: value for key, value in (("revision", revision), ("dtype", pin.dtype)) if value}


def _pin_entries(job: Job, plan: Plan, attempts: Sequence[Job], entries: list[dict[str, Any]]) -> None:
    """Give each entry of the fallback its own pins, and clear what only the first attempt's model has filled in."""
    filled = [key for key, value in job.sampling if value != getattr(attempts[0].sampling, key)]
    for entry, attempt, record in zip(entries, attempts[1:], plan.attempts[1:], strict=True):
        entry["model"] = {"dtype": None} | entry.get("model", {}) | _pins(attempt, record.model)
        if references := storage_references(job, attempt.model.storage_options):
            entry["model"]["storage_options"] = references
        if filled:
            entry["sampling"] = dict.fromkeys(filled) | entry.get("sampling", {})


def _table_file(rows: list[Any], schema: pa.Schema) -> tuple[str, bytes]:
    """A file's extension and content. JSON keeps each row's own types, and Parquet those that JSON lacks."""
    with suppress(TypeError):
        if rows and repr(json.loads(json.dumps(rows))) == repr(rows):
            return ".jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    pq.write_table(pa.table(RecordBatch(rows).arrays(schema), schema=schema), sink := pa.BufferOutputStream())
    return ".parquet", sink.getvalue().to_pybytes()
