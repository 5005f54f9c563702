"""Loads models of real shapes, which makes each check its bits. It fails where a row's bits follow its batch."""

import argparse
import os
import sys

from loguru import logger

from benchmarks.gpu.jobs import run_workload
from benchmarks.gpu.models import FOLDER, SHAPES
from benchmarks.gpu.workloads import Workload
from benchmarks.harness import measure
from rowmill.runner import run_job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SHAPES), default=["0.6b", "bert"])
    sizes, checks = parser.parse_args().sizes, []
    measure([sys.executable, "-m", "benchmarks.gpu.models", *sizes])
    # The interpreter leaves the check out unless it is asked for.
    os.environ["ROWMILL_CHECK_INTERPRETED"] = "1"
    logger.add(checks.append, level="DEBUG", filter=lambda record: "the same bits" in record["message"])
    for size in sizes:
        workload = Workload.named("passages" if SHAPES[size].is_encoder else "chat", SHAPES[size].vocabulary, True)
        job = {"model": {"uri": str(FOLDER / size)}, "hardware": {"accelerator": "cuda", "data_parallel": 1}}
        manifest = run_workload(workload, job, run_job).manifest
        if manifest.reproducibility != "row" or not checks:
            sys.exit(f"{size}: the job ran at level `{manifest.reproducibility}`, and its bits were not checked")
        print(f"{size}: {checks.pop().record['message']}; {manifest.run.loading_seconds:.0f} s to start", flush=True)


if __name__ == "__main__":
    main()
