"""The runner alone, with a back end that costs nothing: reading, tokenising, keys, the pipe to the worker, Parquet."""

import json
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import measure, spread, verdict, write_jsonl
from benchmarks.workloads import made_up

_TARGET_RATE, _TARGET_TIME, _TARGET_MEMORY, _TARGET_IDLE_SECONDS = 20_000, 11.0, 1.3, 3.0
_TARGET_PARENT_MICROSECONDS, _TARGET_CHAT_RATE, _TARGET_SPEED_UP, _TARGET_WIDE_BYTES = 10.0, 10_000, 1.7, 2e9
_CHAT_ROWS, _ROUNDS = 1_000_000, int(os.environ.get("ROUNDS", "3"))
# The process adds its own CPU time to the result that it prints.
ECHOING = """
import contextlib, io, json, os, sys, time
from rowmill.runner import cli
from rowmill.runner.execute.local import MODULES
MODULES["replica"] = "benchmarks.echo_worker"
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv.pop(1))])
with contextlib.redirect_stdout(io.StringIO()) as printed:
    status = cli.main()
print(json.dumps(json.loads(printed.getvalue()) | {"parent_seconds": time.process_time()}))
sys.exit(status)
"""
# An echo ends as if at its limit, which is an error unless the job has chosen that limit.
_SAMPLING = {"sampling": {"max_new_tokens": 256}}
_CHAT = (
    "model.uri=HuggingFaceTB/SmolLM2-135M-Instruct",
    "prompt.template=Question: {{ prompt }}\nThink step by step.",
)


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    report: dict[str, Any]


def rows(start: int, stop: int) -> list[dict[str, Any]]:
    questions = [made_up(random.Random(seed), 0)["question"] for seed in range(1000)]
    return [{"id": index, "prompt": f"{index}. {questions[index % 1000]}"} for index in range(start, stop)]


def run(folder: Path, *overrides: str, cores: int = 2) -> Run:
    """From start to end, with one worker for each core."""
    job = {"input": {"uri": "in"}, "model": {"uri": "openai-community/gpt2"}, "output": {"uri": "out"}}
    (folder / "job.yaml").write_text(json.dumps(job | _SAMPLING | {"hardware": {"data_parallel": cores, "threads": 1}}))
    started = time.monotonic()
    found = measure([sys.executable, "-c", ECHOING, str(cores), "run", f"{folder}/job.yaml", "--json", *overrides])
    return Run(time.monotonic() - started, found.peak_bytes, found.report)


def with_input(scratch: str, name: str, files: int, rows_per_file: int) -> Path:
    folder = Path(scratch, name)
    (folder / "in").mkdir(parents=True)
    everything = rows(0, files * rows_per_file)
    for index in range(files):
        write_jsonl(folder / f"in/{index:04d}.jsonl", everything[index * rows_per_file : (index + 1) * rows_per_file])
    return folder


def growth(scratch: str) -> list[bool]:
    small_folder = with_input(scratch, "small", 1000, 100)
    small, large = run(small_folder), run(with_input(scratch, "large", 10, 100_000))
    rate, idle = 1e6 / large.seconds, median(run(small_folder).seconds for _ in range(3))
    before = {path: path.stat().st_mtime_ns for path in small_folder.glob("out/data/*")}
    write_jsonl(small_folder / "in/more.jsonl", rows(100_000, 101_000))
    computed = run(small_folder).report["rows_computed"]
    written = sum(before.get(path) != path.stat().st_mtime_ns for path in small_folder.glob("out/data/*"))
    memory = f"{small.peak_bytes / 1e6:.0f} MB to {large.peak_bytes / 1e6:.0f} MB"
    appended = f"{computed:,} computed, {written} parts written"
    return [
        verdict("plain text", f"{rate:,.0f} rows/s over 1,000,000 rows", rate >= _TARGET_RATE),
        verdict(
            "time", f"{small.seconds:.1f} s to {large.seconds:.1f} s", large.seconds / small.seconds <= _TARGET_TIME
        ),
        verdict("memory", memory, large.peak_bytes / small.peak_bytes <= _TARGET_MEMORY),
        verdict("nothing to do", f"{idle:.2f} s over 1,000 files", idle < _TARGET_IDLE_SECONDS),
        verdict("1,000 rows appended to 100,000", appended, written <= 2, computed == 1000),
    ]


def chats(scratch: str) -> list[bool]:
    folder = with_input(scratch, "chat", 10, _CHAT_ROWS // 10)
    pairs = [
        [run(folder, *_CHAT, f"output.uri={folder}/out-{number}-{cores}", cores=cores) for cores in (1, 2)]
        for number in range(_ROUNDS)
    ]
    rate, ratios = (
        _CHAT_ROWS / median(one.seconds for one, _ in pairs),
        [one.seconds / two.seconds for one, two in pairs],
    )
    # A job of a thousand rows shows what the start costs.
    start = median(
        run(folder, *_CHAT, f"output.uri={folder}/start-{number}", "input.limit=1000").report["parent_seconds"]
        for number in range(_ROUNDS)
    )
    parent = (median(two.report["parent_seconds"] for _, two in pairs) - start) / _CHAT_ROWS * 1e6
    return [
        verdict("template and chat template", f"{rate:,.0f} rows/s on one core", rate >= _TARGET_CHAT_RATE),
        verdict("two cores", spread(ratios), median(ratios) >= _TARGET_SPEED_UP),
        verdict(
            "parent",
            f"{parent:.1f} microseconds a row after {start:.1f} s to start",
            parent < _TARGET_PARENT_MICROSECONDS,
        ),
    ]


def wide_rows(scratch: str) -> list[bool]:
    folder, generator, results = Path(scratch, "wide"), random.Random(0), []
    (folder / "in").mkdir(parents=True)
    schema = pa.schema({"prompt": pa.string(), "cell": pa.string()})
    with pq.ParquetWriter(folder / "in/a.parquet", schema) as writer, (folder / "in/a.jsonl").open("w") as lines:
        for start in range(0, 500, 100):
            own = [
                {"prompt": row["prompt"], "cell": generator.randbytes(1_500_000).hex()}
                for row in rows(start, start + 100)
            ]
            writer.write_table(pa.Table.from_pylist(own, schema))
            lines.writelines(json.dumps(row) + "\n" for row in own)
    for kind in ("parquet", "jsonl"):
        peak = run(folder, f"input.uri={folder}/in/a.{kind}", f"output.uri={folder}/{kind}").peak_bytes
        results.append(verdict(f"500 rows of 3 MB, {kind}", f"{peak / 1e6:,.0f} MB", peak < _TARGET_WIDE_BYTES))
    return results


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    results = []
    for part in (growth, chats, wide_rows):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                results += part(scratch)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
