"""Tests and times rowmill on this machine's GPU, and writes a report. It installs nothing and needs no network.

Each stage has a deadline and a log, which is written as it goes. A stage that fails or runs out of time does not stop
the others. The exit status is 0 if all passed.
"""

import argparse
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_KIT = Path(__file__).resolve().parent
# A stage that is interrupted has so long to print what it has.
_GRACE_SECONDS = 5
_FIRST_TESTS = ("test_kernels.py", "test_same_bits.py")


class Stage(NamedTuple):
    seconds: float
    # Python's arguments, and what follows them on a GPU and in a rehearsal.
    command: list[str]
    on_gpu: list[str]
    rehearsed: list[str]


def stages() -> dict[str, Stage]:
    # Compiling for absent GPUs and cutting tiles need none.
    others = {path.name for path in _KIT.glob("tests/gpu/test_*.py")} - {"test_compiling.py", "test_tiling.py"}
    files = [f"tests/gpu/{name}" for name in (*_FIRST_TESTS, *sorted(others.difference(_FIRST_TESTS)))]
    # Most of the tests' time goes into compiling, so several processes share the GPU.
    processes = str(min(12, len(os.sched_getaffinity(0))))
    pytest = [
        "-m",
        "pytest",
        "-v",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-n",
        processes,
        "--maxschedchunk=1",
        *files,
    ]
    tiny = ["--sizes", "tiny", "tiny-bert"]
    return {
        "doctor": Stage(180, ["-m", "rowmill.runner.cli", "doctor", "--verbose"], [], []),
        "bits": Stage(240, ["-m", "benchmarks.gpu.real_size"], [], tiny),
        "kernels": Stage(180, ["-m", "benchmarks.gpu.kernels"], [], tiny[:2]),
        "tests": Stage(900, pytest, [], []),
        "benchmark": Stage(900, ["-m", "benchmarks.gpu"], ["--sizes", "0.6b", "bert", "8b"], tiny),
    }


def unpack_wheels() -> Path:
    """Returns the folder to import them from. A wheel is a zip file of just that."""
    python, processor, _ = (_KIT / "built.txt").read_text().split()
    if (own := (".".join(platform.python_version_tuple()[:2]), platform.machine())) != (python, processor):
        sys.exit(
            f"This kit is for Python {python} on {processor}, and this is Python {own[0]} on {own[1]}. "
            f'Build it with: make gpu-kit ARGS="--python {own[0]} --processor {own[1]}"'
        )
    if not (site := _KIT / "site").exists():
        for wheel in _KIT.glob("wheels/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(_KIT / "unpacking")
        (_KIT / "unpacking").rename(site)
    return site


def run_stage(command: list[str], seconds: float, log: Path, environment: dict[str, str]) -> dict[str, Any]:
    """Runs a command until it ends or its time is up, and copies its output to the log and to ours."""
    started = time.monotonic()
    process = subprocess.Popen(
        command, cwd=_KIT, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        start_new_session=True,
    )  # fmt: skip

    def copy_output() -> None:
        with log.open("wb", buffering=0) as file:
            for line in process.stdout or ():
                file.write(line)
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()

    (copying := threading.Thread(target=copy_output, daemon=True)).start()
    try:
        result = "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        result = "out of time"
    finally:
        # Whatever it leaves running would hold on to the GPU.
        for number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE_SECONDS)
    copying.join(_GRACE_SECONDS)
    return {"result": result, "seconds": round(time.monotonic() - started, 1)}


def main() -> None:
    known = stages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=list(known), default=list(known))
    parser.add_argument("--report", type=Path, default=Path("rowmill-gpu-report"), help="the folder to write")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="a deadline for all stages together")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: tiny models in Triton's interpreter")
    for name in known:
        parser.add_argument(f"--{name}", default="", metavar="ARGUMENTS", help="further arguments of that stage")
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.seconds
    paths = os.pathsep.join(filter(None, [str(unpack_wheels()), str(_KIT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"TRITON_INTERPRET": "1"} if arguments.rehearse else {"ROWMILL_TEST_GPU": "1"}
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not arguments.rehearse and subprocess.run(has_gpu, env=environment).returncode:
        sys.exit("This Python has no torch that finds a GPU. Run the kit with one that has, or add --rehearse.")
    arguments.report.mkdir(parents=True, exist_ok=True)
    summary: dict[str, Any] = {"kit": (_KIT / "built.txt").read_text().strip(), "rehearsal": arguments.rehearse}
    results = summary["stages"] = {name: {"result": "not run"} for name in arguments.stages}
    for name in arguments.stages:
        stage = known[name]
        own = [*(stage.rehearsed if arguments.rehearse else stage.on_gpu), *shlex.split(getattr(arguments, name))]
        # The interpreter is slow.
        if (seconds := min(stage.seconds * (5 if arguments.rehearse else 1), end - time.monotonic())) > 0:
            print(f"== {name}, for up to {seconds:.0f} s", flush=True)
            log = arguments.report / f"{name}.log"
            results[name] = run_stage([sys.executable, *stage.command, *own], seconds, log, environment)
        (arguments.report / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    for name, found in results.items():
        print(f"{name:<10}{found['result']}" + (f" after {found['seconds']:.0f} s" if "seconds" in found else ""))
    print(f"The report is in {arguments.report}.")
    sys.exit(0 if all(found["result"] == "passed" for found in results.values()) else 1)


if __name__ == "__main__":
    main()
