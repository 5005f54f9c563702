"""What drafts gain on a CPU, what they cost where they cannot help, and what `verify` costs. Fails if bits differ."""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import pyarrow.parquet as pq

from benchmarks.harness import ROWMILL, measure, measure_rowmill, spread, verdict, write_job
from benchmarks.workloads import Workload, made_up, workloads

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_COMPARED = ["out_token_ids", "out_logprob"]
# How many times as fast each must be with drafts.
_TARGETS = {"copy": 2.0, "chat": 0.97, "stored": 1.0}


def copying(model: str) -> Workload:
    """Two rows that give a text back with one change."""
    problems = [made_up(random.Random(seed), 5) for seed in range(2)]
    texts = [f"{each['question']}\n{each['answer']}" for each in problems]
    ask = "Repeat this text exactly, but write 'receives' for 'gets':\n\n"
    return Workload([ask + text for text in texts], [160] * 2, ignore_eos=False, model=model)


def with_and_without(name: str, workload: Workload, repeats: int, output: dict[str, Any] | None = None) -> bool:
    job, ratios = workload.job | ({"output": output} if output else {}), []
    for _ in range(repeats):
        without, drafted = (
            measure_rowmill(workload.rows, job | {"hardware": {"speculation": each}}) for each in (False, True)
        )
        ratios.append(without.seconds / drafted.seconds)
    counters = drafted.report["counters"]
    kept = (
        f"{counters.get('drafted_tokens_accepted', 0):,} of {counters.get('drafted_tokens', 0):,} drafted tokens kept"
    )
    same = without.table.select(_COMPARED) == drafted.table.select(_COMPARED)
    summary = f"{drafted.seconds:.1f} s, {spread(ratios)} as fast as without drafts; {kept}"
    return verdict(name, summary, median(ratios) >= _TARGETS[name], same)


def from_stored(chat: Workload, repeats: int) -> bool:
    """Two rows again under a slight repetition penalty, with the first run in `reuse_from`."""
    few = replace(chat, prompts=chat.prompts[:2], lengths=chat.lengths[:2])
    with tempfile.TemporaryDirectory() as scratch:
        measure([*write_job(scratch, few.rows, few.job), "--json", "sampling.repetition_penalty=1.01"])
        return with_and_without("stored", few, repeats, {"uri": "out", "reuse_from": f"{scratch}/out"})


def verifying(chat: Workload, repeats: int) -> bool:
    """Whole commands, with their start."""

    def seconds(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as scratch:
        generated = seconds(partial(measure, [*write_job(scratch, chat.rows, chat.job), "--json"]))
        outputs = pq.read_table(f"{scratch}/out/data")["out_token_ids"].to_pylist()
        rows = [{"ids": prompt + output} for prompt, output in zip(chat.tokens, outputs, strict=True)]
        scoring = {"model": chat.job["model"], "prompt": {"tokens_column": "ids"}, "task": {"kind": "score"}}
        verify = partial(measure, [*ROWMILL, "verify", f"{scratch}/out", "--rows", "all", "--json"])
        times = [(seconds(verify), seconds(partial(measure_rowmill, rows, scoring))) for _ in range(repeats)]
    ratios = [verified / scored for verified, scored in times]
    summary = (
        f"{times[-1][0]:.1f} s, {spread(ratios)} the time of scoring the rows, which took {generated:.1f} s to make"
    )
    return verdict("verify", summary, median(ratios) <= 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*_TARGETS, "verify"], default=[*_TARGETS, "verify"])
    arguments = parser.parse_args()
    chat = replace(workloads(None)["chat"], model=arguments.model)
    benchmarks = {
        "copy": partial(with_and_without, "copy", copying(arguments.model)),
        "chat": partial(with_and_without, "chat", chat),
        "stored": partial(from_stored, chat),
        "verify": partial(verifying, chat),
    }
    results = [benchmarks[name](arguments.repeats) for name in arguments.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
