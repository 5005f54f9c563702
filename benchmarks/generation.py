"""rowmill against the fastest CPU engines, in float32 or int8. Fails if tokens differ."""

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contestants import PEERS
from benchmarks.harness import Measurement, measure, measure_rowmill, spread, verdict
from benchmarks.limit import least_seconds
from benchmarks.workloads import NAMES, Workload, workloads

_TARGET_RATIOS, _TARGET_SHARES = {None: 1.35, "int8": 1.3}, {"chat": 0.8}
_TARGET_BYTES = {"chat": 2e9, "fewshot": 2e9}


def best_settings(workload: Workload, names: list[str], patience: float) -> dict[str, dict[str, Any]]:
    """Tries each setting once. A peer drops out if none finishes within `patience` times the fastest so far."""
    best: dict[str, tuple[float, dict[str, Any]]] = {}
    for name in names:
        for settings in PEERS[name].settings:
            limit = patience * min(seconds for seconds, _ in best.values()) if best else None
            seconds = PEERS[name].run(workload, settings, limit).seconds
            if seconds < best.get(name, (math.inf,))[0]:
                best[name] = seconds, settings
            print(f"  {name} {settings}: {seconds:.1f} s".replace("inf s", f"over {limit or 0:.0f} s"), flush=True)
    return {name: settings for name, (_, settings) in best.items()}


def agreeing(workload: Workload, ours: list[list[int]], theirs: list[list[int]]) -> int:
    """Each engine draws random numbers and quantises in its own way, so such rows can agree only in length."""
    pairs = zip(ours, theirs, strict=True)
    return sum(len(a) == len(b) if workload.temperature or workload.quantize else a == b for a, b in pairs)


def machine_rates() -> dict[str, float]:
    return measure([sys.executable, "-m", "benchmarks.limit"]).report


def compare(name: str, workload: Workload, arguments: argparse.Namespace) -> bool:
    print(f"{name}: {len(workload.prompts)} rows, {sum(map(len, workload.tokens)):,} prompt tokens", flush=True)
    chosen = best_settings(workload, arguments.peers, arguments.patience)
    ours: list[Measurement] = []
    theirs: dict[str, list[Measurement]] = {peer: [] for peer in chosen}
    shares = []
    for _ in range(arguments.repeats):
        before = machine_rates()
        ours.append(measure_rowmill(workload.rows, workload.job))
        # A disturbed probe would lower the limit, and flatter the share.
        rates = {library: max(rate, before[library]) for library, rate in machine_rates().items()}
        tokens = ours[-1].table["out_token_ids"].to_pylist()
        shares.append(least_seconds(workload, tokens, rates) / ours[-1].seconds)
        print(
            f"  rowmill {ours[-1].seconds:.1f} s; GFLOP/s and GB/s",
            {key: round(rate / 1e9) for key, rate in rates.items()},
        )
        for peer, settings in chosen.items():
            theirs[peer].append(PEERS[peer].run(workload, settings))
            print(f"  {peer} {theirs[peer][-1].seconds:.1f} s", flush=True)
    least, agreed = math.inf, True
    for peer, runs in theirs.items():
        ratios = [their.seconds / our.seconds for their, our in zip(runs, ours, strict=True)]
        equal = min(agreeing(workload, tokens, run.report["tokens"]) for run in runs)
        least, agreed = min(least, median(ratios)), agreed and equal == len(tokens)
        print(f"  {peer}: {median(run.seconds for run in runs):.1f} s, {spread(ratios)}; {equal}/{len(tokens)} agree")
    peak, share = max(run.peak_bytes for run in ours), median(shares)
    summary = f"{median(run.seconds for run in ours):.1f} s, {peak / 1e9:.2f} GB, {share:.0%} of the limit"
    # The targets were set for GSM8K's prompts.
    least_share = 0 if workload.quantize else _TARGET_SHARES.get(name, 0)
    fast = not arguments.gsm8k or (least >= _TARGET_RATIOS[workload.quantize] and share >= least_share)
    return verdict(
        name, f"{summary}, {least:.2f}x the fastest peer", fast and peak < _TARGET_BYTES.get(name, math.inf), agreed
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl; else made-up prompts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS))
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--patience", type=float, default=2.0, help="stop a peer at this multiple of the best one")
    arguments = parser.parse_args()
    arguments.peers = arguments.peers or [name for name in PEERS if name.endswith("int8") == bool(arguments.quantize)]
    # Two quantised models would end their rows in other places, and so do other work.
    changes = {"quantize": arguments.quantize, "ignore_eos": True} if arguments.quantize else {}
    every = {name: replace(each, **changes) for name, each in workloads(arguments.gsm8k).items()}
    results = [compare(name, every[name], arguments) for name in arguments.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
