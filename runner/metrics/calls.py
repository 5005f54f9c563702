"""The grader for tool calls."""

from typing import Any

from rowmill.runner.metrics.base import Grader, Term
from rowmill.runner.output.results import Samples
from rowmill.runner.prompts.messages import decoded


class ToolAccuracy(Grader):
    """A sample is right if it makes the target's calls and no others, in any order. A bare name takes any arguments."""

    tasks = ("generate",)

    def results(self) -> tuple[str, ...]:
        return ("tool_calls",)

    def answer(self, sample: dict[str, Any]) -> str:
        return "\n".join("{name}({arguments})".format(**call) for call in sample[f"{self.prefix}tool_calls"] or ())

    def term(self, samples: Samples) -> Term:
        if (target := decoded(samples[0][self.metric.target or ""])) in (None, ""):
            return self.leave_out("no_target")
        wanted = [_call(each) for each in (target if isinstance(target, list) else [target])]
        made = (sample[f"{self.prefix}tool_calls"] for sample in samples if not self.has_failed(sample))
        return sum(_agree(wanted, list(map(_call, own or ()))) for own in made) / len(samples), 1.0


def _call(given: Any) -> tuple[Any, Any]:
    if not isinstance(given := decoded(given), dict):
        return given, None
    function = given.get("function") or given
    arguments = decoded(function.get("arguments"))
    return function.get("name"), arguments if arguments is None else _without_nulls(arguments)


def _without_nulls(value: Any) -> Any:
    """In a table, each object has the keys of all the others as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _agree(wanted: list[tuple[Any, Any]], made: list[tuple[Any, Any]]) -> bool:
    for name, arguments in sorted(wanted, key=lambda call: call[1] is None):
        if not (same := [call for call in made if call[0] == name and arguments in (None, call[1])]):
            return False
        made.remove(same[0])
    return not made
