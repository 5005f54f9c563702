"""Has transformers render a model's chat template under the budget that a job's own templates have."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jinja2 import TemplateError

from rowmill.backends.templating.sandbox import BoundedTemplate, Sandbox
from rowmill.schemas.errors import RowError

_KEY = "the model's chat template"


class BoundedChatTemplate:
    """transformers takes a template only as text, and runs some of it while compiling. So it is given the source as
    a comment, in which it still finds the fields that it looks for, and what it compiles from that renders ours."""

    def __init__(self, source: str) -> None:
        self._template = BoundedTemplate(_KEY, source, _sandbox())
        self._comment = "{# " + source.replace("#}", "# }") + " #}"

    def for_transformers(self, rewrite: Callable[[str], str] = str) -> str:
        """Ask before each call: its cache of compiled templates is bounded. `rewrite` gets each rendered text."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        # Another chat may be rendered before this one is, and must not take its `rewrite` away.
        source = self._comment if rewrite is str else self._comment + "{# rewritten #}"
        _compile_jinja_template(source).render = lambda **variables: rewrite(self._render(**variables))
        return source

    def _render(self, **variables: Any) -> str:
        try:
            return self._template.render(variables, variables)
        except RowError as error:
            raise TemplateError(error.args[1].removesuffix(".")) from None


@cache
def _sandbox() -> Sandbox:
    """With transformers' own tags, functions and white-space rules."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    theirs = _compile_jinja_template("").environment
    return Sandbox(
        theirs.filters,
        {name: theirs.globals[name] for name in ("raise_exception", "dict", "namespace")},
        extensions=[type(each) for each in theirs.extensions.values()],
        trim_blocks=theirs.trim_blocks,
        lstrip_blocks=theirs.lstrip_blocks,
    )
