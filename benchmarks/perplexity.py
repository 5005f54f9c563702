"""What `model.quantize: int8` costs in perplexity, on WikiText-2."""

import argparse
import sys
from pathlib import Path

from benchmarks.harness import measure_rowmill, verdict

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_MOST_RATIO, _CHARACTERS = 1.03, 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="wiki.test.raw")
    parser.add_argument("--passages", type=int, default=16, help=f"of {_CHARACTERS} characters, spread evenly over it")
    arguments, results = parser.parse_args(), []
    text = arguments.wikitext.read_text("utf-8")
    starts = (at * (len(text) - _CHARACTERS) // arguments.passages for at in range(arguments.passages))
    rows = [{"prompt": text[start : start + _CHARACTERS]} for start in starts]
    job = {"task": {"kind": "score"}, "metrics": [{"kind": "perplexity"}]}
    for model in _MODELS:
        runs = [measure_rowmill(rows, job | {"model": {"uri": model, "quantize": kind}}) for kind in (None, "int8")]
        wide, narrow = (run.report["metrics"][0]["value"] for run in runs)
        tokens = sum(runs[0].table["out_scored_tokens"].to_pylist())
        summary = f"{wide:.3f} in float32, {narrow:.3f} in int8 ({narrow / wide - 1:+.2%}) over {tokens:,} tokens"
        results.append(verdict(model, summary, agrees=narrow <= _MOST_RATIO * wide))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
