"""Whole jobs on one GPU, Parquet to Parquet. It fails if results are wrong; a missed speed target is only printed."""

import argparse
import json
import math
import os
import sys
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.jobs import Finished, run_workload
from benchmarks.gpu.limit import TARGETS, Rates, limit_seconds
from benchmarks.gpu.models import SHAPES
from benchmarks.gpu.workloads import NAMES, Workload
from benchmarks.harness import ROWMILL, measure, measure_peer, verdict
from benchmarks.peers.work import Work

_MODELS = Path(__file__).parents[2] / "build" / "gpu-models"
_PEERS = {"vllm": "vllm_offline", "generate_batch": "transformers_models"}
_VLLM_TARGETS = {"chat": 1.0, "long": 1.0, "fewshot": 1.5, "documents": 1.5, "samples": 1.5}
_STARTING_TARGET_SECONDS = 60


class Benchmark:
    def __init__(self, size: str, arguments: argparse.Namespace, deadline: float) -> None:
        self._size, self._shape, self._model = size, SHAPES[size], _MODELS / size
        self._arguments, self._deadline = arguments, deadline
        self.agreed = True

    def run(self, rates: Rates) -> None:
        """rowmill has all its runs first, so that a deadline costs only the peers theirs."""
        if not self._model.exists():
            measure([sys.executable, "-m", "benchmarks.gpu.models", self._size, str(self._model)], until=self._deadline)
        first = self._rowmill(Workload.named("long", self._shape.vocabulary, miniature=True))
        print(f"{self._size}: a first small job, with any compiling, took {first.manifest.run.seconds:.0f} s\n")
        names, vocabulary = self._arguments.workloads, self._shape.vocabulary
        workloads = {name: Workload.named(name, vocabulary, miniature=self._size not in TARGETS) for name in names}
        ours = {name: self._against_limit(name, workload, rates) for name, workload in workloads.items()}
        for name, workload in workloads.items():
            for peer in self._arguments.peers:
                self._against_peer(name, workload, peer, ours[name])

    def _rowmill(self, workload: Workload) -> Finished:
        hardware = {"accelerator": "cuda", "data_parallel": 1} | self._arguments.hardware
        job = {"model": {"uri": str(self._model)}, "hardware": hardware}
        return run_workload(workload, job, ROWMILL, self._deadline)

    def _against_limit(self, name: str, workload: Workload, rates: Rates) -> Finished:
        ours = self._rowmill(workload)
        level, starting = ours.manifest.reproducibility, ours.manifest.run.loading_seconds
        complete = list(map(len, ours.tokens)) == workload.lengths
        self.agreed &= complete and level == "row"
        limit, target = limit_seconds(self._shape, workload, rates), TARGETS.get(self._size, {}).get(name, 0)
        counters = ours.manifest.run.counters
        print(f"{self._size} {name}: level {level}{'' if complete else ', ROWS CUT SHORT'}, {counters}")
        summary = (
            f"{ours.seconds:.2f} s, {sum(workload.lengths) / ours.seconds:,.0f} new tokens/s, "
            f"{limit / ours.seconds:.0%} of the limit of {limit:.1f} s (target {target:.0%}); "
            f"{starting:.0f} s to start (target {_STARTING_TARGET_SECONDS})"
        )
        verdict(f"{self._size} {name}", summary, limit / ours.seconds >= target and starting < _STARTING_TARGET_SECONDS)
        return ours

    def _against_peer(self, name: str, workload: Workload, peer: str, ours: Finished) -> None:
        title, patience = f"{self._size} {name} against {peer}", self._arguments.patience
        work = Work(
            str(self._model), workload.prompts, workload.lengths[:: workload.n], None, workload.n, workload.temperature,
            top_p=1.0, settings={"gpu": True}, patience=patience * ours.seconds,
        )  # fmt: skip
        python = self._arguments.vllm_python if peer == "vllm" else sys.executable
        try:
            theirs = measure_peer(_PEERS[peer], asdict(work), python, self._deadline)
        except SystemExit as failure:
            print(f"{title}: {failure}\n", flush=True)
            return
        if theirs.seconds == math.inf:
            print(f"{title}: over {patience:g}x as fast; the peer was stopped\n", flush=True)
            return
        tokens, ratio = theirs.report["tokens"], theirs.seconds / ours.seconds
        summary = f"{ratio:.2f}x as fast as its {theirs.seconds:.2f} s"
        if list(map(len, tokens)) != workload.lengths:
            self.agreed, summary = False, f"{summary}, but ITS ROWS HAVE OTHER LENGTHS"
        elif not workload.temperature:
            # Random weights leave many near ties, so rows soon part ways. A wrong model would not even start alike.
            alike = sum(our[0] == their[0] for our, their in zip(ours.tokens, tokens, strict=True)) / len(tokens)
            self.agreed, summary = self.agreed and alike >= 0.5, f"{summary}; {alike:.0%} of first tokens are equal"
        verdict(title, summary, ratio >= (_VLLM_TARGETS[name] if peer == "vllm" else 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SHAPES), default=["0.6b"])
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--peers", nargs="+", choices=[*_PEERS, "none"], help="default: those that are installed")
    parser.add_argument("--vllm-python", default=sys.executable, help="where vLLM has a venv of its own")
    parser.add_argument("--patience", type=float, default=3.0, help="stop a peer at this multiple of rowmill's time")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop everything after so long")
    parser.add_argument("--hardware", type=json.loads, default={}, help="rowmill's settings, as a JSON object")
    arguments = parser.parse_args()
    has_vllm = arguments.vllm_python != sys.executable or find_spec("vllm")
    installed = [peer for peer in _PEERS if peer != "vllm" or has_vllm]
    arguments.peers = [peer for peer in arguments.peers or installed if peer != "none"]
    os.environ["HF_HUB_OFFLINE"] = "1"
    deadline = time.monotonic() + arguments.seconds
    rates = Rates(**measure([sys.executable, "-m", "benchmarks.gpu.limit"]).report)
    if rates.device == "no GPU" and arguments.sizes != ["tiny"]:
        sys.exit("torch finds no GPU. To try the benchmark itself: TRITON_INTERPRET=1 make bench-gpu SIZE=tiny")
    print(f"{rates.device}: {rates.flops / 1e12:.0f} TFLOP/s, {rates.bytes_per_second / 1e12:.2f} TB/s\n", flush=True)
    benchmarks = [Benchmark(size, arguments, deadline) for size in arguments.sizes]
    for benchmark in benchmarks:
        benchmark.run(rates)
    sys.exit(0 if all(benchmark.agreed for benchmark in benchmarks) else 1)


if __name__ == "__main__":
    main()
