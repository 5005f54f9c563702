"""What the host spends on the GPU workloads: whole jobs on a GPU that takes no time. It needs none.

The host works beside the GPU, so a job is as slow as the slower of the two. This gives the host's side.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.gpu.jobs import run_workload
from benchmarks.gpu.limit import H100, TARGETS, limit_seconds
from benchmarks.gpu.models import SHAPES, write_model
from benchmarks.gpu.workloads import Workload
from benchmarks.harness import measure, verdict

_SIZE = "0.6b"
# What the host does follows the heads, the vocabulary and the tokens in the cache, and no other size.
_THIN = SHAPES[_SIZE]._replace(width=16, mlp_width=16, layers=1, head_size=2, dtype="float16")
_THIN_ENCODER = SHAPES["bert"]._replace(mlp_width=16, layers=1, dtype="float16")
_NAMES = (*TARGETS[_SIZE], "passages")
# The host should leave the GPU most of the time that the target allows, and feed an encoder so many tokens a second.
_SHARE, _ENCODER_TOKENS_PER_SECOND = 1 / 3, 1e6
_CACHE_TOKENS = 72 * 2**30 // SHAPES[_SIZE].cache_bytes_per_token
_HARDWARE = {"accelerator": "cuda", "max_batch_rows": 1024, "max_batch_tokens": 8192}
_COMMAND = (
    "import sys; from rowmill.backends.torch import verdicts; from rowmill.runner import cli;"
    "from rowmill.runner.execute.local import MODULES; MODULES['replica'] = 'benchmarks.gpu.instant_worker';"
    "verdicts._run_in_subprocess = lambda *_: verdicts.Verdict('row'); sys.exit(cli.main())"
)


def host_seconds(workload: Workload, model: Path) -> float:
    hardware = _HARDWARE | {"cache_memory": _CACHE_TOKENS * _THIN.cache_bytes_per_token}
    job = {"model": {"uri": str(model)}, "hardware": hardware if workload.generates else {"accelerator": "cuda"}}
    found = run_workload(
        workload, job, lambda path: measure([sys.executable, "-c", _COMMAND, "run", str(path), "--json"])
    )
    if not found.is_complete:
        raise SystemExit("The job's rows are not those that the workload asks for.")
    return found.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # A cache of its own, so that no real job finds the verdict of a self-test that never ran.
        os.environ |= {"TRITON_INTERPRET": "1", "XDG_CACHE_HOME": scratch, "PYTHONPATH": str(Path(__file__).parents[2])}
        for name in arguments.workloads:
            shape = _THIN_ENCODER if name == "passages" else _THIN
            if not (model := Path(scratch, f"model-{shape.width}")).exists():
                write_model(shape, model)
            workload = Workload.named(name, shape.vocabulary)
            times = [host_seconds(workload, model) for _ in range(arguments.repeats)]
            summary = f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
            if shape.is_encoder:
                rate = sum(map(len, workload.prompts)) / median(times)
                verdict(name, f"{summary}, {rate:,.0f} tokens/s", rate > _ENCODER_TOKENS_PER_SECOND)
            else:
                allowed = limit_seconds(SHAPES[_SIZE], workload, H100) / TARGETS[_SIZE][name]
                summary += f", {median(times) / allowed:.0%} of the {allowed:.1f} s that the target allows {_SIZE}"
                verdict(name, f"{summary} on an H100", median(times) <= _SHARE * allowed)


if __name__ == "__main__":
    main()
