import json
import re
from typing import Annotated, Literal

import jsonschema
import pyarrow as pa
import pydantic
import pytest
import torch

from rowmill.backends.types.requests import Constraint
from rowmill.runner import run_job
from rowmill.runner.audit.verify import verify
from rowmill.runner.tasks.structured import JsonColumn
from rowmill.schemas import JobError, load_job
from tests.support.mill import read_output
from tests.support.models import load_reference, random_model, tokenizer_of
from tests.support.texts import prompts, sentencepiece_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "grade": {"enum": ["a", "é", None]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["name", "grade", "sizes"],
    "$defs": {
        "size": {
            "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}},
            "required": ["n"],
            "type": "object",
        }
    },
}
SAMPLED = {"max_new_tokens": 100, "temperature": 1.0}


@pytest.mark.parametrize("hardware", [{}, {"batching": "left_pad"}, {"backend": "jax"}], ids=str)
def test_results_follow_the_schema(mill, hardware):
    run = mill.run(prompts(6, longest=4), sampling=SAMPLED | {"json_schema": SCHEMA, "n": 2}, hardware=hardware)
    parsed = list(map(json.loads, run["out_text"]))
    for value in parsed:
        jsonschema.validate(value, SCHEMA)
    assert run["out_json"] == parsed and len(set(run["out_text"])) > 6
    sizes = pa.list_(pa.struct({"n": pa.int64()}))
    assert run.table["out_json"].type == pa.struct({"name": pa.string(), "grade": pa.string(), "sizes": sizes})
    assert run.result.reproducibility == ("batch" if hardware else "row")


@pytest.mark.slow
def test_the_same_bits_in_any_batch_and_after_a_change_of_input(mill):
    sampling, rows = SAMPLED | {"json_schema": SCHEMA, "logprobs": True}, prompts(9)
    mill.run(rows[:5], "out", sampling=sampling, hardware={"max_batch_rows": 1})
    grown = mill.run(rows, "out", sampling=sampling, hardware={"max_batch_rows": 3, "threads": 2})
    assert grown.result.rows_computed == 4
    assert grown.table == mill.run(rows, sampling=sampling).table


def test_each_constraint_stays_on_its_row(mill):
    rows = [{"prompt": text, "form": f"{n}-[a-z]{{1,5}}" if n % 5 else None} for n, text in enumerate(prompts(50))]
    free = mill.run(rows, sampling={"max_new_tokens": 12})
    run = mill.run(rows, sampling={"max_new_tokens": 12, "columns": {"regex": "form"}}, hardware={"max_batch_rows": 4})
    for row, text, unconstrained in zip(rows, run["out_text"], free["out_text"], strict=True):
        assert re.fullmatch(row["form"], text) if row["form"] else text == unconstrained


@torch.no_grad()
@pytest.mark.usefixtures("in_float32")
def test_the_likeliest_choice_by_transformers_is_taken(mill):
    choices, rows = list("xyz7?"), prompts(12)
    run, tokenizer, model = (
        mill.run(rows, sampling={"choices": choices}),
        tokenizer_of(mill.model),
        load_reference(mill.model),
    )
    for row, text, logprob in zip(rows, run["out_text"], run["out_logprob"], strict=True):
        scores = model(torch.tensor([tokenizer.encode(row)])).logits[0, -1].log_softmax(-1)
        allowed = scores[tokenizer.convert_tokens_to_ids(choices)]
        assert (text, logprob) == (choices[allowed.argmax()], pytest.approx(allowed.max().item(), abs=1e-4))
    assert len(set(run["out_text"])) > 1


def test_choices_are_exact_with_sentencepiece(mill, tmp_path):
    tokenizer, choices = sentencepiece_tokenizer(), ["the mill", " stone", 'say "😀"', "a|b"]
    random_model("llama", vocab_size=len(tokenizer) + 7).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    sampling = {"choices": choices, "temperature": 100, "n": 60, "max_new_tokens": 20}
    assert set(mill.run(["the river"], model={"uri": "model"}, sampling=sampling)["out_text"]) == set(choices)


def test_output_that_is_cut_short_keeps_its_text(mill):
    run = mill.run(["a"], sampling={"json_schema": SCHEMA, "max_new_tokens": 5})
    assert (run.error_codes, run["out_json"], run["out_finish_reason"]) == (["cut_short"], [None], ["length"])
    assert run["out_text"][0].startswith('{"n') and not run.result.ok
    assert mill.run(["a"], sampling={"regex": "[0-9]{3}", "max_new_tokens": 3}).error_codes == [None]


def test_a_schema_in_a_file_decides_by_its_content(mill):
    file = mill.folder / "schema.json"
    file.write_text(json.dumps(SCHEMA))
    run = mill.run(["a"], "out", sampling={"json_schema": "schema.json", "max_new_tokens": 100})
    assert run["out_key"] == mill.run(["a"], sampling={"json_schema": SCHEMA, "max_new_tokens": 100})["out_key"]
    file.write_text(json.dumps(SCHEMA, sort_keys=True))
    with pytest.raises(JobError, match=r"sampling\.json_schema was"):
        mill.run(["a"], "out", sampling={"json_schema": "schema.json", "max_new_tokens": 100})
    file.unlink()
    assert verify(str(run.folder), 1, 0, ())["problems"] == []


def test_a_schema_in_yaml_is_literal_and_replaces_an_inherited_one(mill):
    mill.job(["a"], "out", sampling={"json_schema": SCHEMA, "max_new_tokens": 60})
    (mill.folder / "own.yaml").write_text(
        "extends: job.yaml\nsampling:\n  json_schema:\n    type: object\n    required: [a, b, c, d]\n    properties:\n"
        "      a: {const: '${x}'}\n      b: {type: [null]}\n      c: {enum: [no]}\n      d: {const: 0.50}\n"
    )
    result = run_job(load_job(mill.folder / "own.yaml"))
    assert read_output(result.output)["out_json"].to_pylist() == [{"a": "${x}", "b": None, "c": "no", "d": 0.5}]


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"json_schema": {"type": "string", "pattern": "(a"}}, "its pattern .* is not a regular expression"),
        ({"json_schema": {"type": "text"}}, r"no JSON Schema at \$.type"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": "missing.json"}, "sampling.json_schema: .* no such file"),
        ({"regex": "(?<=a)b"}, "sampling.regex: .*look-around"),
        ({"regex": "a", "choices": ["a"]}, "Keep one"),
        ({"choices": ["a"], "stop": "."}, "sampling.stop: choices already decides"),
    ],
)
def test_refusals_need_no_model(mill, sampling, message):
    with pytest.raises(JobError, match=message):
        mill.run(["a"], sampling=sampling, model={"uri": "./nowhere"})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "number"}, {"type": "null"}]}, "1", 1.0),
        ({"type": ["string", "boolean"]}, "true", "true"),
        (
            {"anyOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": {}}}]},
            '{"b": [1]}',
            {"a": None, "b": "[1]"},
        ),
        ({"properties": {"next": {"$ref": "#"}}}, '{"next": {"next": {}}}', {"next": {"next": "{}"}}),
        ({"type": "array", "prefixItems": [{"type": "integer"}], "maxItems": 1}, "[1]", [1]),
        ({"type": "object"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, "9" * 30, None),
    ],
)
def test_column_types(schema, text, value):
    column = JsonColumn(Constraint("json_schema", json.dumps(schema)))
    cells = column.cells(text)
    assert repr(pa.scalar(cells.get("json"), column.type).as_py()) == repr(value)
    assert ("error" in cells) == (value is None)


class Order(pydantic.BaseModel):
    sizes: Annotated[set[Literal[1, 2]], pydantic.Field(min_length=2, max_length=2)]
    price: Annotated[str, pydantic.Field(max_length=2, json_schema_extra={"not": {"const": ""}})]


def test_what_cannot_be_enforced_is_checked_afterwards(mill):
    schema = Order.model_json_schema()
    run = mill.run(["a"], sampling={"json_schema": schema, "max_new_tokens": 60, "temperature": 2, "n": 24})
    valid = [jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)) for text in run["out_text"]]
    assert run.error_codes == [None if each else "bad_output" for each in valid] and 0 < sum(valid) < 24
    assert "uniqueItems" in run.result.notices["loose_schema"]["message"]


def test_a_pattern_with_look_around_is_checked_afterwards(mill):
    schema = {"type": "string", "enum": ["ab", "ba"], "pattern": "^(?!b)"}
    run = mill.run(["a"], sampling={"json_schema": schema, "temperature": 5, "n": 16})
    assert set(zip(run["out_text"], run.error_codes, strict=True)) == {('"ab"', None), ('"ba"', "bad_output")}
