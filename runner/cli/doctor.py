"""`rowmill doctor`: what this machine has to compute on, and whether the CUDA kernels work on it."""

import platform
from dataclasses import asdict
from typing import Any

from rowmill.backends.devices import find_machine, interprets_cuda
from rowmill.backends.torch.configure import cuda_unsupported_reason
from rowmill.backends.torch.verdicts import TYPICAL, cuda_verdict


def examine() -> dict[str, Any]:
    """What `rowmill doctor --json` prints. The CUDA self-test runs afresh, whatever is remembered of it."""
    host, machine = find_machine("cpu"), find_machine("cuda" if interprets_cuda() else "auto")
    tests = {dtype: asdict(cuda_verdict(machine, TYPICAL, dtype, afresh=True)) for dtype in machine.kernel_dtypes}
    unsupported_reason = (
        cuda_unsupported_reason(machine, "bfloat16") if machine.accelerator == "cuda" else "torch finds no CUDA device"
    )
    return {
        "host": {"processor": host.processor, "cores": host.cores, "memory_bytes": host.memory},
        "accelerator": {"kind": machine.accelerator, "name": machine.processor, "devices": machine.devices}
        | {"memory_bytes": machine.memory},
        "versions": {"python": platform.python_version()} | machine.environment(None).versions,
        "kernels": machine.environment("cuda" if tests else "cpu").kernels,
        "self_tests": tests,
        "not_tested": None if tests else unsupported_reason,
        "ok": all(test["level"] == "row" for test in tests.values()),
    }


def describe_examination(report: dict[str, Any]) -> str:
    host, accelerator = report["host"], report["accelerator"]
    lines = [f"cpu       {host['processor']}, {host['cores']} cores, {host['memory_bytes'] / 2**30:.0f} GiB"]
    if accelerator["kind"] != "cpu":
        memory = f"{accelerator['memory_bytes'] / 2**30:.0f} GiB each"
        lines.append(f"{accelerator['kind']:<10}{accelerator['devices']} x {accelerator['name']}, {memory}")
    lines.append("versions  " + ", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    lines.append(f"kernels   {report['kernels']}")
    for dtype, test in report["self_tests"].items():
        if test["level"] is None:
            lines.append(
                f"self-test {dtype}: FAILED, so jobs run left-padded: {test['problem']}. --verbose shows more."
            )
        else:
            cause = f", since {test['problem']}" if test["problem"] else ""
            lines.append(f"self-test {dtype}: right values, level `{test['level']}`{cause} ({test['seconds']:.1f} s)")
    if report["not_tested"]:
        lines.append(f"self-test none: {report['not_tested']}")
    return "\n".join(lines)
