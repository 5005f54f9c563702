"""Chat templates in the styles that models are published with."""

from tests.support.texts import byte_level_tokenizer

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"


def _template(content, arguments, tools=_TOOLS, keeps="true"):
    return (
        f"{tools}{{% for m in messages if {keeps} %}}<|turn|>{{{{ m.role }}}}\n{content}"
        f"{{% for call in m.tool_calls or [] %}}[{{{{ call.function.name }}}} {arguments}]{{% endfor %}}"
        "</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% if opened %}<think>{% endif %}{% endif %}"
    )


_TEXT, _OBJECT = "{{ '' + m.content }}", "{{ call.function.arguments | tojson }}"
_PARTS = "{% for part in m.content %}{{ part.text + '|' }}{% endfor %}"
TEMPLATES = {
    "text and objects": _template(_TEXT, _OBJECT),
    "arguments by key": _template(
        _TEXT, "{% for k, v in call.function.arguments.items() %}{{ k }}={{ v }};{% endfor %}"
    ),
    "arguments as text": _template("{{ m.content }}", "{{ '' + call.function.arguments }}"),
    "only parts": _template(_PARTS, _OBJECT),
    "text or parts": _template(f"{{% if m.content is string %}}{_TEXT}{{% else %}}{_PARTS}{{% endif %}}", _OBJECT),
    "knows developer": _template(
        _TEXT, _OBJECT, keeps="m.role in ('developer', 'system', 'user', 'assistant', 'tool')"
    ),
}
WITHOUT_SYSTEM = _template(_TEXT, _OBJECT, tools="", keeps="m.role in ('user', 'assistant')")


def chat_tokenizer(template):
    """It has three more tokens than `VOCABULARY`."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer
