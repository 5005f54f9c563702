"""Recordings made with espeak-ng, one of them long, against transformers' pipeline; and a job that is killed."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow.parquet as pq

from benchmarks.harness import measure, measure_peer, measure_rowmill, spread, verdict, write_job

_FOLDER = Path(__file__).parents[1] / "build" / "recordings"
_PHRASES = (
    ("The miller", "My neighbour", "A young doctor", "Our teacher", "The captain", "Her brother", "An old farmer"),
    ("carried", "painted", "found", "sold", "repaired", "borrowed", "counted", "ordered"),
    ("the wooden boxes", "a yellow bicycle", "some heavy books", "the kitchen chairs", "a basket of apples"),
    ("near the river", "at the market", "behind the station", "in the garden", "outside the library"),
    ("on Tuesday morning.", "before the rain began.", "late last night.", "after dinner.", "during the winter."),
)
_WORDS_PER_MINUTE = 150


def speak(path: Path, generator: random.Random, seconds: float) -> dict[str, str]:
    """Write a recording of made-up sentences that lasts at least so long. Returns its row."""
    sentences: list[str] = []
    length = 0.0
    while length < seconds:
        sentences += [" ".join(map(generator.choice, _PHRASES)) for _ in range(1 + int(seconds - length) // 8)]
        subprocess.run(
            ["espeak-ng", "-v", "en-us", "-s", str(_WORDS_PER_MINUTE), "-w", path, " ".join(sentences)], check=True
        )
        with wave.open(str(path)) as file:
            length = file.getnframes() / file.getframerate()
    return {"audio": str(path), "transcript": " ".join(sentences)}


def resumes(rows: list[dict[str, str]], job: dict[str, Any], texts: list[str]) -> bool:
    """Kill a job once it has written a part, and run it again."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*write_job(scratch, rows, job), "--json", "output.rows_per_part=16", "hardware.accelerator=cpu"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(Path(scratch, "out/data").glob("*.parquet")):
                time.sleep(0.1)
            process.kill()
        reused = measure(command).report["rows_reused"]
        equal = pq.read_table(f"{scratch}/out/data")["out_text"].to_pylist() == texts
    return verdict("killed", f"{reused} of {len(rows)} rows reused", agrees=equal and 0 < reused < len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--recordings", type=int, default=50)
    parser.add_argument("--minutes", type=float, default=10, help="the length of the last recording")
    parser.add_argument("--language", default="auto")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 8, 16])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--no-kill", action="store_true", help="leave out the job that is killed")
    arguments, generator, ratios = parser.parse_args(), random.Random(0), []
    if not shutil.which("espeak-ng"):
        sys.exit("espeak-ng makes the recordings. Install it, as with: apt-get install espeak-ng")
    _FOLDER.mkdir(parents=True, exist_ok=True)
    lengths = [*(generator.uniform(2, 22) for _ in range(arguments.recordings - 1)), 60 * arguments.minutes]
    rows = [speak(_FOLDER / f"{index:03}.wav", generator, seconds) for index, seconds in enumerate(lengths)]
    task = {"kind": "transcribe", "language": arguments.language, "audio_roots": [str(_FOLDER)]}
    job = {"model": {"uri": arguments.model}, "task": task, "metrics": [{"kind": "wer", "target": "transcript"}]}
    work = {name: getattr(arguments, name) for name in ("model", "language", "batch_sizes")}
    for _ in range(arguments.repeats):
        ours = measure_rowmill(rows, job)
        minutes, wer = sum(ours.table["out_seconds"].to_pylist()) / 60, ours.report["metrics"][0]["value"]
        print(
            f"rowmill {ours.seconds:.0f} s, {ours.peak_bytes / 1e9:.1f} GB; {minutes:.1f} minutes, wer {wer:.3f}",
            flush=True,
        )
        theirs = measure_peer("transcribe", work | {"paths": [row["audio"] for row in rows]})
        ratios.append(theirs.seconds / ours.seconds)
        print(f"transformers {theirs.seconds:.0f} s at {theirs.report['batch_size']}, {theirs.peak_bytes / 1e9:.1f} GB")
        print(f"seconds by batch size, on the first files: {json.dumps(theirs.report['tried'])}")
    texts = ours.table["out_text"].to_pylist()
    equal = sum(a == b for a, b in zip(texts, theirs.report["texts"], strict=True))
    agrees = verdict(
        "transcribe", f"{spread(ratios)}; {equal} of {len(rows)} texts equal", median(ratios) >= 1, equal == len(rows)
    )
    sys.exit(0 if (arguments.no_kill or resumes(rows, job, texts)) and agrees else 1)


if __name__ == "__main__":
    main()
