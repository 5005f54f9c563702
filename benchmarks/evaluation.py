"""Scoring against lm-evaluation-harness, and XL memory against the length of a document."""

import argparse
import json
import random
import sys
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.harness import measure_in_float32, measure_peer, read_jsonl, spread, verdict
from benchmarks.workloads import MODEL, made_up

_GPT2 = "openai-community/gpt2"
_TARGET_RATIO, _TOLERANCE, _XL_TARGET = 5.0, 1e-3, 11.0


def against_lm_eval(
    name: str, rows: list[dict[str, Any]], job: dict[str, Any], requests: list[Any], repeats: int, target: float = 0
) -> bool:
    ratios, gaps = [], np.zeros(0)
    for _ in range(repeats):
        ours = measure_in_float32(rows, job)
        work = {"model": job["model"]["uri"], "requests": requests, "batch_size": 1 if len(requests[0]) == 1 else 4}
        theirs = measure_peer("evaluation", work)
        found = ours.table["out_choice_logprobs" if job["task"]["kind"] == "choose" else "out_logprob"].to_pylist()
        gaps = np.abs(np.ravel(found) - theirs.report["logprobs"])
        ratios.append(theirs.seconds / ours.seconds)
        print(f"{name}: rowmill {ours.seconds:.1f} s, lm-eval {theirs.seconds:.1f} s", flush=True)
    summary = (
        f"{spread(ratios)}; {sum(gaps <= _TOLERANCE)} of {len(gaps)} within {_TOLERANCE}, at most {gaps.max():.2g}"
    )
    return verdict(name, summary, median(ratios) >= target, gaps.max() <= _TOLERANCE)


def choices(name: str, count: int, repeats: int) -> bool:
    """`letters` scores A to D after the listed options, as MMLU does; `texts` scores the options, as ARC does."""
    generator = random.Random(0)

    def question() -> tuple[str, list[str]]:
        row = made_up(generator, 2)
        options = [f"{int(row['answer'].split()[-1]) + offset} of them" for offset in (0, 1, -2, 10)]
        listed = "".join(f"{letter}. {option}\n" for letter, option in zip("ABCD", options, strict=True))
        if name == "letters":
            return f"Question: {row['question']}\n{listed}Answer:", list("ABCD")
        return f"Question: {row['question']}\nAnswer:", options

    prefix = "".join(f"{text} {options[0]}\n\n" for text, options in (question() for _ in range(5)))
    rows = [{"prompt": prefix + text, "options": options} for text, options in (question() for _ in range(count))]
    job = {"model": {"uri": MODEL}, "task": {"kind": "choose", "choices_column": "options"}}
    requests = [(row["prompt"], f" {option}") for row in rows for option in row["options"]]
    return against_lm_eval(name, rows, job, requests, repeats, _TARGET_RATIO)


def last_words(lambada: Path) -> bool:
    pairs = [row["text"].rpartition(" ") for row in read_jsonl(lambada)[:300]]
    rows = [{"prompt": context, "word": word} for context, _, word in pairs]
    job = {"model": {"uri": _GPT2}, "task": {"kind": "score", "continuation": " {{ word }}"}}
    return against_lm_eval("pairs", rows, job, [(context, f" {word}") for context, _, word in pairs], 1)


def documents(wikitext: Path) -> bool:
    """Paragraphs, and three texts that each take two windows."""
    text = wikitext.read_text("utf-8")
    texts = text.splitlines()[:200] + [text[start : start + 6000] for start in (200_000, 300_000, 400_000)]
    job = {"model": {"uri": _GPT2}, "task": {"kind": "score"}}
    return against_lm_eval("documents", [{"prompt": each} for each in texts], job, list(zip(texts)), 1)


def xl_scaling(repeats: int) -> bool:
    job = {
        "prompt": {"tokens_column": "ids"},
        "model": {"uri": "EleutherAI/pythia-70m"},
        "task": {"kind": "score"},
        "xl_memory": {"segment_length": 128, "memory_length": 256, "sinks": 4},
    }
    ids = random.Random(0).choices(range(1, 50_000), k=40_000)
    runs = [[measure_in_float32([{"ids": ids[:length]}], job) for length in (4_000, 40_000)] for _ in range(repeats)]
    ratios = [long.seconds / short.seconds for short, long in runs]
    blocks = [run.report["counters"]["peak_live_blocks"] for run in runs[0]]
    summary = f"ten times the document takes {spread(ratios)} the time; live blocks {json.dumps(blocks)}"
    return verdict("xl", summary, median(ratios) <= _XL_TARGET and blocks[1] <= blocks[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lambada", type=Path, help="lambada_test.jsonl, to compare pairs")
    parser.add_argument("--wikitext", type=Path, help="wiki.test.raw, to compare whole documents")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["letters", "texts", "xl", "pairs", "documents"])
    arguments = parser.parse_args()
    contests = {
        "letters": lambda: choices("letters", 24, arguments.repeats),
        "texts": lambda: choices("texts", 12, arguments.repeats),
        "xl": lambda: xl_scaling(arguments.repeats),
        "pairs": arguments.lambada and (lambda: last_words(arguments.lambada)),
        "documents": arguments.wikitext and (lambda: documents(arguments.wikitext)),
    }
    results = [contest() for name, contest in contests.items() if contest and name in (arguments.only or contests)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
