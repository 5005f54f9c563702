"""Whole jobs on one GPU, Parquet to Parquet. It fails if results are wrong; a missed speed target is only printed."""

import argparse
import json
import math
import os
import sys
from dataclasses import asdict
from importlib.util import find_spec

from loguru import logger

from benchmarks.gpu.jobs import Finished, run_workload
from benchmarks.gpu.limit import TARGETS, Rates, limit_seconds, weight_seconds
from benchmarks.gpu.models import FOLDER, SHAPES
from benchmarks.gpu.workloads import NAMES, Workload
from benchmarks.harness import measure, measure_peer, verdict
from benchmarks.peers.work import Work
from rowmill.runner import Engine

_PEERS = {"vllm": "vllm_offline", "generate_batch": "transformers_models"}
_VLLM_TARGETS = {"chat": 1.0, "long": 1.0, "fewshot": 1.5, "documents": 1.5, "samples": 1.5}
_STARTING_TARGET_SECONDS = 60
# `chat`, with the products in FP8.
_FP8 = "fp8"


class Benchmark:
    def __init__(self, size: str, arguments: argparse.Namespace, rates: Rates) -> None:
        self._size, self._shape, self._model = size, SHAPES[size], FOLDER / size
        self._arguments, self._rates = arguments, rates
        self._finished: dict[str, tuple[Workload, Finished]] = {}
        self.agreed = True

    def run_rowmill(self) -> None:
        """The model stays loaded from one workload to the next."""
        if not self._model.exists():
            measure([sys.executable, "-m", "benchmarks.gpu.models", self._size])
        wanted = [name for name in self._arguments.workloads if name != "passages"]
        wanted = ["passages"] if self._shape.is_encoder else wanted
        for quantize in (None, _FP8):
            if not (names := [name for name in wanted if (name == _FP8) == bool(quantize)]):
                continue
            with Engine() as engine:
                small = self._run(engine, self._workload(names[0], miniature=True), quantize).manifest.run.seconds
                summary = f"{small:.0f} s for a first small job, with any compiling (target {_STARTING_TARGET_SECONDS})"
                verdict(f"{self._size} {quantize or 'start'}", summary, small < _STARTING_TARGET_SECONDS)
                for name in names:
                    workload = self._workload(name, miniature=self._size.startswith("tiny"))
                    self._finished[name] = workload, self._run(engine, workload, quantize)
                    self._against_limit(name, *self._finished[name])

    def run_peers(self) -> None:
        for name in (name for name in _VLLM_TARGETS if name in self._finished):
            for peer in self._arguments.peers:
                self._against_peer(name, peer, *self._finished[name])

    def _workload(self, name: str, miniature: bool) -> Workload:
        return Workload.named("chat" if name == _FP8 else name, self._shape.vocabulary, miniature)

    def _run(self, engine: Engine, workload: Workload, quantize: str | None) -> Finished:
        # Random weights soon repeat themselves, and drafts would gain from that as no real job does.
        hardware = {"accelerator": "cuda", "data_parallel": 1, "speculation": False} | self._arguments.hardware
        job = {"model": {"uri": str(self._model), "quantize": quantize}, "hardware": hardware}
        return run_workload(workload, job, engine.run)

    def _against_limit(self, name: str, workload: Workload, ours: Finished) -> None:
        level, title = ours.manifest.reproducibility, f"{self._size} {name}"
        self.agreed &= ours.is_complete and level == "row"
        limit, target = limit_seconds(self._shape, workload, self._rates), TARGETS.get(self._size, {}).get(name, 0)
        limit += weight_seconds(self._shape, workload, self._rates) if name == "tail" else 0
        print(f"{title}: level {level}{'' if ours.is_complete else ', ROWS CUT SHORT'}, {ours.manifest.run.counters}")
        tokens, kind = (sum(workload.lengths), "new ") if workload.generates else (sum(map(len, workload.prompts)), "")
        summary = (
            f"{ours.seconds:.2f} s, {tokens / ours.seconds:,.0f} {kind}tokens/s, "
            f"{limit / ours.seconds:.0%} of the limit of {limit:.2f} s{f' (target {target:.0%})' if target else ''}"
        )
        verdict(title, summary, limit / ours.seconds >= target)

    def _against_peer(self, name: str, peer: str, workload: Workload, ours: Finished) -> None:
        title, patience = f"{self._size} {name} against {peer}", self._arguments.patience
        work = Work(
            str(self._model), workload.prompts, workload.lengths[:: workload.n], None, workload.n, workload.temperature,
            top_p=1.0, settings={"gpu": True}, patience=patience * ours.seconds,
        )  # fmt: skip
        python = self._arguments.vllm_python if peer == "vllm" else sys.executable
        try:
            theirs = measure_peer(_PEERS[peer], asdict(work), python)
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
            alike = sum(our == their[0] for our, their in zip(ours.first_tokens, tokens, strict=True)) / len(tokens)
            self.agreed, summary = self.agreed and alike >= 0.5, f"{summary}; {alike:.0%} of first tokens are equal"
        verdict(title, summary, ratio >= (_VLLM_TARGETS[name] if peer == "vllm" else 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SHAPES), default=["0.6b", "bert"])
    parser.add_argument("--workloads", nargs="+", choices=[*NAMES, _FP8], default=[*NAMES, _FP8])
    parser.add_argument("--peers", nargs="+", choices=[*_PEERS, "none"], help="default: those that are installed")
    parser.add_argument("--vllm-python", default=sys.executable, help="where vLLM has a venv of its own")
    parser.add_argument("--patience", type=float, default=3.0, help="stop a peer at this multiple of rowmill's time")
    parser.add_argument("--hardware", type=json.loads, default={}, help="rowmill's settings, as a JSON object")
    arguments = parser.parse_args()
    has_vllm = arguments.vllm_python != sys.executable or find_spec("vllm")
    installed = [peer for peer in _PEERS if peer != "vllm" or has_vllm]
    arguments.peers = [peer for peer in arguments.peers or installed if peer != "none"]
    os.environ["HF_HUB_OFFLINE"] = "1"
    logger.remove()
    logger.add(sys.stderr, level="WARNING")
    rates = Rates(**measure([sys.executable, "-m", "benchmarks.gpu.limit"]).report)
    if rates.device == "no GPU" and not all(size.startswith("tiny") for size in arguments.sizes):
        sys.exit("torch finds no GPU. To try the benchmark itself: TRITON_INTERPRET=1 make bench-gpu SIZE=tiny")
    print(f"{rates.device}: {rates.flops / 1e12:.0f} TFLOP/s, {rates.bytes_per_second / 1e12:.2f} TB/s\n", flush=True)
    benchmarks = [Benchmark(size, arguments, rates) for size in arguments.sizes]
    # rowmill has all its runs first, so that a deadline costs only the peers theirs.
    for benchmark in benchmarks:
        benchmark.run_rowmill()
    for benchmark in benchmarks:
        benchmark.run_peers()
    sys.exit(0 if all(benchmark.agreed for benchmark in benchmarks) else 1)


if __name__ == "__main__":
    main()
