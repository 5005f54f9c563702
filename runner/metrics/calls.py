"""The grader for tool calls."""

import json
import re
from typing import Any

from rowmill.backends.model.calls.formats import ARGUMENT_KEYS, HERMES, NAME_KEYS, Pythonic
from rowmill.runner.metrics.base import Grader, Samples, Term
from rowmill.runner.metrics.targets import UnclearTarget, collection_in, same_value
from rowmill.runner.prompts.messages import decoded, without_padding

# A tool's name and its arguments. In a target, None accepts any arguments.
_Call = tuple[str, Any]
_BARE_NAME = re.compile(r"[\w.\-/: ]+")
_FIX = "Write each call as {name: ..., arguments: {...}}, or as a bare name to accept any arguments"


class ToolAccuracy(Grader):
    """A sample is right if it makes the target's calls and no others, in any order. A bare name takes any arguments."""

    task, result_columns = "generate", ("tool_calls",)

    def answer(self, sample: dict[str, Any]) -> str:
        return "\n".join("{name}({arguments})".format(**call) for call in self.cell(sample, "tool_calls") or ())

    def term(self, samples: Samples) -> Term:
        if (target := self.target_cell(samples)) in (None, ""):
            return self.leave_out("no_target")
        try:
            expected = _calls_in(target)
        except UnclearTarget as error:
            self.refuse_row(samples, error)
            return self.leave_out("no_target")
        made = (self.cell(sample, "tool_calls") or [] for sample in samples if not self.has_failed(sample))
        return sum(_agree(expected, calls) for calls in made) / len(samples), 1.0


def _calls_in(target: Any) -> list[_Call]:
    """The calls in a target: a call, a list of calls, an assistant's message, or any of these as text."""
    if isinstance(target, str):
        return _calls_in_text(target) if (parsed := collection_in(target)) is None else _calls_in(parsed)
    if isinstance(target := without_padding(target), list):
        return [call for item in target for call in _calls_in(item)]
    if not isinstance(target, dict):
        raise UnclearTarget(f"not a call. {_FIX}")
    if "tool_calls" in target or target.get("role") == "assistant":
        return _calls_in(target.get("tool_calls", []))
    function = inner if isinstance(inner := decoded(target.get("function")), dict) else target
    name = next(filter(None, map(function.get, (*NAME_KEYS, "function"))), None)
    arguments = [decoded(function[key]) or {} for key in ARGUMENT_KEYS if key in function]
    other_keys = function.keys() - {*NAME_KEYS, "function", "id", "type"}
    if not isinstance(name, str) or (not isinstance(arguments[0], dict) if arguments else other_keys):
        raise UnclearTarget(f"an object with the keys {', '.join(map(str, function))[:100]}. {_FIX}")
    return [(name, without_padding(arguments[0]) if arguments else None)]


def _calls_in_text(text: str) -> list[_Call]:
    """A bare name, or calls in Python's syntax or Qwen's."""
    if _BARE_NAME.fullmatch(text):
        return [(text.strip(), None)]
    reply = HERMES.read(text, {}) if HERMES.opening in text else Pythonic("\0").read("\0" + text, {})
    if reply.unreadable:
        raise UnclearTarget(f"text that is neither a name nor a call. {_FIX}")
    return [(name, without_padding(json.loads(arguments))) for name, arguments in reply.calls]


def _agree(expected: list[_Call], calls: list[dict[str, str]]) -> bool:
    unmatched = [(call["name"], without_padding(decoded(call["arguments"])) or {}) for call in calls]
    # Bare names go last, so that none takes a call which a stricter target needs.
    for name, arguments in sorted(expected, key=lambda call: call[1] is None):
        fits = [call[0] == name and (arguments is None or same_value(arguments, call[1])) for call in unmatched]
        if not any(fits):
            return False
        del unmatched[fits.index(True)]
    return not unmatched
