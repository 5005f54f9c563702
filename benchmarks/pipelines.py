"""What jobs of several steps and the Python API cost beside the model: starting, rerunning, and memory."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from loguru import logger

from benchmarks.harness import ROWMILL, measure, verdict, write_job
from benchmarks.runner_overhead import ECHOING
from benchmarks.workloads import MODEL, made_up
from rowmill.runner import Engine

_START_SECONDS, _RERUN_SECONDS, _MAX_BYTES, _MANY_ROWS = 0.3, 3.0, 2e9, 1_000_000
_JUDGE = {"prompt": {"template": "{{ draft_text }} Right?"}, "task": {"kind": "choose", "choices": ["yes", "no"]}}
_FIVE_STEPS = {
    "draft": {"sampling": {"n": 2, "temperature": 0.8}},
    "judge": _JUDGE,
    "best": {
        "sql": "select prompt, arg_max(draft_text, judge_choice_probabilities[1]) as best from judge group by all"
    },
    "tidy": {"python": "tidy.py:tidy"},
    "again": {"prompt": {"column": "best"}},
}
_QUERY = """
select *, rank() over (partition by id % 1000 order by text) as place
from input join (select id % 50000 as id, count(*) as times, max(text) as last from input group by all) using (id)
union all by name from input order by text
"""


def engine() -> bool:
    """All of a call that is not inference counts as starting, the writing of its results too."""
    logger.remove()
    job, seconds = {"model": {"uri": MODEL}, "sampling": {"max_new_tokens": 8}}, []
    with Engine() as kept:
        for turn in range(6):
            started = time.perf_counter()
            result = kept.run(job, data=[f"What is {turn} plus {row}?" for row in range(10)])
            seconds.append(time.perf_counter() - started - result.inference_seconds)
    summary = (
        f"the first call {seconds[0]:.1f} s, the second {seconds[1]:.2f} s, the others {max(seconds[2:]):.2f} s at most"
    )
    return verdict("engine", summary, seconds[1] < _START_SECONDS)


def rerun() -> bool:
    job = {"model": {"uri": MODEL}, "sampling": {"max_new_tokens": 8}, "steps": _FIVE_STEPS}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tidy.py").write_text("def tidy(row):\n    return row | {'best': row['best'].strip() or '-'}\n")
        command = [*write_job(scratch, [{"prompt": f"Name {row} things."} for row in range(32)], job), "--json"]
        measure(command)
        runs = [_timed(command) for _ in range(5)]
    seconds, idle = median(own for own, _ in runs), not any(found.report["rows_computed"] for _, found in runs)
    return verdict("rerun", f"{seconds:.1f} s", seconds < _RERUN_SECONDS, idle)


def _timed(command: list[str]) -> tuple[float, Any]:
    started = time.perf_counter()
    found = measure(command)
    return time.perf_counter() - started, found


def _over_many_rows(name: str, program: list[str], job: dict[str, Any]) -> bool:
    texts = [made_up(random.Random(seed), 0)["question"] for seed in range(1000)]
    with tempfile.TemporaryDirectory() as scratch:
        rows = {
            "id": range(_MANY_ROWS),
            "text": [f"{at}. {texts[at % 1000]} {texts[at % 997]}" for at in range(_MANY_ROWS)],
        }
        pq.write_table(pa.table(rows), f"{scratch}/rows.parquet", row_group_size=50_000)
        job = job | {"input": job.get("input", {}) | {"uri": "rows.parquet"}, "output": {"uri": "out"}}
        Path(scratch, "job.yaml").write_text(json.dumps(job))
        seconds, found = _timed([*program, "run", f"{scratch}/job.yaml", "--json"])
    summary = f"{found.report['rows']:,} rows out in {seconds:.0f} s, {found.peak_bytes / 1e9:.2f} GB"
    return verdict(name, summary, found.peak_bytes < _MAX_BYTES)


def sql() -> bool:
    return _over_many_rows("sql", list(ROWMILL), {"steps": {"ranked": {"sql": _QUERY}}})


def chunk() -> bool:
    """With replicas that only echo."""
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    job = {"input": {"chunk": {"tokens": 32}}, "model": {"uri": "openai-community/gpt2"}}
    return _over_many_rows("chunk", [sys.executable, "-c", ECHOING, "2"], job | {"hardware": {"data_parallel": 2}})


def main() -> None:
    parts = {part.__name__: part for part in (engine, rerun, sql, chunk)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    sys.exit(0 if all([parts[name]() for name in parser.parse_args().only]) else 1)  # noqa: C419  Each must run.


if __name__ == "__main__":
    main()
