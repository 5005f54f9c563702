"""Sandboxed Jinja templates over a row."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import pyarrow as pa
from jinja2 import StrictUndefined, Undefined, nodes

from rowmill.backends.templating.budget import BUDGET, OverBudget
from rowmill.backends.templating.sandbox import BoundedTemplate, Sandbox
from rowmill.runner.inputs.columns import require_column
from rowmill.schemas.errors import JobError, RowError, describe, suggest
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.layers import read_text

# The placeholders of Python's `format`, `%` and `Template`. The first branch skips LaTeX, such as \boxed{answer}.
_PLACEHOLDER = re.compile(
    r"(?:\\[A-Za-z]+|[_^])(?:\{[^{}]*\})+"
    r"|\{ *(?P<braced>\w+(?: \w+)*) *(?:[.\[!][^{}]*)?\}|%\((?P<percent>\w+)\)s|\$(?P<dollar>\w{2,})\b(?!\$)"
)


class _Null(Undefined):
    """A null cell. A template can test it or give it a default, but printing it fails the row."""

    __slots__ = ()

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise RowError("null_value", f"{self._undefined_name} is null. Give it a default in the template.")

    __str__ = __repr__ = __add__ = __radd__ = __getitem__ = _refuse
    __hash__ = Undefined.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)


class _Unprintable:
    """A list, an object or bytes in a cell. Printing it fails the row, so that no `repr` reaches a model."""

    def __repr__(self) -> NoReturn:
        raise _not_text(self)

    __str__ = __repr__


class _List(_Unprintable, list[Any]):
    pass


class _Dict(_Unprintable, dict[Any, Any]):
    pass


class _Bytes(_Unprintable, bytes):
    pass


def _not_text(value: Any) -> RowError:
    what, fix = "a list or an object", "Add a filter such as | join(', ') or | tojson, or print one of its items"
    if isinstance(value, bytes):
        what, fix = "bytes", "Add .decode() if they are text, or name the column in prompt.image_column"
    return RowError("template_error", f"the template prints {what}. {fix}.")


def _printed(value: Any) -> Any:
    if isinstance(value, list | dict | tuple | set | bytes):
        raise _not_text(value)
    return BUDGET.weigh(value)


def _guarded(value: Any, name: str) -> Any:
    """Wrap the nulls, lists, objects and bytes in a cell, so that they cannot be printed."""
    if isinstance(value, dict):
        return _Dict({key: _guarded(item, f"{name}.{key}") for key, item in value.items()})
    if isinstance(value, list):
        return _List(_guarded(item, f"{name}[{index}]") for index, item in enumerate(value))
    if isinstance(value, bytes):
        return _Bytes(value)
    return _Null(name=name) if value is None or (isinstance(value, float) and math.isnan(value)) else value


def _to_json(value: Any, indent: int | None = None) -> str:
    """The filter `tojson`. Jinja's own sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=lambda v: None if type(v) is _Null else str(v))


class _RowSandbox(Sandbox):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `row.items` is the column of that name, if there is one.
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


_ENVIRONMENT = _RowSandbox({"tojson": _to_json}, {}, undefined=StrictUndefined, keep_trailing_newline=True)
_ENVIRONMENT.finalize = _printed
_ENVIRONMENT.tests["none"] = lambda value: value is None or isinstance(value, _Null)


class Template:
    """The template of the setting `key`. It sees a row's columns by name and as `row`, and the job's `params`."""

    def __init__(self, key: str, source: str, params: dict[str, Any]) -> None:
        self.key, self.source = key, source
        self._template = BoundedTemplate(key, source, _ENVIRONMENT)
        self._tree, self._variables = self._template.tree, self._template.variables
        # The order of the input's columns, if the template uses `row` as a whole.
        self._order: list[str] = []
        self.params: dict[str, Any] = {}
        for name in self._fields_of("params"):
            if name is not None and name not in params:
                raise JobError(f"{key}: there is no params.{name}. {suggest(name, params)}")
            self.params |= params if name is None else {name: params[name]}

    def settings(self, key: str) -> dict[str, Any]:
        """The template's entries in the fingerprint."""
        return {key: self.source} | {f"params.{name}": value for name, value in self.params.items()}

    def mentions(self, variable: str) -> bool:
        return variable in self._variables

    def variables(self) -> set[str]:
        """The columns that the template names."""
        fields = {field for field in self._fields_of("row") if field is not None}
        return fields | (self._variables - {"row", "params"})

    def columns(self, schema: pa.Schema) -> set[str]:
        """The input columns that the template reads. Refuses any that `schema` lacks."""
        fields = set(self._fields_of("row"))
        self._refuse_other_placeholders([name for name in schema.names if name not in self.variables()])
        self._order = schema.names if None in fields else []
        for name in sorted(self.variables()):
            require_column(self.key, name, schema)
        # A column may share its name with one of Jinja's functions, such as `range`.
        mentioned = fields | {node.name for node in self._tree.find_all(nodes.Name)}
        return {name for name in schema.names if name in mentioned or None in fields}

    def render(self, values: dict[str, Any]) -> str:
        if self._order:
            values = {name: values[name] for name in self._order if name in values} | values
        row = {name: value if type(value) is str else _guarded(value, name) for name, value in values.items()}
        try:
            return self._template.render(row | {"row": row, "params": self.params}, row)
        except OverBudget as error:
            raise RowError("template_error", f"{self.key} failed: {error.args[1]}") from None
        except (RowError, JobError):
            raise
        except Exception as error:
            raise RowError("template_error", f"{self.key} failed: {describe(error)}.") from None

    def _refuse_other_placeholders(self, unread: list[str]) -> None:
        """Refuse a placeholder such as `{question}`, which other tools fill in and Jinja would leave as it is."""
        columns, is_raw = {name.strip().casefold(): name for name in unread}, False
        for _, kind, text in _ENVIRONMENT.lex(self.source):
            is_raw = kind == "raw_begin" or (is_raw and kind != "raw_end")
            for match in _PLACEHOLDER.finditer(text) if kind == "data" and not is_raw else ():
                if name := columns.get((match["braced"] or match["percent"] or match["dollar"] or "").casefold()):
                    variable = name if name.isidentifier() else f"row[{name!r}]"
                    raise JobError(
                        f"{self.key}: {match[0]} would stay as it is in every prompt. Write {{{{ {variable} }}}} to "
                        f"insert the column, or {{% raw %}}{match[0]}{{% endraw %}} for that very text."
                    )

    def _fields_of(self, variable: str) -> Iterator[str | None]:
        """The constant keys read from `variable`, and None for each other use of it."""
        uses = sum(node.name == variable for node in self._tree.find_all(nodes.Name))
        called = {id(call.node) for call in self._tree.find_all(nodes.Call)}
        node: Any
        for node in self._tree.find_all((nodes.Getattr, nodes.Getitem)):
            owner = node.node
            if not (isinstance(owner, nodes.Name) and owner.name == variable) or id(node) in called:
                continue
            name = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
            if isinstance(name, str):
                uses -= 1
                yield name
        if uses:
            yield None


def load_template(job: Job) -> Template | None:
    if uri := job.prompt.template_file:
        source = read_once(job, "prompt.template_file", lambda: read_text(uri))
        return Template("prompt.template_file", source.removesuffix("\n"), job.params)
    return Template("prompt.template", job.prompt.template, job.params) if job.prompt.template else None
