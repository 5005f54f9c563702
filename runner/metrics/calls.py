"""The grader for tool calls."""

import json
import re
from typing import Any

from rowmill.backends.model.calls.formats import ARGUMENT_KEYS, HERMES, NAME_KEYS, Pythonic
from rowmill.runner.metrics.base import Grader, Term
from rowmill.runner.metrics.targets import UnclearTarget, collection_in, same_value
from rowmill.runner.output.results import Samples
from rowmill.runner.prompts.messages import decoded, without_padding

# A name, and its arguments or None for any.
_Call = tuple[str, Any]
_BARE_NAME = re.compile(r"[\w.\-/: ]+")
_FIX = "Write each call as {name: ..., arguments: {...}}, or as a bare name to accept any arguments"


class ToolAccuracy(Grader):
    """A sample is right if it makes the target's calls and no others, in any order. A bare name takes any arguments."""

    tasks = ("generate",)

    def results(self) -> tuple[str, ...]:
        return ("tool_calls",)

    def answer(self, sample: dict[str, Any]) -> str:
        return "\n".join("{name}({arguments})".format(**call) for call in sample[f"{self.prefix}tool_calls"] or ())

    def term(self, samples: Samples) -> Term:
        if (target := self.target_cell(samples)) in (None, ""):
            return self.leave_out("no_target")
        try:
            wanted = _calls_in(target)
        except UnclearTarget as error:
            self.refuse_row(samples, error)
            return self.leave_out("no_target")
        made = (sample[f"{self.prefix}tool_calls"] or () for sample in samples if not self.has_failed(sample))
        calls = ([(each["name"], without_padding(decoded(each["arguments"])) or {}) for each in own] for own in made)
        return sum(_agree(wanted, own) for own in calls) / len(samples), 1.0


def _calls_in(target: Any) -> list[_Call]:
    if isinstance(target, str):
        return _written_calls(target) if (found := collection_in(target)) is None else _calls_in(found)
    if isinstance(target := without_padding(target), list):
        return [call for each in target for call in _calls_in(each)]
    if not isinstance(target, dict):
        raise UnclearTarget(f"no call. {_FIX}")
    if "tool_calls" in target or target.get("role") == "assistant":
        return _calls_in(target.get("tool_calls", []))
    function = inner if isinstance(inner := decoded(target.get("function")), dict) else target
    name = next(filter(None, map(function.get, (*NAME_KEYS, "function"))), None)
    given = [decoded(function[key]) or {} for key in ARGUMENT_KEYS if key in function]
    others = function.keys() - {*NAME_KEYS, "function", "id", "type"}
    if not isinstance(name, str) or (not isinstance(given[0], dict) if given else others):
        raise UnclearTarget(f"an object with the keys {', '.join(map(str, function))[:100]}. {_FIX}")
    return [(name, without_padding(given[0]) if given else None)]


def _written_calls(text: str) -> list[_Call]:
    """A name, or calls as Python or Qwen writes them."""
    if _BARE_NAME.fullmatch(text):
        return [(text.strip(), None)]
    reply = HERMES.read(text, {}) if HERMES.opening in text else Pythonic("\0").read("\0" + text, {})
    if reply.unreadable:
        raise UnclearTarget(f"a text that is no name or call. {_FIX}")
    return [(name, without_padding(json.loads(arguments))) for name, arguments in reply.calls]


def _agree(wanted: list[_Call], made: list[_Call]) -> bool:
    for name, arguments in sorted(wanted, key=lambda call: call[1] is None):
        same = (
            at
            for at, call in enumerate(made)
            if call[0] == name and (arguments is None or same_value(arguments, call[1]))
        )
        if (place := next(same, None)) is None:
            return False
        del made[place]
    return not made
