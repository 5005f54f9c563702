"""The grader for mathematical answers. It talks to `maths_worker.py`, which runs in a subprocess."""

import json
import select
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

from rowmill.runner.metrics.base import Samples, Term
from rowmill.runner.metrics.matching import ExactMatch
from rowmill.runner.metrics.targets import as_text, marked_answer
from rowmill.schemas.errors import RunError

# A backstop behind math-verify's limit of 5 seconds for each of its steps.
MAX_SECONDS = 20.0


class MathMatch(ExactMatch):
    """The share of samples whose answer math-verify finds equal to a target. A reply that takes too long is wrong."""

    _process: "subprocess.Popen[str] | None" = None

    def answer(self, sample: dict[str, Any]) -> str | None:
        return self._judge([], sample)[0]

    def match(self, samples: Samples) -> Term:
        texts = [as_text(target) for target in self.targets(samples)]
        extracted = (self.extract(text, self.target_pattern) if self.metric.target_regex else text for text in texts)
        if not (targets := [_final_answer(text, is_target=True) for text in extracted if text]):
            return self.without_target(samples, bool(texts))
        verdicts = [self._judge(targets, sample)[1] for sample in samples]
        if None in verdicts:
            self.refuse(f"{targets[0]!r:.60} is not mathematics. Correct it, or extract the answer with target_regex")
        return sum(map(bool, verdicts)) / len(samples), 1.0

    def _judge(self, targets: list[str], sample: dict[str, Any]) -> tuple[str | None, bool | None]:
        """The sample's answer, and whether it is right: None if no target can be parsed."""
        if not (reply := super().answer(sample)):
            return None, False
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        print(json.dumps([targets, _final_answer(reply), bool(self.metric.regex)]), file=process.stdin, flush=True)
        if select.select([process.stdout], [], [], MAX_SECONDS)[0] and (line := process.stdout.readline()):
            return tuple(json.loads(line))
        _stop(process)
        self._process = None
        return None, False

    def _start(self) -> "subprocess.Popen[str]":
        command, pipe = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _stop, process)
        if not (process.stdout and process.stdout.readline()):
            raise RunError("metrics: math_match could not start math-verify. Install it, and run the job again.")
        return process


def _final_answer(text: str, is_target: bool = False) -> str:
    """What follows `####`, unless an answer is boxed. In a reply that must be a number, as the rest are headings."""
    marked = None if "\\boxed" in text else marked_answer(text, numbers_only=not is_target)
    return text if marked is None else as_text(marked)


def _stop(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()
