"""Classification against transformers' pipeline, and embedding against sentence-transformers."""

import argparse
import random
import sys
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import measure_peer, measure_rowmill, spread, verdict
from benchmarks.workloads import made_up

# task -> model, result column, target
_CONTESTS = {
    "classify": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "out_score", 1.5),
    "embed": ("sentence-transformers/all-MiniLM-L6-v2", "out_embedding", 1.5),
}


def contest(task: str, texts: list[str], repeats: int) -> bool:
    """The first pair of runs finds the peer's best batch size."""
    (model, column, target), sizes, ratios = _CONTESTS[task], [4, 16, 64], []
    for _ in range(repeats):
        ours = measure_rowmill([{"prompt": text} for text in texts], {"model": {"uri": model}, "task": {"kind": task}})
        theirs = measure_peer("encoders", {"task": task, "model": model, "texts": texts, "batch_sizes": sizes})
        sizes, gap = (
            [theirs.report["batch_size"]],
            np.abs(np.array(ours.table[column].to_pylist()) - theirs.report["results"]).max(),
        )
        ratios.append(theirs.seconds / ours.seconds)
        print(f"{task}: rowmill {ours.seconds:.1f} s, peer {theirs.seconds:.1f} s at batch size {sizes[0]}", flush=True)
    return verdict(task, f"{spread(ratios)}; largest difference {gap:.1g}", median(ratios) >= target, gap < 1e-4)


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
