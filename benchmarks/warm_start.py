"""From the command to its first token, against importing torch and transformers and loading the model.

Also the same job with no compiled kernels, as on a machine's first run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.harness import verdict, write_job
from benchmarks.workloads import MODEL

_TARGET_SECONDS, _TARGET_COLD = 2.0, 3.0
_LOAD = f"""
import torch, transformers
transformers.AutoTokenizer.from_pretrained({MODEL!r})
transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
print(flush=True)
"""


def seconds_to_first_line(command: list[str], **variables: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | variables
    ) as process:
        assert process.stdout is not None
        process.stdout.readline()
        seconds = time.perf_counter() - started
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return seconds


def one_token(cold: bool = False) -> float:
    """A whole job of one token, so the writing of its output counts too."""
    with tempfile.TemporaryDirectory() as scratch:
        job = {"model": {"uri": MODEL}, "sampling": {"max_new_tokens": 1}}
        variables = {"NUMBA_CACHE_DIR": f"{scratch}/kernels"} if cold else {}
        return seconds_to_first_line(write_job(scratch, [{"prompt": "Hello"}], job), **variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    # The first pair fills the caches.
    _, *pairs = [(one_token(), seconds_to_first_line([sys.executable, "-c", _LOAD])) for _ in range(repeats + 1)]
    ours, theirs = (median(each) for each in zip(*pairs, strict=True))
    gaps = [our - their for our, their in pairs]
    summary = f"{ours:.1f} s against {theirs:.1f} s: {median(gaps):.1f} s more ({min(gaps):.1f} to {max(gaps):.1f})"
    verdict("warm start", summary, median(gaps) <= _TARGET_SECONDS)
    pairs = [(one_token(cold=True), one_token()) for _ in range(repeats)]
    ratios = [cold / warm for cold, warm in pairs]
    cold, warm = (median(each) for each in zip(*pairs, strict=True))
    summary = f"{cold:.1f} s against {warm:.1f} s: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    verdict("first job", summary, median(ratios) < _TARGET_COLD)


if __name__ == "__main__":
    main()
