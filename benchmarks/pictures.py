"""Four questions on each picture of a folder, against transformers at its best batch size."""

import argparse
import json
import sys
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

from benchmarks.harness import measure_in_float32, measure_peer, spread, verdict

_TARGET = 2.0
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FOLDER = Path(__file__).parents[1] / "build" / "smolvlm"
_NEW_TOKENS = 16
_QUESTIONS = (
    "What is the main subject of this picture?",
    "Which colours stand out?",
    "Was it taken indoors or outdoors?",
    "Write a short caption.",
)


def model_with(longest_edge: int) -> str:
    folder = _FOLDER / str(longest_edge)
    snapshot_download(_MODEL, local_dir=folder, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": {"longest_edge": longest_edge}}))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEG files")
    parser.add_argument("--pictures", type=int, default=25)
    parser.add_argument("--longest-edge", type=int, default=2048, help="the processor's; its tiles have 512 pixels")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--repeats", type=int, default=1)
    arguments, ratios = parser.parse_args(), []
    folder, model = arguments.images.resolve(), model_with(arguments.longest_edge)
    paths = sorted(str(path) for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    rows = [{"prompt": question, "image": path} for path in paths[: arguments.pictures] for question in _QUESTIONS]
    job = {"model": {"uri": model}, "prompt": {"image_column": "image"}, "task": {"image_roots": [str(folder)]}}
    work = {"model": model, "rows": rows, "new_tokens": _NEW_TOKENS, "batch_sizes": arguments.batch_sizes}
    for _ in range(arguments.repeats):
        ours = measure_in_float32(rows, job | {"sampling": {"max_new_tokens": _NEW_TOKENS}})
        print(f"rowmill {ours.seconds:.0f} s", flush=True)
        theirs = measure_peer("pictures", work)
        ratios.append(theirs.seconds / ours.seconds)
        print(f"transformers {theirs.seconds:.0f} s at {theirs.report['batch_size']}")
    equal = sum(a == b for a, b in zip(ours.table["out_token_ids"].to_pylist(), theirs.report["tokens"], strict=True))
    summary = f"{spread(ratios)}; {equal} of {len(rows)} rows equal"
    sys.exit(0 if verdict("pictures", summary, median(ratios) >= _TARGET, equal == len(rows)) else 1)


if __name__ == "__main__":
    main()
