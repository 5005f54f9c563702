"""The runner alone, with a back end that costs nothing: reading, tokenising, keys, the pipe to the worker, Parquet."""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Measurement, measure, verdict, write_jsonl
from benchmarks.workloads import made_up

_TARGET_RATE, _TARGET_TIME, _TARGET_MEMORY, _TARGET_IDLE_SECONDS = 20_000, 11.0, 1.3, 3.0
_COMMAND = (
    "import sys; from rowmill.runner import cli; from rowmill.runner.executors.local import MODULES;"
    "MODULES['replica'] = 'benchmarks.echo_worker'; sys.exit(cli.main())"
)


def rows(start: int, stop: int) -> list[dict[str, Any]]:
    questions = [made_up(random.Random(seed), 0)["question"] for seed in range(1000)]
    return [{"id": index, "prompt": f"{index}. {questions[index % 1000]}"} for index in range(start, stop)]


def run(folder: Path, *overrides: str) -> tuple[Measurement, float]:
    job = {"input": {"uri": "in"}, "model": {"uri": "openai-community/gpt2"}, "output": {"uri": "out"}}
    (folder / "job.yaml").write_text(json.dumps(job))
    started = time.monotonic()
    found = measure([sys.executable, "-c", _COMMAND, "run", str(folder / "job.yaml"), "--json", *overrides])
    return found, time.monotonic() - started


def with_input(scratch: str, name: str, files: int, rows_per_file: int) -> Path:
    folder = Path(scratch, name)
    (folder / "in").mkdir(parents=True)
    everything = rows(0, files * rows_per_file)
    for index in range(files):
        write_jsonl(folder / f"in/{index:04d}.jsonl", everything[index * rows_per_file : (index + 1) * rows_per_file])
    return folder


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as scratch:
        small_folder = with_input(scratch, "small", 1000, 100)
        (small, small_wall), (large, large_wall) = run(small_folder), run(with_input(scratch, "large", 10, 100_000))
        rate, growth = 1e6 / large_wall, large.peak_bytes / small.peak_bytes
        idle = median(run(small_folder)[1] for _ in range(3))
        write_jsonl(small_folder / "in/more.jsonl", rows(100_000, 101_000))
        computed = run(small_folder)[0].report["rows_computed"]
    results = [
        verdict("rate", f"{rate:,.0f} rows/s over 1,000,000 rows, start to end", rate >= _TARGET_RATE),
        verdict("time", f"{small_wall:.1f} s to {large_wall:.1f} s", large_wall / small_wall <= _TARGET_TIME),
        verdict(
            "memory", f"{small.peak_bytes / 1e6:.0f} MB to {large.peak_bytes / 1e6:.0f} MB", growth <= _TARGET_MEMORY
        ),
        verdict("nothing to do", f"{idle:.2f} s over 1,000 files", idle < _TARGET_IDLE_SECONDS),
        verdict("1,000 rows appended to 100,000", f"{computed:,} computed", computed == 1000),
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
