"""Fills in the `${...}` references of a job. OmegaConf resolves them, once their expansion is known to be bounded."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rowmill.schemas.errors import JobError
from rowmill.schemas.keys import Key, is_literal, leaves
from rowmill.schemas.layers import Layer

NOW = re.compile(r"\$(?<!\\\$)\{now(?::([^}\ud800-\udfff]*))?\}")
_FORMS = "${...} takes another key, oc.env:NAME or now:FORMAT; write \\${ for the characters themselves."
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_INNERMOST = re.compile(r"""\$\{\s*+(?:oc\.env\s*:(?:[^{}'"]|'[^{}']*'|"[^{}"]*")*+|[^{}:]*+)\}""")
# The dots of a relative reference, the sections that it spells out, and its last key if that is spelt out too.
_TARGET = re.compile(r"\$\{(?!\s*oc\.env\s*:)\s*(\.*)((?:[\w-]+\.)*+)(?:([\w-]+)\s*\})?")
_MAX_NESTING = 8
# Size is in characters that OmegaConf has to parse. Each job of a file adds a little to the limit.
_MAX_SIZE, _SIZE_PER_JOB = 500_000, 5000
# A reference counts as 100 such characters, a copied value as 5, and 256 characters that are only copied as 1.
_REFERENCE_SIZE, _VALUE_SIZE, _COPIED_PER_PARSED = 100, 5, 256


@dataclass
class Interpolator:
    """Resolves the references of all the jobs of one file, which share a clock and a size limit."""

    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    size_left: int = _MAX_SIZE

    def resolve(self, layer: Layer) -> dict[str, Any]:
        values, literals = json.loads(json.dumps(layer.values)), {}
        for container, name, key in leaves(values):
            if is_literal(key):
                literals[key], container[name] = container[name], ""
            elif container[name] == "???":
                path = ".".join(key)
                raise JobError(f"{layer.origin_of(key).label}: {path} must be given. Add {path}=VALUE to the command.")
            elif "${now" in str(container[name]):
                # An OmegaConf resolver for `now` would be global, and collide with Hydra's of that name.
                container[name] = NOW.sub(self._format_now, container[name])
        if texts := {key: container[name] for container, name, key in leaves(values) if "${" in str(container[name])}:
            try:
                self._check_size(values, texts, layer)
                values = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
            except RecursionError:
                raise _too_large(layer) from None
            except OmegaConfBaseException as error:
                key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
                reason = str(error).splitlines()[0].split("while resolving interpolation: ")[-1].strip('"')
                raise JobError(f"{layer.origin_of(key).label}: {'.'.join(key)}: {reason}. {_FORMS}") from None
        for container, name, key in leaves(values):
            container[name] = literals.get(key, container[name])
        return values

    def _format_now(self, match: re.Match[str]) -> str:
        return self.now.strftime((match[1] or "%Y-%m-%d").strip("'\""))

    def _check_size(self, values: dict[str, Any], texts: dict[Key, str], layer: Layer) -> None:
        if sum(map(len, texts.values())) > _MAX_SIZE:
            raise JobError(
                f"{layer.origin_of(()).label}: the texts with ${{...}} have over {_MAX_SIZE:,} characters. "
                "Give a long text a key of its own under params, and refer to that."
            )
        self.size_left += _SIZE_PER_JOB
        for key, text in texts.items():
            # Resolvers such as oc.decode make new references, whose size nothing tells beforehand.
            rest = _ESCAPE.sub("?", text)
            for _ in range(_MAX_NESTING):
                rest = _INNERMOST.sub("?", rest)
            if "${" in rest:
                raise JobError(f"{layer.origin_of(key).label}: {'.'.join(key)}: malformed reference. {_FORMS}")
            for size in _sizes(values, text, key, ()):
                self.size_left -= size
                if self.size_left < 0:
                    raise _too_large(layer)


def _sizes(root: dict[str, Any], value: Any, key: Key, resolving: tuple[Key, ...]) -> Iterator[int]:
    """The size of `value` and of all that it refers to. A computed key counts as the whole section that it is in."""
    text = "" if isinstance(value, dict | list) else str(value)
    yield _VALUE_SIZE + (len(text) + sum(map(len, key[-1:]))) // _COPIED_PER_PARSED
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _sizes(root, item, (*key, str(name)), resolving)
    elif "${" in text and key not in resolving:
        yield len(text) + _REFERENCE_SIZE * text.count("${")
        for dots, sections, last in _TARGET.findall(_ESCAPE.sub("?", text)):
            names = tuple(filter(None, [*sections.split("."), last]))
            target: Any = root
            depth, path = 0, names and key[: -len(dots)] + names
            while depth < len(path) and isinstance(target, dict):
                target, depth = target.get(path[depth]), depth + 1
            yield from _sizes(root, target, path[:depth], (*resolving, key))


def _too_large(layer: Layer) -> JobError:
    return JobError(
        f"{layer.origin_of(()).label}: the ${{...}} references expand to too much, or are nested too deeply. "
        "Use fewer that refer to other references, and keep data in the input."
    )
