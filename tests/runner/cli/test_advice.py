"""What a message advises works."""

import re

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from rowmill.schemas import JobError
from tests.support.files import written
from tests.support.models import generate_alone, load_reference, random_model
from tests.support.texts import byte_level_tokenizer

CHAT = [{"role": "user", "content": "a"}]
SPLIT = {"tensor_parallel": 2, "backend": "jax"}
# The input file, what it holds, the advice, and the settings that follow it.
FILES = [
    ("a.csv", b"prompt\n" + "Привет мир".encode("cp1251"), "Set input.encoding", {"encoding": "cp1251"}),
    ("a.csv", 'prompt,n\n"a,1\nb,2\n', "set input.quoting: false", {"quoting": False}),
    ("a.csv", "a,b;c\n1,2;3\n", "Set input.delimiter", {"delimiter": ";"}),
    ("a.csv", "Title\n\nname\na\nb\n", "Set input.header_row", {"header_row": 3}),
    ("a.csv", "Title\n\nname\na\nb\n", "or input.column_names", {"column_names": ["name"]}),
    ("a.dat", '{"prompt": "a"}\n', "input.format", {"format": "jsonl"}),
    ("a.jsonl", "a mill\na river\n", "set input.format", {"format": "text"}),
]
# A row, the settings, the advice, and what is laid over the settings.
JOBS = [
    ({"a": "x", "b": "y"}, {}, "Set prompt.column", {"prompt": {"column": "a"}}),
    ({"a": 1}, {"prompt": {"column": "a"}}, "through prompt.template", {"prompt": {"template": "{{ a }}"}}),
    ({"messages": CHAT}, {}, "or prompt.template", {"prompt": {"template": "{{ messages[0].content }}"}}),
    ({"prompt": "a", "out_text": "b"}, {}, "output.prefix", {"output": {"prefix": "next_"}}),
    ({"prompt": "a", "out_text": "b"}, {}, "out of input.keep_columns", {"input": {"keep_columns": ["prompt"]}}),
    ({"prompt": "a"}, {"prompt": {"system": "b"}}, "into prompt.template", {"prompt": {"template": "b {{ prompt }}"}}),
    ({"prompt": "a"}, {"hardware": {"tensor_parallel": 2}}, "Set hardware.backend: jax", {"hardware": SPLIT}),
    (
        {"prompt": "a"},
        {"hardware": {"batching": "left_pad", "cache_memory": "1GB"}},
        "bound memory with hardware.max_batch_tokens",
        {"hardware": {"batching": "left_pad", "max_batch_tokens": 256}},
    ),
    (
        {"prompt": "a", "t": "a"},
        {"metrics": [{"kind": "pass_at_k", "target": "t", "k": 2}]},
        "Raise sampling.n",
        {"sampling": {"n": 2}},
    ),
]


@pytest.mark.parametrize(("name", "data", "advice", "settings"), FILES, ids=[each[2] for each in FILES])
def test_for_a_file(mill, name, data, advice, settings):
    written(mill.folder, name, data)
    prompt = {"template": "{{ row }}"}
    with pytest.raises(JobError, match=re.escape(advice)):
        mill.run(input={"uri": name}, prompt=prompt)
    assert mill.run(input={"uri": name} | settings, prompt=prompt).result.ok


@pytest.mark.parametrize(("row", "settings", "advice", "mended"), JOBS, ids=[each[2] for each in JOBS])
def test_for_a_job(mill, row, settings, advice, mended):
    with pytest.raises(JobError, match=re.escape(advice)):
        mill.run([row], **settings)
    assert mill.run([row], **settings | mended).result.ok


def test_for_a_model_without_a_tokenizer(mill, zoo):
    model = {"uri": str(zoo.folder("llama", tokenizer=False))}
    with pytest.raises(JobError, match=r"Set model\.tokenizer, or give ids"):
        mill.run(["a"], model=model)
    assert mill.run(["a"], model=model | {"tokenizer": str(mill.model)}).result.ok
    assert mill.run([{"ids": [5]}], model=model, prompt={"tokens_column": "ids"}).result.ok
    with pytest.raises(JobError, match=r"Set model\.tokenizer, or use stop_token_ids"):
        mill.run(model=model, prompt={"tokens_column": "ids"}, sampling={"stop": "a"})
    assert mill.run(model=model, prompt={"tokens_column": "ids"}, sampling={"stop_token_ids": [5]}).result.ok


def test_a_column_whose_types_clash_can_be_left_out(mill):
    (mill.folder / "in").mkdir()
    for name, value in {"a": 2**63 - 1, "b": 0.5}.items():
        pq.write_table(pa.table({"prompt": [name], "n": [value]}), mill.folder / f"in/{name}.parquet")
    with pytest.raises(JobError, match=r"leave it out of input\.keep_columns"):
        mill.run(input={"uri": "in"})
    assert mill.run(input={"uri": "in", "keep_columns": ["prompt"]})["prompt"] == ["a", "b"]


def test_a_column_of_mixed_types_can_be_left_out(mill):
    message = mill.run([{"prompt": "a", "n": 1}, {"prompt": "b", "n": [1]}]).result.notices["mixed_columns"]["message"]
    assert "input.keep_columns can leave them out" in message
    assert mill.run(input={"keep_columns": ["n"]}).notices["mixed_columns"] == 1
    assert "mixed_columns" not in mill.run(input={"keep_columns": ["prompt"]}).notices


def test_a_skipped_file_can_be_named(mill):
    write_deltalake(mill.folder / "lake", pd.DataFrame({"prompt": ["a", "b"]}))
    DeltaTable(mill.folder / "lake").delete("prompt = 'a'")
    datasets.Dataset.from_dict({"prompt": ["a"]}).save_to_disk(mill.folder / "saved")
    datasets.load_from_disk(mill.folder / "saved").map(lambda row: {"prompt": "b"})
    for folder, expected in {"lake": ["a", "b"], "saved": ["b"]}.items():
        message = mill.run(input={"uri": folder}).result.notices["skipped_unlisted"]["message"]
        name = re.search(r"such as (\S+)\. Name one in input.uri", message)[1]
        assert mill.run(input={"uri": f"{folder}/{name}"})["prompt"] == expected


def test_a_result_can_end_at_a_hidden_marker(mill):
    tokenizer, mill.model = byte_level_tokenizer(), mill.folder / "model"
    random_model("llama").save_pretrained(mill.model)
    tokens, _ = generate_alone(load_reference(mill.model), [5, 6], 8)
    marker = tokenizer.convert_ids_to_tokens(tokens[2])
    tokenizer.add_special_tokens({"additional_special_tokens": [marker]})
    tokenizer.save_pretrained(mill.model)
    settings = {"rows": [{"ids": [5, 6]}], "prompt": {"tokens_column": "ids"}}
    assert "sampling.stop" in mill.run(**settings).result.notices["hidden_markers"]["message"]
    assert mill.run(sampling={"stop": marker}, **settings)["out_token_ids"] == [tokens[: tokens.index(tokens[2]) + 1]]
