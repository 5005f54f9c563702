"""Chat templates in the styles that models are published with."""

from tests.support.texts import CHAT_TEMPLATE, byte_level_tokenizer

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"


def _template(content, call, tools=_TOOLS, keeps="true"):
    return (
        f"{tools}{{% for m in messages if {keeps} %}}<|turn|>{{{{ m.role }}}}\n{content}"
        f"{{% for call in m.tool_calls or [] %}}<tool_call>{call}</tool_call>{{% endfor %}}"
        "</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% if opened %}<think>{% endif %}{% endif %}"
    )


_TEXT, _OBJECT = "{{ '' + m.content }}", "{{ call.function | tojson }}"
_TAGGED = (
    "<function={{ f.name }}>{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>{{ v if v is string else v | tojson }}</parameter>{% endfor %}</function>"
)
_PARTS = "{% for part in m.content %}{{ part.text + '|' }}{% endfor %}"
TEMPLATES = {
    "text and objects": _template(_TEXT, _OBJECT),
    "arguments by key": _template(_TEXT, "{% set f = call.function %}" + _TAGGED),
    "arguments as text": _template(
        "{{ m.content }}", """{"name": "{{ call.function.name }}", "arguments": {{ '' + call.function.arguments }}}"""
    ),
    "only parts": _template(_PARTS, _OBJECT),
    "text or parts": _template(f"{{% if m.content is string %}}{_TEXT}{{% else %}}{_PARTS}{{% endif %}}", _OBJECT),
    "knows developer": _template(
        _TEXT, _OBJECT, keeps="m.role in ('developer', 'system', 'user', 'assistant', 'tool')"
    ),
}
WITHOUT_SYSTEM = _template(_TEXT, _OBJECT, tools="", keeps="m.role in ('user', 'assistant')")


def calling_template(call):
    """A template that writes each tool call as `call`, which can use `f.name` and `f.arguments`."""
    calls = f"{{% for each in m.tool_calls or [] %}}{{% set f = each.function %}}{call}{{% endfor %}}"
    return _TOOLS + CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)


HERMES = calling_template("<tool_call>\n{{ f | tojson }}\n</tool_call>")
TAGGED = calling_template(f"<tool_call>{_TAGGED}</tool_call>")
LLAMA_3 = calling_template("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}")


def cutting_thoughts(template):
    """The template, changed to leave thoughts out of earlier turns, as DeepSeek-R1's does."""
    return template.replace("m.content", "m.content.split('</think>')[-1]")


def chat_tokenizer(template):
    """A tokenizer with this template, and three more tokens than `VOCABULARY`."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer
