"""Runs contestants in turn, each in a fresh process, and takes their time and peak memory."""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Measurement:
    # The JSON object that the process printed last.
    report: dict[str, Any]
    # Resident memory, summed over the process and its children.
    peak_bytes: int


def measure(command: list[str]) -> Measurement:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=output, stderr=log, stdin=subprocess.DEVNULL)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(_POLL_SECONDS)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
        output.seek(0)
        return Measurement(json.loads(output.read().splitlines()[-1]), peak)


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_jsonl(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
