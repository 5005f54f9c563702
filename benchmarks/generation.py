"""rowmill against transformers' `generate`, on the CPU in float32. Fails if any token differs or a target is missed."""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq

from benchmarks.harness import Measurement, measure, write_jsonl
from benchmarks.workloads import MODEL, Workload, workloads

# On GSM8K.
_TARGET_RATIOS = {"chat": 1.7, "fewshot": 5.0}
_TARGET_BYTES = 2e9


def run_rowmill(workload: Workload, scratch: Path) -> Measurement:
    write_jsonl(scratch / "rows.jsonl", [{"prompt": prompt} for prompt in workload.prompts])
    job = {
        "input": {"uri": "rows.jsonl"},
        "prompt": {"chat": workload.chat},
        "model": {"uri": MODEL},
        "sampling": {"max_new_tokens": workload.max_new_tokens, "ignore_eos": workload.ignore_eos},
        "hardware": {"accelerator": "cpu"},
        "output": {"uri": "out"},
    }
    (scratch / "job.yaml").write_text(json.dumps(job))
    measured = measure([str(Path(sys.executable).with_name("rowmill")), "run", str(scratch / "job.yaml"), "--json"])
    measured.report["tokens"] = pq.read_table(scratch / "out/data")["out_token_ids"].to_pylist()
    return measured


def run_transformers(workload: Workload, scratch: Path) -> Measurement:
    (scratch / "workload.json").write_text(json.dumps(asdict(workload)))
    return measure([sys.executable, "-m", "benchmarks.transformers_peer", str(scratch / "workload.json")])


def compare(name: str, workload: Workload, repeats: int, judge: bool) -> bool:
    ratios, peak, agreed = [], 0, True
    for repeat in range(1, repeats + 1):
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = run_rowmill(workload, Path(scratch)), run_transformers(workload, Path(scratch))
        own_seconds, peer_seconds = ours.report["inference_seconds"], theirs.report["inference_seconds"]
        equal = sum(a == b for a, b in zip(ours.report["tokens"], theirs.report["tokens"], strict=True))
        ratios.append(peer_seconds / own_seconds)
        peak, agreed = max(peak, ours.peak_bytes), agreed and equal == len(workload.prompts)
        print(
            f"{name} {repeat}/{repeats}: rowmill {own_seconds:.1f} s, {ours.peak_bytes / 1e9:.2f} GB; "
            f"transformers {peer_seconds:.1f} s, {theirs.peak_bytes / 1e9:.2f} GB; "
            f"equal tokens in {equal} of {len(workload.prompts)} rows",
            flush=True,
        )
    passed = agreed and peak < _TARGET_BYTES and (not judge or median(ratios) >= _TARGET_RATIOS[name])
    print(
        f"{name}: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), peak {peak / 1e9:.2f} GB: "
        f"{'ok' if passed else 'FAILED'}\n"
    )
    return passed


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
