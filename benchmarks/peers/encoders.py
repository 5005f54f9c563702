"""transformers' pipeline or sentence-transformers at each batch size. Prints the best time with its results."""

import json
import sys
import time
from pathlib import Path


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    if work["task"] == "embed":
        from sentence_transformers import SentenceTransformer

        call = SentenceTransformer(work["model"], device="cpu").encode
    else:
        from transformers import pipeline

        call = pipeline("text-classification", work["model"], device="cpu")
    call(work["texts"][:8])
    seconds = {}
    for size in work["batch_sizes"]:
        started = time.perf_counter()
        found = call(work["texts"], batch_size=size)
        seconds[size] = time.perf_counter() - started
    best = min(seconds, key=seconds.__getitem__)
    results = found.tolist() if work["task"] == "embed" else [each["score"] for each in found]
    print(json.dumps({"inference_seconds": seconds[best], "batch_size": best, "results": results}))


if __name__ == "__main__":
    main()
