"""The grader for mathematical answers."""

import json
import select
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

from rowmill.runner.metrics.base import Term
from rowmill.runner.metrics.matching import TextGrader
from rowmill.runner.metrics.targets import as_text, marked_answer
from rowmill.runner.output.results import Samples
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric

# Beyond math-verify's own limits of 5 seconds for each step.
MAX_SECONDS = 20.0
# GSM8K's targets are whole solutions, with the answer after this.
_FINAL = "####"


class MathMatch(TextGrader):
    """A reply that cannot be compared in time is wrong, as in math-verify."""

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        self._process: subprocess.Popen[str] | None = None

    def answer(self, sample: dict[str, Any]) -> str | None:
        return self._judge([], sample)[0]

    def matched(self, samples: Samples) -> Term:
        texts = [as_text(target) for target in self.targets(samples)]
        found = (self.extract(text, self.target_pattern) if self.metric.target_regex else text for text in texts)
        if not (targets := [each.rpartition(_FINAL)[2] for each in found if each]):
            return self.without_target(samples, bool(texts))
        verdicts = [self._judge(targets, sample)[1] for sample in samples]
        if None in verdicts:
            self.refuse(f"{targets[0]!r:.60} is no mathematical answer. Mend it, or extract one with target_regex")
        return sum(map(bool, verdicts)) / len(samples), 1.0

    def _judge(self, targets: list[str], sample: dict[str, Any]) -> tuple[str | None, bool | None]:
        if not (reply := super().answer(sample)):
            return None, False
        if "\\boxed" not in reply and (marked := marked_answer(reply)) is not None:
            reply = as_text(marked)
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        print(json.dumps([targets, reply, bool(self.metric.regex)]), file=process.stdin, flush=True)
        if select.select([process.stdout], [], [], MAX_SECONDS)[0] and (line := process.stdout.readline()):
            answer, verdict = json.loads(line)
            return answer, verdict
        _end(process)
        self._process = None
        return None, False

    def _start(self) -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _end, process)
        if not (process.stdout and process.stdout.readline()):
            raise RunError("metrics: math_match could not start math-verify. Install it, and run the job again.")
        return process


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()
