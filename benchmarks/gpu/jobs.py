"""Runs a workload as a whole job, and times it from the first request to the last part."""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from benchmarks.gpu.workloads import Workload
from benchmarks.harness import measure
from rowmill.schemas.stored import Manifest


class Finished(NamedTuple):
    manifest: Manifest
    seconds: float
    tokens: list[list[int]]


def run_workload(workload: Workload, job: dict[str, Any], command: Sequence[str], until: float = math.inf) -> Finished:
    """`job` has the model and the hardware, and `command` is rowmill's."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.yaml").write_text(json.dumps(workload.write_input(folder) | job))
        measure([*command, "run", str(folder / "job.yaml"), "--json"], until=until)
        manifest = Manifest.model_validate_json((folder / "out/_rowmill/manifest.json").read_bytes())
        ready = manifest.run.started.timestamp() + manifest.run.loading_seconds
        written = max(part.stat().st_mtime for part in (folder / "out/data").iterdir())
        tokens = pq.read_table(folder / "out/data", columns=["out_token_ids"])["out_token_ids"].to_pylist()
        return Finished(manifest, written - ready, tokens)
