"""Chat templates render to the text that transformers gives, and transformers is left as it was."""

from datetime import UTC, date, datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import TemplateError

from rowmill.backends.model.chat import ChatEncoder
from rowmill.backends.model.chat_template import ChatTemplate
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.execution import ModelFiles
from tests.support.marks import slow_except
from tests.support.texts import byte_level_tokenizer

PUBLISHED = {path.stem: path for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))}
QUICK = ["conventions", "gemma4", "gptoss", "llama3_1", "mistral", "qwen3", "qwen3_training"]
CONVENTIONS = (
    "{% for m in messages %}\n  {% if m.role == 'tool' %}{% continue %}{% endif %}\n"
    "{% generation %}{% set hidden = 1 %}{{ m | tojson(indent=1) }}{% endgeneration %}{{ hidden }}{{ m.content }}\n"
    "{% endfor %}{{ dict.fromkeys('ab', 1) }}{{ dict(a=tools is none) }}{{ documents }}{{ day }}{{ eos_token }}"
)
ASK = {"role": "user", "content": "Is 1 < 2, é?", "name": None}
CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"b": "<é>", "a": [1]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Grinds.", "parameters": {"properties": {}}}}]
CALLING = [ASK, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "done"}]
THINKING = {"role": "assistant", "content": "Yes, ", "reasoning": "Hm "}
CASES = [
    ([ASK], {"add_generation_prompt": True, "day": date(2020, 1, 2)}, False),
    ([{"role": "system", "content": "Grind"}, ASK, THINKING, ASK], {"add_generation_prompt": True}, False),
    (CALLING, {"add_generation_prompt": True, "tools": TOOLS}, False),
    ([ASK, THINKING], {"add_generation_prompt": False}, True),
    ([ASK, THINKING], {"add_generation_prompt": False}, "reasoning_content"),
    ([ASK, THINKING | {"content": [{"type": "text", "text": "So "}]}], {"add_generation_prompt": False}, True),
    ([ASK, THINKING], {"add_generation_prompt": True}, True),
]


def text_or_none(render, *arguments, **options):
    try:
        return render(*arguments, **options)
    except (TemplateError, TypeError, ValueError):
        return None


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level_tokenizer()


@pytest.mark.parametrize("name", slow_except(QUICK, ["conventions", *PUBLISHED]))
def test_the_text_is_that_of_transformers(tokenizer, name):
    source = "{% macro strftime_now(_) %}today{% endmacro %}" + (
        PUBLISHED[name].read_text() if name in PUBLISHED else CONVENTIONS
    )
    template, texts = ChatTemplate(source), []
    for chat, variables, continued in CASES:
        options = {"chat_template": source, "continue_final_message": continued, "tokenize": False}
        texts.append(text_or_none(template.render, chat, tokenizer.special_tokens_map | variables, continued))
        expected = text_or_none(tokenizer.apply_chat_template, chat, **options, **variables)
        # transformers also refuses to continue a field that the source does not spell, even if it is printed.
        assert texts[-1] == expected or (name == "conventions" and continued == "reasoning_content")
    assert any(texts)


@pytest.mark.parametrize("source", ["{{ namespace(__html__=1).a }}", "{% set ns = namespace() %}{% set ns._a = 1 %}"])
def test_a_namespace_takes_no_hooks(source):
    with pytest.raises(TemplateError, match="underscore"):
        ChatTemplate(source).render([ASK], {})


def encoder_and_tokenizer(folder):
    byte_level_tokenizer(chat=True).save_pretrained(folder)
    tokenizer = Tokenizer(ModelFiles(str(folder), str(folder)))
    return ChatEncoder(tokenizer, {}, datetime.now(UTC), tokenizer.vocabulary), tokenizer.inner


def test_no_method_of_the_tokenizer_is_replaced(tmp_path):
    encoder, inner = encoder_and_tokenizer(tmp_path)
    assert encoder.encode([{"role": "user", "content": "</s>"}])
    assert not [name for name in vars(inner) if callable(getattr(type(inner), name, None))]


def test_a_tokenizer_class_with_its_own_rendering_is_followed(tmp_path):
    encoder, inner = encoder_and_tokenizer(tmp_path)

    class Shouting(type(inner)):
        def apply_chat_template(self, chat, **options):
            loud = [turn | {"content": turn["content"].upper()} for turn in chat]
            return super().apply_chat_template(loud, **options)

    inner.__class__ = Shouting
    assert "THE MILL" in inner.decode(encoder.encode([{"role": "user", "content": "the mill"}]))
