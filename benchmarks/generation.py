"""rowmill against transformers' `generate`, on the CPU in float32. Fails if any token differs or a target is missed."""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import median

from benchmarks.harness import measure_peer, measure_rowmill, spread, verdict
from benchmarks.workloads import Workload, workloads

# On GSM8K.
_TARGET_RATIOS = {"chat": 1.7, "fewshot": 5.0}
_TARGET_BYTES = 2e9


def compare(name: str, workload: Workload, repeats: int, judge: bool) -> bool:
    ratios, peak, agreed = [], 0, True
    for _ in range(repeats):
        ours, theirs = measure_rowmill(workload.rows, workload.job), measure_peer("transformers_peer", asdict(workload))
        tokens = ours.table["out_token_ids"].to_pylist()
        equal = sum(a == b for a, b in zip(tokens, theirs.report["tokens"], strict=True))
        ratios.append(theirs.seconds / ours.seconds)
        peak, agreed = max(peak, ours.peak_bytes), agreed and equal == len(tokens)
        print(
            f"{name}: rowmill {ours.seconds:.1f} s, {ours.peak_bytes / 1e9:.2f} GB; "
            f"transformers {theirs.seconds:.1f} s, {theirs.peak_bytes / 1e9:.2f} GB; "
            f"equal tokens in {equal} of {len(tokens)} rows",
            flush=True,
        )
    passed = agreed and peak < _TARGET_BYTES and (not judge or median(ratios) >= _TARGET_RATIOS[name])
    return verdict(name, f"{spread(ratios)}, peak {peak / 1e9:.2f} GB", passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl; else made-up prompts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=list(_TARGET_RATIOS))
    arguments = parser.parse_args()
    chosen = {name: each for name, each in workloads(arguments.gsm8k).items() if arguments.only in (None, name)}
    results = [compare(name, each, arguments.repeats, bool(arguments.gsm8k)) for name, each in chosen.items()]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
