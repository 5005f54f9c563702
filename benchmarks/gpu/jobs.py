"""Runs a workload as a whole job, and times it from the first request to the last part."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.gpu.workloads import Workload
from rowmill.schemas.stored import Manifest


class Finished(NamedTuple):
    manifest: Manifest
    seconds: float
    # Whether every row has its result, with as many tokens as the workload asks for.
    is_complete: bool
    first_tokens: list[int]


def run_workload(workload: Workload, job: dict[str, Any], run: Callable[[Path], Any]) -> Finished:
    """`job` has the model and the hardware, and `run` runs a job file."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.yaml").write_text(json.dumps(workload.write_input(folder) | job))
        run(folder / "job.yaml")
        manifest = Manifest.model_validate_json((folder / "out/_rowmill/manifest.json").read_bytes())
        ready = manifest.run.started.timestamp() + manifest.run.loading_seconds
        seconds = max(part.stat().st_mtime for part in (folder / "out/data").iterdir()) - ready
        is_complete = manifest.rows == len(workload.lengths) and not manifest.rows_failed
        if not (workload.generates and is_complete):
            return Finished(manifest, seconds, is_complete, [])
        tokens = pq.read_table(folder / "out/data", columns=["out_token_ids"])["out_token_ids"]
        is_complete = pc.list_value_length(tokens).to_pylist() == workload.lengths
        return Finished(manifest, seconds, is_complete, pc.list_element(tokens, 0).to_pylist())
