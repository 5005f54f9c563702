"""What `model.quantize: int8` costs in perplexity, on WikiText-2. After `make peers`, also OpenVINO's int8."""

import argparse
import sys
from pathlib import Path

from benchmarks.contestants import VENVS
from benchmarks.harness import measure_peer, measure_rowmill, verdict
from benchmarks.workloads import MODEL

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_MOST_RATIO, _CHARACTERS = 1.03, 2000


def on_openvino(scored: list[list[int]], weights: str) -> float:
    from transformers import AutoTokenizer

    start, venv = AutoTokenizer.from_pretrained(MODEL).bos_token_id, VENVS / "openvino"
    precision = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "u8" if weights == "int8" else "f32"}
    work = {"model": str(venv / "model" / weights), "precision": precision, "tokens": [[start, *ids] for ids in scored]}
    return measure_peer("openvino_scoring", work, str(venv / "bin" / "python")).report["perplexity"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="wiki.test.raw")
    parser.add_argument("--passages", type=int, default=16, help=f"of {_CHARACTERS} characters, spread evenly over it")
    arguments, results = parser.parse_args(), []
    text = arguments.wikitext.read_text("utf-8")
    starts = (at * (len(text) - _CHARACTERS) // arguments.passages for at in range(arguments.passages))
    rows = [{"prompt": text[start : start + _CHARACTERS]} for start in starts]
    job = {"task": {"kind": "score"}, "sampling": {"logprobs": True}, "metrics": [{"kind": "perplexity"}]}
    for model in _MODELS:
        runs = [measure_rowmill(rows, job | {"model": {"uri": model, "quantize": kind}}) for kind in (None, "int8")]
        wide, narrow = (run.report["metrics"][0]["value"] for run in runs)
        tokens = sum(runs[0].table["out_scored_tokens"].to_pylist())
        summary = f"{wide:.3f} in float32, {narrow:.3f} in int8 ({narrow / wide - 1:+.2%}) over {tokens:,} tokens"
        results.append(verdict(model, summary, agrees=narrow <= _MOST_RATIO * wide))
        if model == MODEL and (VENVS / "openvino" / "model").exists():
            scored = runs[0].table["out_token_ids"].to_pylist()
            wide, narrow = on_openvino(scored, "float32"), on_openvino(scored, "int8")
            print(f"OpenVINO: {wide:.3f} in float32, {narrow:.3f} in int8 ({narrow / wide - 1:+.2%})\n", flush=True)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
