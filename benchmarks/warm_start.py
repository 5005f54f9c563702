"""From the command to its first token, against importing torch and transformers and loading the model."""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.harness import verdict, write_job
from benchmarks.workloads import MODEL

_TARGET_SECONDS = 2.0
_LOAD = f"""
import torch, transformers
transformers.AutoTokenizer.from_pretrained({MODEL!r})
transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
print(flush=True)
"""


def seconds_to_first_line(command: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        process.stdout.readline()
        seconds = time.perf_counter() - started
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return seconds


def one_token() -> float:
    """A whole job of one token, so the writing of its output counts too."""
    with tempfile.TemporaryDirectory() as scratch:
        job = {"model": {"uri": MODEL}, "sampling": {"max_new_tokens": 1}}
        return seconds_to_first_line(write_job(scratch, [{"prompt": "Hello"}], job))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    # The first pair fills the caches.
    _, *pairs = [(one_token(), seconds_to_first_line([sys.executable, "-c", _LOAD])) for _ in range(repeats + 1)]
    ours, theirs = (median(each) for each in zip(*pairs, strict=True))
    gaps = [our - their for our, their in pairs]
    summary = f"{ours:.1f} s against {theirs:.1f} s: {median(gaps):.1f} s more ({min(gaps):.1f} to {max(gaps):.1f})"
    sys.exit(0 if verdict("warm start", summary, median(gaps) <= _TARGET_SECONDS) else 1)


if __name__ == "__main__":
    main()
