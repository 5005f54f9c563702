"""What `sampling.top_logprobs: 20` costs in time, and how its memory follows the number of rows."""

import argparse
import sys
from dataclasses import replace
from statistics import median

from benchmarks.harness import measure_rowmill, spread, verdict
from benchmarks.workloads import Workload, workloads

_MAX_TIME, _MAX_MEMORY = 1.1, 1.3
_SMALL_MODEL = "EleutherAI/pythia-70m"


def job_of(workload: Workload, alternatives: int) -> dict[str, object]:
    return workload.job | {"sampling": workload.job["sampling"] | {"top_logprobs": alternatives}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=200, help="and ten times as many, for the memory")
    arguments, chat, ratios = parser.parse_args(), workloads(None)["chat"], []
    for _ in range(arguments.repeats):
        without, listed = (measure_rowmill(chat.rows, job_of(chat, count)) for count in (0, 20))
        ratios.append(listed.seconds / without.seconds)
    same = without.table["out_logprob"] == listed.table["out_logprob"]
    results, peaks = [verdict("time", spread(ratios), median(ratios) < _MAX_TIME, same)], []
    for rows in (arguments.rows, 10 * arguments.rows):
        texts = [f"Story {row}:" for row in range(rows)]
        many = replace(chat, prompts=texts, lengths=[64] * rows, chat=False, model=_SMALL_MODEL)
        peaks.append(measure_rowmill(many.rows, job_of(many, 20)).peak_bytes)
    summary = f"{peaks[0] / 1e9:.2f} GB, and {peaks[1] / peaks[0]:.2f}x that for ten times the rows"
    sys.exit(0 if all([*results, verdict("memory", summary, peaks[1] <= _MAX_MEMORY * peaks[0])]) else 1)


if __name__ == "__main__":
    main()
