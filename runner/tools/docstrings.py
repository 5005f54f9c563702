"""Reads a docstring in Google's style, with the same result as transformers."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

_ENTRY = re.compile(r"([ \t]*)(\w+)(?:[ \t]*\([^()]*\))?:(.*)")
_CHOICES = re.compile(r"\(choices:\s*(.*?)\)$", re.IGNORECASE)


class Docstring(NamedTuple):
    description: str
    # By argument: the keys that its entry adds to its schema, which are `description` and perhaps `enum`.
    arguments: dict[str, dict[str, Any]]
    returns: str | None


def read_docstring(text: str) -> Docstring:
    """`text` is without the indentation of its source."""
    text = text.strip()
    entries = _entries(_section(text, "Args:", "Returns:|Raises:") or "")
    returns = _section(text, "Returns:", "Raises:")
    return Docstring(
        re.split("Args:|Returns:|Raises:", text)[0].strip(),
        {name: _notes(entry) for name, entry in entries.items()},
        returns and returns.strip(),
    )


def _section(text: str, heading: str, following: str) -> str | None:
    start = re.search(rf"^[ \t]*{heading}\n", text, re.MULTILINE)
    return re.split(following, text[start.end() :])[0] if start else None


def _entries(section: str) -> dict[str, str]:
    """A line goes on with the entry before it if it is indented further, or does not start with `name:`."""
    entries: list[tuple[str, str, list[str]]] = []
    for line in section.split("\n"):
        entry = _ENTRY.match(line)
        if entry and not (entries and line.startswith((f"{entries[-1][0]} ", f"{entries[-1][0]}\t"))):
            entries.append((entry[1], entry[2], [entry[3]]))
        elif entries:
            entries[-1][2].append(line)
    return {name: " ".join(filter(None, map(str.strip, lines))) for _, name, lines in entries}


def _notes(entry: str) -> dict[str, Any]:
    if listed := _CHOICES.search(entry):
        with suppress(ValueError):  # Then it is prose.
            if isinstance(choices := json.loads(listed[1]), list):
                values = [choice.strip() if isinstance(choice, str) else choice for choice in choices]
                return {"enum": values, "description": entry[: listed.start()].strip()}
    return {"description": entry}
