"""Writes docs/job.md's tables from the schema. A test checks that the page is current; `make docs` renews it."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import to_jsonable_python

from rowmill.schemas import Job
from rowmill.schemas.explain import sections_in
from rowmill.schemas.fields import Section

PAGE = Path(__file__).parents[1] / "docs/job.md"
MARK = "<!-- `make docs` writes the rest of this page from the schema. -->\n"


def settings(section: type[Section], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each key with its default and its description."""
    for name, field in section.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if isinstance(default, Section) else f"`{json.dumps(to_jsonable_python(default))}`"
        yield prefix + name, "required" if field.is_required() else shown, " ".join((field.description or "").split())
        for inner in sections_in(field.annotation):
            yield from settings(inner, f"{prefix}{name}.")


def reference() -> str:
    lines = []
    rows = list(dict.fromkeys(settings(Job)))
    for key, default, description in rows:
        if "." in key:
            lines.append(f"| `{key.partition('.')[2]}` | {default} | {description.replace('|', chr(92) + '|')} |")
            continue
        lines += ["", f"## `{key}`", "", description]
        if any(other.startswith(f"{key}.") for other, _, _ in rows):
            lines += ["", "| key | default | meaning |", "|---|---|---|"]
    return "\n".join(lines) + "\n"


def current_page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + reference()


if __name__ == "__main__":
    PAGE.write_text(current_page())
