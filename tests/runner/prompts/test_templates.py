import json

import jinja2
import pytest

from rowmill.backends.templating import budget
from rowmill.runner.prompts.templates import Template
from rowmill.schemas import JobError
from rowmill.schemas.errors import RowError
from tests.support.marks import slow
from tests.support.texts import byte_level_tokenizer

ROW = {"text": " the mill ", "words": ["a", "b", "a"], "n": 3, "pairs": {"x": 1}}


def render(source, **row):
    return Template("prompt.template", source, {}).render(ROW | row)


@pytest.mark.parametrize(
    "source",
    [
        "{{ text.strip().title() ~ n ** 2 }} {{ '%03d' % n }} {{ '{:>5}'.format(n) }} {{ '-' * n }} {{ text[1:4] }}",
        "{{ words | map('upper') | unique | join(', ') }} "
        "{{ words | select('eq', 'a') | join }} {{ words | batch(2) | list | tojson }}",
        "{% set ns = namespace(t='') %}{% for w in words if w %}"
        "{% set ns.t = ns.t + w + loop.cycle('1', '2') %}{% endfor %}{{ ns.t }}",
        "{% macro twice(x) %}{{ x }}{{ x }}{% endmacro %}{{ twice(n) }}"
        "{% for k, v in pairs.items() %}{{ k }}{{ v }}{% endfor %}",
        "{% set j = joiner('|') %}{% for i in range(n) %}{{ j() }}{{ words[i] | center(3) }}{% endfor %}",
        "{{ dict(a=n).a }}",
    ],
)
def test_a_template_gives_what_jinja_gives(source):
    assert render(source) == jinja2.Template(source).render(ROW)


@pytest.mark.parametrize(
    ("source", "mended"),
    [
        ("{{ text.strip }}", "{{ text.strip() }}"),
        ("{{ [text.strip] | join }}", "{{ [text.strip()] | join }}"),
        ("{{ 'a' ~ range }}", "{{ 'a' ~ range(1) }}"),
        ("{{ words | map('upper') }}", "{{ words | map('upper') | join(', ') }}"),
        ("{{ words | reverse | string }}", "{{ words | reverse | list | string }}"),
    ],
)
def test_no_address_is_printed(source, mended):
    with pytest.raises(RowError, match="it prints"):
        render(source)
    assert render(mended) == jinja2.Template(mended).render(ROW)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ text * 10 ** 10 }}", "characters"),
        ("{{ text | center(10 ** 10) }}", "characters"),
        ("{{ '%9999999999d' % n }}", "characters"),
        ("{{ '{:{}}'.format(n, 10 ** 10) }}", "characters"),
        (
            "{% set ns = namespace(t=text) %}{% for _ in range(99) %}{% set ns.t = ns.t ~ ns.t %}{% endfor %}",
            "characters",
        ),
        slow(
            "{% set ns = namespace(t=[]) %}{% for _ in range(99) %}{% set ns.t = [ns.t, ns.t] %}{% endfor %}", "steps"
        ),
    ],
)
def test_a_row_past_a_limit_fails(source, cause):
    with pytest.raises(RowError, match=cause):
        render(source)


def test_a_large_row_raises_its_own_limit():
    text = "a" * (budget.MAX_CHARACTERS + 1)
    assert render("{{ text | upper }}", text=text) == text.upper()


def test_a_template_that_fails_its_first_rows_stops_the_job(mill):
    with pytest.raises(JobError, match=r"prompt\.template: it computes a number"):
        mill.run(["a"] * 5, prompt={"template": "{{ prompt }}{{ 9 ** (9 ** 9) }}"})


def test_time_stops_the_job_and_marks_no_row(monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0)
    with pytest.raises(JobError, match="seconds for one row"):
        render("{% for a in range(99999) %}{% endfor %}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{{" + "(" * 500 + "n" + ")" * 500 + "}}", "nested too deeply"), ("{{ n }}" * 20_000, "Jinja tokens")],
    ids=["deep", "long"],
)
def test_a_template_past_a_limit_is_refused(source, cause):
    with pytest.raises(JobError, match=cause):
        render(source)


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10 ** 12 }}",
        "{% set ns = namespace(t='a') %}{% for _ in range(60) %}{% set ns.t = ns.t + ns.t %}{% endfor %}",
    ],
)
def test_a_models_chat_template_is_bounded(mill, monkeypatch, runaway):
    monkeypatch.setattr(budget, "MAX_STEPS", 5000)

    def with_template(name, source):
        tokenizer = byte_level_tokenizer()
        tokenizer.chat_template = source + "{{ messages[0].content }}"
        tokenizer.save_pretrained(mill.folder / name)
        return {"tokenizer": str(mill.folder / name)}

    with pytest.raises(JobError, match=r"the model's chat template: it (takes|builds) over"):
        mill.run(["a"], model=with_template("always", runaway))
    rarely = with_template("rarely", "{% if messages[0].content == 'b' %}" + runaway + "{% endif %}")
    assert mill.run(["a", "b", "c"], model=rarely).error_codes == [None, "bad_messages", None]


def test_a_placeholder_in_single_braces_is_refused(mill):
    with pytest.raises(JobError, match=r"\{\{ question \}\}"):
        mill.run([{"question": "a"}], prompt={"template": "Answer: {question}"})
    assert mill.prompts([{"q": "a"}], prompt={"template": "{{ q }} as {json}"}) == ["a as {json}"]


@pytest.mark.parametrize("value", [["a", "b"], {"a": 1}])
def test_no_list_or_object_reaches_a_prompt_as_python_prints_it(mill, value):
    rows = [{"v": "a"}, {"v": value}]
    assert mill.run(rows, prompt={"template": "{{ v }}"}).error_codes == [None, "template_error"]
    assert mill.prompts(rows[1:], prompt={"template": "{{ v | tojson }}"}) == [json.dumps(value)]
