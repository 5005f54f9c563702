"""What a message advises works."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.files import read, written
from tests.support.inference_servers import mock_server, served
from tests.support.models import generate_alone, load_reference, random_model
from tests.support.texts import byte_level_tokenizer

CHAT = [{"role": "user", "content": "a"}]
# The input file, what it holds, the advice, and the settings that follow it.
FILES = [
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
    ({"prompt": "a"}, {"input": {"format": "openai_batch"}}, "or remove input.format", {"input": {}}),
    ({"prompt": "é"}, {"input": {"encoding": "utf-16"}}, "Set input.encoding", {"input": {"encoding": "utf-8"}}),
    ({"messages": CHAT}, {"prompt": {"chat": False}}, "or use prompt.template", {"prompt": {"template": "a"}}),
    (
        {"prompt": "a"},
        {"task": {"kind": "classify"}},
        "use choose",
        {"task": {"kind": "choose", "choices": ["a", "b"]}},
    ),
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
        {"sampling": {"n": 2, "temperature": 1}},
    ),
]


@pytest.mark.parametrize(("name", "data", "advice", "settings"), FILES, ids=[each[2] for each in FILES])
def test_for_a_file(mill, name, data, advice, settings):
    written(mill.folder, name, data)
    prompt = {"template": "{{ row | tojson }}"}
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


@pytest.mark.parametrize("data", [b"prompt\xff\na\n", b"prompt\n\xe8\n" + b"a" * (1 << 21) + "\né\n".encode()], ids=len)
def test_an_encoding_can_be_named_for_mixed_bytes(tmp_path, data):
    path = written(tmp_path, "a.csv", data)
    with pytest.raises(JobError, match=r"Set input\.encoding"):
        read(path, encoding="auto" if len(data) > 99 else "utf-8")
    assert all(isinstance(row, dict) for row in read(path, encoding="latin-1")[0])


def test_a_shard_with_other_input_waits_for_a_whole_run(mill):
    settings = {"out": "out", "output": {"rows_per_part": 1}}
    mill.run(["a", "b"], shard=(0, 2), **settings)
    with pytest.raises(JobError, match="run once without --shard"):
        mill.run(["a", "c"], shard=(1, 2), **settings)
    assert mill.run(**settings)["prompt"] == ["a", "c"]


def test_a_moved_model_can_be_named_for_verify(mill, capsys):
    mill.model = shutil.copytree(original := mill.model, mill.folder / "model")
    folder = str(mill.run(["a"]).folder)
    random_model("llama", seed=1).save_pretrained(mill.model)
    assert main(["verify", folder]) != 0
    assert "as in model.uri=FOLDER" in "".join(capsys.readouterr())
    assert main(["verify", folder, f"model.uri={original}"]) == 0


def test_a_format_can_be_named_for_export(mill, capsys):
    command = ["export", str(mill.run(["a"]).folder), str(file := mill.folder / "a.txt")]
    assert main(command) == 2 and "Add --format parquet, csv" in capsys.readouterr().err
    assert main([*command, "--format", "csv"]) == 0 and file.read_text("utf-8-sig").startswith("prompt,")


def test_a_column_that_has_no_text_can_be_left_out(mill, capsys):
    pq.write_table(
        pa.table({"prompt": ["a"], "span": pa.array([[("a", 2**62)]], pa.map_(pa.string(), pa.duration("s")))}),
        mill.folder / "a.parquet",
    )
    file = str(mill.folder / "a.csv")
    run = mill.run(input={"uri": "a.parquet"})
    assert main(["export", str(run.folder), file]) == 2 and "--columns" in capsys.readouterr().err
    assert main(["export", str(run.folder), file, "--columns", "prompt,out_text"]) == 0


def test_a_model_with_its_own_code_can_be_trusted(mill):
    expected = mill.run(["a"], hardware={"batching": "left_pad"})["out_token_ids"]
    mill.model = shutil.copytree(mill.model, mill.folder / "model")
    (mill.model / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (config := mill.model / "config.json").write_text(json.dumps(json.loads(config.read_text()) | own))
    with pytest.raises(JobError, match=r"set model\.trust_remote_code: true"):
        mill.run()
    assert mill.run(model={"trust_remote_code": True})["out_token_ids"] == expected


def test_float32_mends_logits_that_overflow(mill):
    model, mill.model = random_model("llama"), mill.folder / "model"
    model.model.layers[0].mlp.up_proj.weight.data *= 1e5
    model.save_pretrained(mill.model)
    byte_level_tokenizer().save_pretrained(mill.model)
    padded = mill.run(["a mill"], model={"dtype": "float16"}, hardware={"batching": "left_pad"})
    assert "Try model.dtype: float32" in padded["out_error"][0]
    assert mill.run(model={"dtype": "float32"}).result.ok and mill.run(model={"dtype": "float16"}).result.ok


def test_a_smaller_cache_fits(mill, monkeypatch):
    reserve = CpuKernels.reserve

    def within_memory(self, blocks, states=0):
        if blocks > 100:
            raise MemoryError
        reserve(self, blocks, states)

    monkeypatch.setattr(CpuKernels, "reserve", within_memory)
    with pytest.raises(JobError, match=r"smaller model\.dtype or hardware\.cache_memory"):
        mill.run(["a"], hardware={"cache_memory": "1GB"})
    assert mill.run(hardware={"cache_memory": "100KB"}).result.ok


def test_fewer_tokens_keep_a_batch_whole(mill, monkeypatch, log):
    forward = PackedDecoder.forward

    def within_memory(self, batch):
        if batch.num_tokens > 32:
            raise MemoryError
        return forward(self, batch)

    monkeypatch.setattr(PackedDecoder, "forward", within_memory)
    assert mill.run(["stone " * 60]).result.counters["batches_split"]
    assert any("Lower hardware.max_batch_tokens" in line for line in log)
    assert not mill.run(hardware={"max_batch_tokens": 32}).result.counters.get("batches_split")


def test_for_a_server(mill):
    with mock_server() as mock:
        settings = served(mock.url) | {"task": {"kind": "embed"}}
        with pytest.raises(JobError, match=r"Use prompt\.column or prompt\.template"):
            mill.run([{"messages": CHAT}], **settings)
        assert mill.run(prompt={"template": "{{ messages[0].content }}"}, **settings).result.ok
        mill.run(["a"], prompt={"chat_options": {"enable_thinking": False}}, **served(mock.url))
        assert mock.seen[-1][2]["chat_template_kwargs"] == {"enable_thinking": False}


def test_an_address_that_held_a_secret_can_be_given_again(mill, capsys):
    with mock_server() as mock:
        url = mock.url.replace("//", "//user:password@")
        stored = str(mill.run(["a"], **served(url)).folder / "_rowmill/job.yaml")
        command = ["run", stored, f"output.uri={mill.folder / 'again'}"]
        assert main(command) == 2 and "Add hardware.server.urls=URL" in capsys.readouterr().err
        assert main([*command, f"hardware.server.urls={url}"]) == 0


def test_each_extra_that_a_message_names_exists():
    root = Path(__file__).parents[3]
    source = "".join(
        path.read_text() for top in ("backends", "runner", "schemas") for path in (root / top).rglob("*.py")
    )
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"lora", "delta", "ray"} <= set(re.findall(r"`(\w+)` extra", source)) <= set(extras)
    for extra, package in re.findall(r"`(\w+)` extra, or: pip install ([\w-]+)", source):
        assert any(requirement.startswith(package) for requirement in extras[extra])
