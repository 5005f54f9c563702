"""The JAX back end: warm speed against transformers' `generate`, and the memory that loading takes."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.contestants import PEERS
from benchmarks.harness import measure, measure_rowmill, spread, verdict
from benchmarks.workloads import MODEL, Workload, workloads

_TARGET_RATIOS = {"chat": 1.0, "fewshot": 3.0}
_TARGET_LOADING = 1.3


def speed(name: str, workload: Workload, repeats: int) -> bool:
    """Warm means that the compilation cache is filled. Reading it is part of the time."""
    job = workload.job | {"hardware": {"backend": "jax"}}
    print(f"{name}: first run {measure_rowmill(workload.rows, job).seconds:.1f} s", flush=True)
    ratios, agreed = [], True
    for _ in range(repeats):
        ours, theirs = measure_rowmill(workload.rows, job), PEERS["generate"].run(workload, {"rows": 32})
        agreed &= ours.table["out_token_ids"].to_pylist() == theirs.report["tokens"]
        ratios.append(theirs.seconds / ours.seconds)
        print(f"{name}: rowmill {ours.seconds:.1f} s, transformers {theirs.seconds:.1f} s", flush=True)
    summary = f"{spread(ratios)}; tokens {'equal' if agreed else 'DIFFER'}"
    return verdict(name, summary, median(ratios) >= _TARGET_RATIOS[name], agreed)


def load_here(model: str, shards: int) -> None:
    """Prints the peak of resident memory while loading, above that of the idle process. Needs Linux."""
    import jax
    import pyarrow as pa
    from jax.sharding import Mesh

    from rowmill.backends.jax.backend import device_grid, open_model_runner
    from rowmill.runner.execute import executor_of
    from rowmill.runner.plan.binding import bind
    from rowmill.runner.plan.model import ResolvedModel
    from rowmill.schemas import Job

    def status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])

    hardware = {"backend": "jax", "accelerator": "cpu", "tensor_parallel": shards}
    job = Job(input={"uri": "-"}, model={"uri": model}, output={"uri": "-"}, hardware=hardware)
    setup = ResolvedModel(bind(job, pa.schema([]), has_rows=False), executor_of(job), None)
    files, mesh = setup.sources.fetch(tensors=True), Mesh(device_grid(setup.execution)[0], ("model",))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    idle = status("VmRSS")
    model_runner = open_model_runner(files, setup.facts, setup.execution, mesh, Counter())
    weights = {id(leaf): leaf.nbytes for leaf in jax.tree.leaves((model_runner.outside, model_runner.layers))}
    print(json.dumps({"peak": status("VmHWM") - idle, "weights": sum(weights.values())}))


def loading(model: str, shards: int) -> bool:
    found = measure([sys.executable, "-m", "benchmarks.jax_backend", "--load", model, str(shards)]).report
    ratio = found["peak"] / found["weights"]
    return verdict(f"loading {model} on {shards}", f"{ratio:.2f}x the weights", ratio <= _TARGET_LOADING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl; else made-up prompts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        return load_here(arguments.load[0], int(arguments.load[1]))
    results = [loading(MODEL, 1), loading("openai-community/gpt2", 4), loading("EleutherAI/pythia-70m", 2)]
    results += [speed(name, workloads(arguments.gsm8k)[name], arguments.repeats) for name in _TARGET_RATIOS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
