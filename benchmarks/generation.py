"""rowmill against the fastest CPU engines, each at its defaults, or in float32 or int8. Fails if rows differ."""

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.accuracy import FORMATS, Passages
from benchmarks.contestants import PEERS, RIVALS
from benchmarks.harness import Measurement, measure_rowmill, spread, verdict
from benchmarks.workloads import MODEL, NAMES, Workload, workloads
from rowmill.backends.kernels.cpu.instructions import FEATURES

_INSTRUCTION_SETS = ("avx2", "avxvnni", "avx512f", "avx512vnni", "avx512bf16", "amx-bf16", "neon", "dotprod", "i8mm")
# How many times as fast as a peer rowmill should be, by its precision. With one row alone, as fast.
_TARGETS = {
    ("default", "OpenVINO"): 1.15 if "+avx512bf16" in FEATURES else 1.4,
    ("float32", "OpenVINO float32"): 1.35,
    ("int8", "OpenVINO int8"): 1.5,
    ("int8", "llama.cpp Q8_0"): 1.0,
}
_TARGET_BYTES = 2e9
_PASSAGES = 4


def best_settings(workload: Workload, names: list[str], patience: float) -> dict[str, dict[str, Any]]:
    """Tries each setting once. A peer drops out if none finishes within `patience` times the fastest so far."""
    best: dict[str, tuple[float, dict[str, Any]]] = {}
    for name in names:
        for settings in PEERS[name].settings:
            limit = patience * min(seconds for seconds, _ in best.values()) if best else None
            limit = min(limit, best[name][0]) if limit and name in best else limit
            seconds = PEERS[name].run(workload, settings, limit).seconds
            if seconds < best.get(name, (math.inf,))[0]:
                best[name] = seconds, settings
            print(f"  {name} {settings}: {seconds:.1f} s".replace("inf s", f"over {limit or 0:.0f} s"), flush=True)
    return {name: settings for name, (_, settings) in best.items()}


def agreeing(workload: Workload, ours: list[list[int]], theirs: list[list[int]]) -> int:
    """Each engine draws random numbers and rounds in its own way, so only greedy rows in float32 agree in tokens."""
    is_exact = workload.precision == "float32" and not workload.temperature
    return sum(a == b if is_exact else len(a) == len(b) for a, b in zip(ours, theirs, strict=True))


def compare(name: str, workload: Workload, arguments: argparse.Namespace) -> bool:
    print(f"{name}: {len(workload.prompts)} rows, {sum(map(len, workload.tokens)):,} prompt tokens", flush=True)
    chosen = {peer: PEERS[peer].settings[0] for peer in arguments.peers}
    chosen = chosen if arguments.quick else best_settings(workload, arguments.peers, arguments.patience)
    ours: list[Measurement] = []
    theirs: dict[str, list[Measurement]] = {peer: [] for peer in chosen}
    for _ in range(arguments.repeats):
        ours.append(measure_rowmill(workload.rows, workload.job))
        for peer, settings in chosen.items():
            theirs[peer].append(PEERS[peer].run(workload, settings))
    tokens, peak = ours[-1].table["out_token_ids"].to_pylist(), max(run.peak_bytes for run in ours)
    on_target, agreed = workload.model != MODEL or peak < _TARGET_BYTES, True
    for peer, runs in theirs.items():
        ratios = [their.seconds / our.seconds for their, our in zip(runs, ours, strict=True)]
        equal = min(agreeing(workload, tokens, run.report["tokens"]) for run in runs)
        target = min(_TARGETS.get((workload.precision, peer), 0), 1 if len(tokens) == 1 else math.inf)
        # The targets were set for GSM8K's prompts.
        on_target, agreed = (
            on_target and (not arguments.gsm8k or median(ratios) >= target),
            agreed and equal == len(tokens),
        )
        print(f"  {peer}: {median(run.seconds for run in runs):.1f} s, {spread(ratios)}; {equal}/{len(tokens)} agree")
    return verdict(name, f"{median(run.seconds for run in ours):.1f} s, {peak / 1e9:.2f} GB", on_target, agreed)


def print_distances(arguments: argparse.Namespace, prompts: list[str]) -> None:
    text = arguments.wikitext.read_text("utf-8") if arguments.wikitext else "\n\n".join(prompts)
    passages = Passages(arguments.model, text, _PASSAGES)
    print(f"From float32 transformers:\n  rowmill: {passages.of_rowmill(FORMATS[arguments.precision])}", flush=True)
    for peer in (peer for peer in arguments.peers if PEERS[peer].scorer):
        print(f"  {peer}: {passages.of_peer(peer)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl; else made-up prompts")
    parser.add_argument("--wikitext", type=Path, help="wiki.test.raw, for the divergences; else the prompts")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", choices=list(RIVALS), default="default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=[*NAMES, "alone"], default=NAMES)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS))
    parser.add_argument("--patience", type=float, default=2.0, help="stop a peer at this multiple of the best one")
    parser.add_argument("--quick", action="store_true", help="take each peer's first settings, and no divergences")
    arguments = parser.parse_args()
    arguments.peers = arguments.peers or RIVALS[arguments.precision]
    print("Instruction sets:", ", ".join(name for name in _INSTRUCTION_SETS if f"+{name}" in FEATURES), flush=True)
    # Engines that round in other ways would end their rows in other places, and so do other work.
    changes = {"model": arguments.model, "precision": arguments.precision}
    changes |= {} if arguments.precision == "float32" else {"ignore_eos": True}
    every = {name: replace(each, **changes) for name, each in workloads(arguments.gsm8k).items()}
    results = [compare(name, every[name], arguments) for name in arguments.only]
    if not arguments.quick:
        print_distances(arguments, every["ragged"].prompts)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
