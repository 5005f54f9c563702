"""Sandboxed Jinja templates over a row."""

import json
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import pyarrow as pa
from jinja2 import StrictUndefined, Undefined, nodes
from loguru import logger

from rowmill.backends.templating.budget import OverBudget
from rowmill.backends.templating.sandbox import BoundedTemplate, Sandbox
from rowmill.runner.inputs.columns import require_column
from rowmill.schemas.errors import JobError, RowError, describe, suggest
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.layers import read_text


class _Null(Undefined):
    """A null cell. It can be tested and given a default; printed in any way, it is the row's error."""

    __slots__ = ()

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise RowError("null_value", f"{self._undefined_name} is null. Give it a default in the template.")

    __str__ = __repr__ = __add__ = __radd__ = __getitem__ = _refuse
    __hash__ = Undefined.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)


def _mark_nulls(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _mark_nulls(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_mark_nulls(item, f"{name}[{index}]") for index, item in enumerate(value)]
    return _Null(name=name) if value is None or (isinstance(value, float) and math.isnan(value)) else value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""

    def other(item: Any) -> str | None:
        return None if isinstance(item, _Null) else str(item)

    return json.dumps(value, ensure_ascii=False, indent=indent, default=other)


class _RowSandbox(Sandbox):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `row.items` is the column of that name, if there is one.
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


_ENVIRONMENT = _RowSandbox({"tojson": _to_json}, {}, undefined=StrictUndefined, keep_trailing_newline=True)
_ENVIRONMENT.tests["none"] = lambda value: value is None or isinstance(value, _Null)


class Template:
    def __init__(self, key: str, source: str, params: dict[str, Any]) -> None:
        self.key, self.source = key, source
        self._template = BoundedTemplate(key, source, _ENVIRONMENT)
        self._tree, self._variables = self._template.tree, self._template.variables
        # Where it goes through the whole row: the input's columns.
        self._order: list[str] = []
        self.params: dict[str, Any] = {}
        for name in self._fields_of("params"):
            if name is not None and name not in params:
                raise JobError(f"{key}: there is no params.{name}. {suggest(name, params)}")
            self.params |= params if name is None else {name: params[name]}

    def settings(self, key: str) -> dict[str, Any]:
        """What it adds to the fingerprint."""
        return {key: self.source} | {f"params.{name}": value for name, value in self.params.items()}

    def mentions(self, variable: str) -> bool:
        return variable in self._variables

    def variables(self) -> set[str]:
        """The columns that it names."""
        fields = {field for field in self._fields_of("row") if field is not None}
        return self._variables - {"row", "params"} | fields

    def columns(self, schema: pa.Schema) -> set[str]:
        """The input columns that it reads."""
        for name in schema.names:
            if f"{{{name}}}" in self.source and f"{{{{{name}}}}}" not in self.source:
                logger.warning("{}: {{{}}} is left as it is. To insert the column, use double braces.", self.key, name)
        fields = set(self._fields_of("row"))
        self._order = schema.names if None in fields else []
        for name in sorted(self.variables()):
            require_column(self.key, name, schema)
        # A column may share its name with one of Jinja's functions, such as `range`.
        mentioned = fields | {node.name for node in self._tree.find_all(nodes.Name)}
        return {name for name in schema.names if name in mentioned or None in fields}

    def render(self, values: dict[str, Any]) -> str:
        if self._order:
            values = {name: values[name] for name in self._order if name in values} | values
        row = {name: value if type(value) is str else _mark_nulls(value, name) for name, value in values.items()}
        try:
            return self._template.render(row | {"row": row, "params": self.params}, row)
        except OverBudget as error:
            raise RowError("template_error", f"{self.key} failed: {error.args[1]}") from None
        except (RowError, JobError):
            raise
        except Exception as error:
            raise RowError("template_error", f"{self.key} failed: {describe(error)}.") from None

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
