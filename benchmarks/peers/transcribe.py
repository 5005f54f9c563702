"""transformers' speech pipeline, greedy and with timestamps, at the batch size that is fastest on the short files."""

import json
import sys
import time
from pathlib import Path

import av
import numpy as np
import torch
from transformers import pipeline


def samples_of(path: str) -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", 16000)
    with av.open(path) as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([block.to_ndarray()[0] for frame in frames for block in resampler.resample(frame)])


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    recogniser = pipeline("automatic-speech-recognition", work["model"], dtype=torch.float32, device="cpu")
    options = {"num_beams": 1} | ({} if work["language"] == "auto" else {"language": work["language"]})

    def transcribe(paths: list[str], size: int) -> tuple[float, list[str]]:
        started = time.perf_counter()
        outputs = recogniser(
            list(map(samples_of, paths)), batch_size=size, return_timestamps=True, generate_kwargs=options
        )
        return time.perf_counter() - started, [output["text"].strip() for output in outputs]

    # The long recording goes alone, which spares its neighbours being padded to its length.
    (*short, long), sizes = work["paths"], work["batch_sizes"]
    tried = {size: transcribe(short[: max(sizes)], size)[0] for size in sizes} if sizes[1:] else {sizes[0]: 0.0}
    best = min(tried, key=lambda size: tried[size])
    (short_seconds, texts), (long_seconds, last) = transcribe(short, best), transcribe([long], 1)
    report = {"inference_seconds": short_seconds + long_seconds, "batch_size": best, "tried": tried}
    print(json.dumps(report | {"texts": texts + last}))


if __name__ == "__main__":
    main()
