"""lm-evaluation-harness on its own `hf` model and on rowmill's, over local copies of LAMBADA and GSM8K."""

import argparse
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import measure_peer, spread, verdict
from benchmarks.workloads import MODEL

_TARGET = 2.0


def lambada(file: Path) -> dict[str, Any]:
    return {
        "dataset_kwargs": {"data_files": {"test": str(file)}},
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    }


def gsm8k(folder: Path) -> dict[str, Any]:
    last_number = [{"function": "regex", "regex_pattern": r"-?\d+", "group_select": -1}, {"function": "take_first"}]
    return {
        "dataset_kwargs": {"data_files": {name: str(folder / f"{name}.jsonl") for name in ("train", "test")}},
        "output_type": "generate_until",
        "fewshot_split": "train",
        "num_fewshot": 2,
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 128},
        "filter_list": [{"name": "last", "filter": last_number}],
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [",", "(?s).*#### "]}],
    }


def contest(name: str, task: dict[str, Any], limit: int, batch_sizes: list[int], repeats: int) -> bool:
    work = {
        "pretrained": MODEL,
        "limit": limit,
        "task": task | {"task": name, "dataset_path": "json", "test_split": "test"},
    }
    ratios = []
    for _ in range(repeats):
        ours = measure_peer("lm_eval_tasks", work | {"model": "rowmill", "batch_size": 1})
        tried = {
            size: measure_peer("lm_eval_tasks", work | {"model": "hf", "batch_size": size}) for size in batch_sizes
        }
        batch_sizes = [min(tried, key=lambda size: tried[size].seconds)]
        ratios.append((theirs := tried[batch_sizes[0]]).seconds / ours.seconds)
        print(
            f"{name}: rowmill {ours.seconds:.1f} s, hf {theirs.seconds:.1f} s at batch size {batch_sizes[0]}",
            flush=True,
        )
    scores = {key: (value, theirs.report["scores"][key]) for key, value in ours.report["scores"].items()}
    equal = sum(a == b for a, b in zip(ours.report["answers"], theirs.report["answers"], strict=True))
    agree = all(abs(a - b) <= 1e-4 * abs(b) for a, b in scores.values())
    return verdict(
        name, f"{spread(ratios)}; {scores}; {equal} of {limit} answers equal", median(ratios) >= _TARGET, agree
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lambada", type=Path, required=True, help="lambada_test.jsonl")
    parser.add_argument("--gsm8k", type=Path, required=True, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    results = [
        contest("lambada", lambada(arguments.lambada.absolute()), 200, [4, 16], arguments.repeats),
        contest("gsm8k", gsm8k(arguments.gsm8k.absolute()), 16, [16, 4], arguments.repeats),
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
