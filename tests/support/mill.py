"""Writes a job with its input, runs it, and reads the output back."""

import json
import subprocess
import sys
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from textwrap import dedent

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.backends.registry import open_backend
from rowmill.backends.types.results import EngineOutput
from rowmill.runner import RunResult, run_job
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.execute import Executor, executor_of
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.model import resolve_model
from rowmill.schemas import load_job

ROWMILL = (sys.executable, "-P", "-m", "rowmill.runner.cli")


class InlineExecutor(Executor):
    def role_for(self, rows, replicas):
        return "replica"

    def run(self, load, groups, replicas=()):
        backend = open_backend(load.model, load.execution, 0, self.funds)
        self.replicas_used.add(0)
        yield EngineOutput()
        for first in groups:
            yield from backend.run(chain([first], groups))


@dataclass(frozen=True)
class Finished:
    result: RunResult
    table: pa.Table
    folder: Path

    def __getitem__(self, column):
        return self.table[column].to_pylist()

    @property
    def manifest(self):
        return json.loads((self.folder / "_rowmill/manifest.json").read_text())

    @property
    def notices(self):
        return {code: notice["count"] for code, notice in self.result.notices.items()}

    @property
    def error_codes(self):
        return [error and error.partition(":")[0] for error in self["out_error"]]


def merged(below, above):
    inner = {key: merged(below[key], value) for key, value in above.items() if _both_dicts(below.get(key), value)}
    return below | above | inner


def _both_dicts(first, second):
    return isinstance(first, dict) and isinstance(second, dict)


def setup_of(job):
    return resolve_model(bind(job, pa.schema([]), has_rows=False), executor_of(job), None)


def read_output(folder):
    return pq.read_table(Path(folder) / "data")


class Mill:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self._outputs = count()
        # For jobs that name none, and run the model here.
        self.dtype = None

    def write_rows(self, rows, name="rows.jsonl"):
        """A string stands for a row with that prompt. A file that already holds these rows is left untouched."""
        path = self.folder / name
        text = "".join(json.dumps({"prompt": row} if isinstance(row, str) else row) + "\n" for row in rows)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return path

    def job(self, rows=None, out=None, **sections):
        """The path of a job file. Without `out`, it writes to a folder of its own."""
        if rows is not None:
            self.write_rows(rows)
        settings = {
            "input": {"uri": "rows.jsonl"},
            "model": {"uri": str(self.model)},
            "hardware": {"accelerator": "cpu", "threads": 1},
            "output": {"uri": out or f"out-{next(self._outputs)}"},
        }
        if sections.get("task", {}).get("kind", "generate") == "generate":
            settings["sampling"] = {"max_new_tokens": 8}
        if self.dtype and sections.get("hardware", {}).get("backend") != "server":
            settings["model"]["dtype"] = self.dtype
        path = self.folder / "job.yaml"
        path.write_text(json.dumps(merged(settings, sections), ensure_ascii=False, indent=1))
        return path

    def run(self, rows=None, out=None, overwrite=False, retry_errors=False, shard=None, **sections):
        result = run_job(self.job(rows, out, **sections), overwrite=overwrite, retry_errors=retry_errors, shard=shard)
        return Finished(result, read_output(result.output), Path(result.output))

    def steps(self, rows, steps, overwrite=False, **sections):
        """Into the folder `out`."""
        return run_job(self.job(rows, "out", steps=steps, **sections), overwrite=overwrite)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(dedent(text).lstrip("\n"))
        return self.folder / name

    def prompts(self, rows, **sections):
        """The first prompts as the model gets them, decoded."""
        return [sample["text"] for sample in dry_run(load_job(self.job(rows, **sections)))["samples"]]

    def command(self, *arguments, **options):
        return subprocess.run(
            [*ROWMILL, *map(str, arguments)], cwd=self.folder, capture_output=True, text=True, timeout=600, **options
        )
