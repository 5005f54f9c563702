"""Classification against transformers' pipeline, and embedding against sentence-transformers."""

import argparse
import random
import sys
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import measure_in_float32, measure_peer, measure_rowmill, spread, verdict
from benchmarks.workloads import made_up

# task -> model, result column, target
_CONTESTS = {
    "classify": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "out_score", 1.5),
    "embed": ("sentence-transformers/all-MiniLM-L6-v2", "out_embedding", 1.5),
}
# Of int16 over float32.
_TARGET_GAIN = 1.4


def contest(task: str, texts: list[str], repeats: int) -> bool:
    """The first pair of runs finds the peer's best batch size."""
    (model, column, target), sizes, ratios, gains = _CONTESTS[task], [4, 16, 64], [], []
    rows, job = [{"prompt": text} for text in texts], {"model": {"uri": model}, "task": {"kind": task}}
    for _ in range(repeats):
        usual, wide = measure_rowmill(rows, job), measure_in_float32(rows, job)
        theirs = measure_peer("encoders", {"task": task, "model": model, "texts": texts, "batch_sizes": sizes})
        sizes = [theirs.report["batch_size"]]
        gaps = [
            np.abs(np.array(run.table[column].to_pylist()) - theirs.report["results"]).max() for run in (usual, wide)
        ]
        ratios.append(theirs.seconds / usual.seconds)
        gains.append(wide.seconds / usual.seconds)
        print(
            f"{task}: rowmill {usual.seconds:.1f} s, peer {theirs.seconds:.1f} s at batch size {sizes[0]}", flush=True
        )
    summary = f"{spread(ratios)} the peer, {spread(gains)} float32; "
    summary += f"largest difference {gaps[0]:.1g}, {gaps[1]:.1g} in float32"
    return verdict(
        task, summary, median(ratios) >= target and median(gains) >= _TARGET_GAIN, gaps[0] < 1e-2 and gaps[1] < 1e-4
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", type=Path, help="SST-2's dev.tsv; else made-up texts")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, generator = parser.parse_args(), random.Random(0)
    if arguments.sst2:
        texts = [max(line.split("\t"), key=len) for line in arguments.sst2.read_text().splitlines()[1:]]
    else:
        texts = [made_up(generator, generator.randint(0, 3))["question"] for _ in range(arguments.rows)]
    results = [contest(task, texts[: arguments.rows], arguments.repeats) for task in _CONTESTS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
