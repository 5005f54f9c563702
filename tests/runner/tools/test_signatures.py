import dataclasses
import datetime
import functools
import json
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from transformers.utils import get_json_schema

from rowmill.runner.tools.arguments import InvalidCall
from rowmill.runner.tools.signatures import BadSignature, Signature


class Unit(Enum):
    METRE = "m"
    FOOT = "ft"


class Address(BaseModel):
    street: str = Field(description="With the number.")
    title: str = ""
    floor: int | None = Field(None, ge=0)


@dataclasses.dataclass
class Parcel:
    to: Address
    unit: Unit = Unit.METRE


class Tree(BaseModel):
    children: list["Tree"]


def bind(function, **arguments):
    return Signature("f", function).bind(json.dumps(arguments))


HINTS = st.recursive(
    st.sampled_from([int, float, str, bool, Any, list, dict, tuple, Unit, Literal["a", "b"], Literal[1, "x", None]]),
    lambda inner: st.one_of(
        inner.map(lambda hint: list[hint]),
        inner.map(lambda hint: dict[str, hint]),
        inner.map(lambda hint: hint | None),
        inner.map(lambda hint: Annotated[hint, "a note"]),
        st.tuples(inner, inner).map(lambda pair: pair[0] | pair[1]),
        st.tuples(inner, inner).map(lambda pair: tuple[pair]),
    ),
    max_leaves=4,
)
ENTRIES = st.sampled_from(
    [
        ": One line.",
        " (int, optional): Typed.",
        " (`str`):\n        Below its name,\n\n        note: with a gap.",
        ": Goes on\n    at the same depth.",
        ': A drink (choices: [" tea", "coffee"])',
        ":   Spaced  out: twice.   ",
    ]
)
SUMMARIES = st.sampled_from(["Does it.\n", "Does it.\n\n  At length: é.\n\n", "\nLate start.\n\n"])
ENDINGS = st.sampled_from(
    [
        "",
        "\n\nReturns:\n    The result,\n    in full.",
        "\nReturns: Inline.",
        "\n\nRaises:\n    E: If.",
        "\n\nExample:\n    x",
    ]
)


@given(
    st.lists(st.tuples(HINTS, ENTRIES), min_size=3, max_size=3), SUMMARIES, ENDINGS, st.none() | HINTS | st.just(Tree)
)
def test_schemas_equal_those_of_transformers(arguments, summary, ending, returns):
    def tool(first, second, *, third=None): ...

    names = ["first", "second", "third"]
    tool.__annotations__ = dict(zip(names, (hint for hint, _ in arguments), strict=True)) | {"return": returns}
    entries = "\n".join(f"    {name}{entry}" for name, (_, entry) in zip(names, arguments, strict=True))
    tool.__doc__ = f"{summary}Args:\n{entries}{ending}"
    # As text, since the order of the keys reaches the prompt.
    assert json.dumps(Signature("tool", tool).tool) == json.dumps(get_json_schema(tool))


def test_a_function_needs_no_docstring_and_a_default_gives_a_type():
    def add(a: int, b=0.5, /, **rest): ...

    properties = {"a": {"type": "integer"}, "b": {"type": "number"}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    assert Signature("add", add).tool["function"] == {"name": "add", "description": "", "parameters": parameters}
    assert bind(add, a=1) == ([1, 0.5], {})


def test_models_and_dataclasses_are_spelt_out_and_arrive_as_objects():
    def send(parcel: Parcel, day: datetime.date, units: list[Unit]):
        """Sends it."""

    schema = Signature("send", send).tool["function"]["parameters"]
    address = schema["properties"]["parcel"]["properties"]["to"]
    assert "$ref" not in json.dumps(schema) and "title" not in address
    assert list(address["properties"]) == ["street", "title", "floor"]
    assert address["properties"]["street"] == {"description": "With the number.", "type": "string"}
    _, given = bind(send, parcel={"to": {"street": "A 1"}}, day="2024-01-02", units=["ft"])
    assert given == {"parcel": Parcel(Address(street="A 1")), "day": datetime.date(2024, 1, 2), "units": [Unit.FOOT]}
    with pytest.raises(InvalidCall, match=r"parcel\.to: .*'flor' was unexpected"):
        bind(send, parcel={"to": {"street": "A 1", "flor": 1}}, day="2024-01-02", units=[])
    with pytest.raises(InvalidCall, match="day: Input should be a valid date"):
        bind(send, parcel={"to": {"street": "A 1"}}, day="Monday", units=[])


def test_annotations_describe_and_limit():
    def find(text: Annotated[str, "What to find."], k: int = Field(3, le=5, description="How many.")): ...

    properties = Signature("find", find).tool["function"]["parameters"]["properties"]
    assert [one["description"] for one in properties.values()] == ["What to find.", "How many."]
    assert bind(find, text="a") == ([], {"text": "a", "k": 3})
    with pytest.raises(InvalidCall, match="k: 6 is greater than the maximum of 5"):
        bind(find, text="a", k=6)


def scale(x: float, n: int = 1, sizes: list[int] | None = None, mode: str = "up", tags: list[str] = None):  # noqa: RUF013
    """Scales.

    Args:
        mode: The way. (choices: ["up", "down"])
        tags: Some of (choices: ["a", "b"])
    """


def test_plain_values_arrive_as_written_but_integers_are_whole():
    _, given = bind(scale, x=3, n=2.0, sizes=[1.0], tags=["a"])
    assert repr(given) == repr({"x": 3, "n": 2, "sizes": [1], "tags": ["a"]})
    assert bind(scale, x=1, sizes=None, tags=None)[1] == {"x": 1, "sizes": None, "tags": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "'x' is a required property"),
        ('{"x": "3"}', "x: '3' is not of type 'number'"),
        ('{"x": true}', "x: True is not of type 'number'"),
        ('{"x": null}', "x: None is not of type 'number'"),
        ('{"x": 1, "n": 1.5}', "n: 1.5 is not of type 'integer'"),
        ('{"x": 1, "sizes": ["a"]}', "sizes.0: 'a' is not of type 'integer'"),
        ('{"x": 1, "mode": "left"}', "mode: 'left' is not one of"),
        ('{"x": 1, "tags": ["c"]}', "tags.0: 'c' is not one of"),
        ('{"x": 1, "self": 2}', "self: no such argument; the tool takes x, n, sizes, mode, tags"),
        ('{"x": NaN}', "not valid JSON"),
        ('{"x": 1e999}', "not valid JSON"),
        ('{"x": 1, "mode": "\\ud800"}', "not valid JSON"),
        ('{"x": 1', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[1]", "must be a JSON object"),
        pytest.param(json.dumps({"x": "long " * 10_000}), "long ' is not of type 'number'", id="long"),
    ],
)
def test_a_refusal_says_what_was_wrong(text, message):
    with pytest.raises(InvalidCall) as refusal:
        Signature("scale", scale).bind(text)
    assert message in str(refusal.value) and len(str(refusal.value)) < 400


def test_a_model_cannot_set_what_a_partial_has_settled():
    signature = Signature("scale", functools.partial(scale, n=4))
    assert signature.tool["function"]["description"] == "Scales."
    with pytest.raises(InvalidCall, match="n: no such argument"):
        signature.bind('{"x": 1, "n": 5}')


def no_hint(x): ...
def opaque(x: functools.partial): ...
def recursive(x: Tree): ...
def unknown(x: "Absent"): ...  # noqa: F821
def wrapper(*arguments, **keywords): ...
def generator():
    yield 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (no_hint, "its argument x has no type hint"),
        (opaque, "JSON cannot hold its argument x"),
        (recursive, "contains itself"),
        (unknown, "name 'Absent' is not defined"),
        (wrapper, "functools.wraps"),
        (generator, "it yields"),
    ],
)
def test_a_function_whose_meaning_is_unclear_is_refused(function, message):
    with pytest.raises(BadSignature, match=message):
        Signature("f", function)
