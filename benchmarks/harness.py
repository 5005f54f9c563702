"""Runs contestants in turn, each in a fresh process, and takes their time and peak memory."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import pyarrow.parquet as pq

ROWMILL = (sys.executable, "-P", "-m", "rowmill.runner.cli")
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Measurement:
    # The JSON object that the process printed last.
    report: dict[str, Any]
    # Resident memory, summed over the process and its children.
    peak_bytes: int
    table: Any = None

    @property
    def seconds(self) -> float:
        return self.report["inference_seconds"]


def measure(command: list[str], statuses: tuple[int, ...] = (0,)) -> Measurement:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=output, stderr=log, stdin=subprocess.DEVNULL)
        peak, started = 0, {process}
        while process.poll() is None:
            with suppress(psutil.Error):
                started.update(children := process.children(recursive=True))
                peak = max(peak, sum(each.memory_info().rss for each in [process, *children]))
            time.sleep(_POLL_SECONDS)
        # A child that outlived it would hold on to its cores or its GPU.
        for each in started:
            with suppress(psutil.Error):
                each.kill()
        psutil.wait_procs(started - {process}, timeout=10)
        if process.returncode not in statuses:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
        output.seek(0)
        return Measurement(json.loads(output.read().splitlines()[-1]), peak)


def write_job(folder: str, rows: list[dict[str, Any]], job: dict[str, Any]) -> list[str]:
    """Returns the command that runs it, into `folder`/out."""
    write_jsonl(Path(folder, "rows.jsonl"), rows)
    Path(folder, "job.yaml").write_text(json.dumps({"input": {"uri": "rows.jsonl"}, "output": {"uri": "out"}} | job))
    return [*ROWMILL, "run", f"{folder}/job.yaml"]


def measure_rowmill(rows: list[dict[str, Any]], job: dict[str, Any], statuses: tuple[int, ...] = (0,)) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        command = [*write_job(scratch, rows, job), "--json", "hardware.accelerator=cpu"]
        return replace(measure(command, statuses), table=pq.read_table(f"{scratch}/out/data"))


def measure_in_float32(
    rows: list[dict[str, Any]], job: dict[str, Any], statuses: tuple[int, ...] = (0,)
) -> Measurement:
    """For results that must equal those of a peer in float32."""
    return measure_rowmill(rows, job | {"model": job["model"] | {"dtype": "float32"}}, statuses)


def measure_peer(module: str, work: dict[str, Any], python: str = sys.executable) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "work.json").write_text(json.dumps(work))
        return measure([python, "-m", f"benchmarks.peers.{module}", f"{scratch}/work.json"])


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def verdict(name: str, summary: str, on_target: bool = True, agrees: bool = True) -> bool:
    """Returns whether the results agree. Speed and memory follow the machine, so a missed target is only printed."""
    print(f"{name}: {summary}: {'RESULTS DIFFER' if not agrees else 'ok' if on_target else 'MISSED'}\n", flush=True)
    return agrees


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_jsonl(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
