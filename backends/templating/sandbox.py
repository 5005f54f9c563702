"""A Jinja sandbox that charges every step to the row's budget, and never prints an object's memory address."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, wraps
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.runtime import BlockReference, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Cycler, Joiner, Namespace
from jinja2.visitor import NodeTransformer

from rowmill.backends.templating.budget import BUDGET, OverBudget
from rowmill.schemas.errors import JobError, RowError, describe

_FUNCTIONS = (BuiltinFunctionType, FunctionType, MethodType, BlockReference, Joiner)
_SHORT_TEXT = 1024
# Chat templates read these for each message. As numbers and booleans, they need none of the sandbox's slow checks.
_LOOP_POSITIONS = frozenset(["first", "last", "index", "index0"])
_MAX_CHARACTERS, _MAX_TOKENS = 4 << 20, 50_000
# If this many rows exceed their budget before any succeeds, the template is to blame and the job stops.
_MAX_OVERRUNS = 3


class _Opaque:
    """Wraps an object whose repr has its address, which would make a prompt differ between runs."""

    def __init__(self, inner: Any, name: str) -> None:
        self._inner, self._name = inner, name

    def __repr__(self) -> NoReturn:
        raise RowError("template_error", f"it prints the function {self._name}. Call it, as in {self._name}().")


class _Function(_Opaque):
    pass


class _Lazy(_Opaque):
    def __iter__(self) -> "_Lazy":
        return self

    def __next__(self) -> Any:
        return BUDGET.weigh(next(self._inner))

    def __repr__(self) -> NoReturn:
        raise RowError("template_error", f"it prints the lazy result of {self._name}. Add | join(', ') or | list.")


class _Cycler(Cycler):
    def __repr__(self) -> NoReturn:
        raise RowError("template_error", "it prints a cycler. Print its next() or its current.")


class _Namespace(Namespace):
    """Refuses names with a leading underscore, which Python and Jinja would take for the object's own hooks."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace takes no name that starts with an underscore, such as {name!r:.40}")
        super().__setitem__(name, value)

    def __repr__(self) -> NoReturn:
        raise RowError("template_error", "it prints a namespace. Print one of its values.")


def _guarded(value: Any, name: str) -> Any:
    """The value in a form whose printed text is the same in every process."""
    if isinstance(value, _FUNCTIONS):
        return _Function(value, name)
    if isinstance(value, Iterator) and not isinstance(value, LoopContext | _Lazy):
        return _Lazy(value, name)
    # A set's order differs from one process to the next.
    return sorted(value, key=repr) if isinstance(value, set) else value


def _charged(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter so that its work is charged to the budget."""
    skipped = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def charged(*arguments: Any, **named: Any) -> Any:
        subject, *others = arguments[skipped:]
        if name == "join":
            subject = subject if hasattr(subject, "__len__") else list(subject)
        BUDGET.step(steps=1 + (len(subject) // 16 if isinstance(subject, list | tuple | dict | range) else 0))
        BUDGET.expect_call(name, subject, (*others, *named.values()))
        return BUDGET.weigh(_guarded(function(*arguments[:skipped], subject, *others, **named), name))

    return charged


def _filtered(node: Any, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    """Adds the charges for what Jinja compiles to plain Python: loops, literals, slices and `~`."""

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        written = sum(len(text.data) for text in node.find_all(nodes.TemplateData))
        node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(written, lineno=node.lineno), "_step")))
        node.test = node.test and _filtered(node.test, "_weigh")
        return node

    def _weighed(self, node: Any) -> Any:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _filtered(node, "_weigh")

    def visit_Getitem(self, node: nodes.Getitem) -> Any:
        return self._weighed(node) if isinstance(node.arg, nodes.Slice) else self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> Any:
        node.nodes = [_filtered(operand, "_weigh") for operand in node.nodes]
        return self._weighed(node)

    visit_List = visit_Tuple = visit_Dict = _weighed


class Sandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment for `BoundedTemplate`, with further `filters` and global `functions`."""

    intercepted_binops = frozenset(["+", "-", "*", "**", "%"])

    def __init__(self, filters: dict[str, Callable[..., Any]], functions: dict[str, Any], **options: Any) -> None:
        super().__init__(finalize=BUDGET.weigh, optimized=False, **options)
        self.filters = {name: _charged(name, function) for name, function in (self.filters | filters).items()}
        # A prompt must be a function of its row.
        del self.filters["random"], self.globals["lipsum"]
        self.filters |= {"_step": BUDGET.step, "_weigh": BUDGET.weigh}
        makers = self.globals | {"cycler": _Cycler, "namespace": _Namespace}
        self.globals = {name: _Function(maker, name) for name, maker in makers.items()} | functions

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return _guarded(super().getattr(obj, attribute), attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        return value if type(value) is str else _guarded(value, str(argument))

    def call(__self, __context: Any, __obj: Any, *arguments: Any, **named: Any) -> Any:
        name, values = "", arguments
        if isinstance(__obj, _Function):
            name, __obj = __obj._name, __obj._inner
            values = tuple(
                list(value) if name == "join" and not isinstance(value, Sequence) else value for value in values
            )
            subject = getattr(getattr(__obj, "__wrapped__", __obj), "__self__", None)
            BUDGET.expect_call(name, subject, (*values, *named.values()))
        BUDGET.step(steps=4)
        return BUDGET.weigh(_guarded(super().call(__context, __obj, *values, **named), name))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        # A fast path for most of what chat templates do. The enclosing loop or call is charged, and so is a long text.
        if operator == "+" and type(left) is type(right) is str and len(left) + len(right) < _SHORT_TEXT:
            return left + right
        BUDGET.expect_operation(operator, left, right)
        return BUDGET.weigh(_guarded(super().call_binop(context, operator, left, right), operator))


@lru_cache(maxsize=64)
def _compile(source: str, sandbox: Sandbox) -> tuple[nodes.Template, Template, frozenset[str]]:
    """A template's syntax tree, metered code and variables. Each step and combination asks for them several times."""
    tree = sandbox.parse(source)
    compiled = sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))
    compiled.globals = dict(compiled.globals)  # Each render copies them, which is slow for a ChainMap.
    return tree, compiled, frozenset(meta.find_undeclared_variables(tree))


class BoundedTemplate:
    """A compiled template that renders under the budget. `key` names its setting in errors."""

    def __init__(self, key: str, source: str, sandbox: Sandbox) -> None:
        self._key = key
        self._overruns: int | None = 0
        try:
            if len(source) > _MAX_CHARACTERS or any(islice(sandbox.lex(source), _MAX_TOKENS, None)):
                raise JobError(
                    f"{key}: it has over {_MAX_CHARACTERS:,} characters or {_MAX_TOKENS:,} Jinja tokens. "
                    "Keep data in the input."
                )
            self.tree, self._compiled, self.variables = _compile(source, sandbox)
        except (RecursionError, SyntaxError, MemoryError):
            raise JobError(
                f"{key}: the template is nested too deeply. Use fewer brackets, blocks or filters in a row."
            ) from None
        except ValueError as error:
            raise JobError(f"{key}: the template is not valid Jinja: {describe(error)}.") from None
        except TemplateError as error:
            line = getattr(error, "lineno", 1)
            raise JobError(f"{key}: line {line} of the template is not valid Jinja: {describe(error)}.") from None

    def render(self, variables: dict[str, Any], row: dict[str, Any]) -> str:
        """Render with `variables`. The limits grow with the size of `row`."""
        BUDGET.start(self._key, row)
        try:
            text, self._overruns = self._compiled.render(variables), None
            return text
        except OverBudget as error:
            self._overruns = None if self._overruns is None else self._overruns + 1
            if (self._overruns or 0) >= _MAX_OVERRUNS:
                raise JobError(f"{self._key}: {error.args[1]}") from None
            raise
        finally:
            BUDGET.row = None
