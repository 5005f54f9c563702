"""Data in memory gives the rows that it holds, and results find their way back to a frame."""

import base64

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

from rowmill.runner import open_output, run_job
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.chat_templates import HERMES
from tests.support.encoders import file_of, picture, saved
from tests.support.files import read
from tests.support.scripted import chat_model

TEXTS, CHAT = ["the mill", "a wheel"], [{"role": "user", "content": "the mill"}]
ECHO = "def echo(row): return {'echo': row['prompt']}"
FORMS = {
    "series": lambda: pd.Series(TEXTS),
    "array": lambda: np.array(TEXTS),
    "lazy frame": lambda: pl.LazyFrame({"prompt": TEXTS}),
    "categories": lambda: pl.DataFrame({"prompt": TEXTS}, schema={"prompt": pl.Categorical}),
    "mixed column": lambda: pd.DataFrame({"prompt": TEXTS, "other": [1, "a"]}),
    "chats": lambda: [[{"role": "user", "content": text}] for text in TEXTS],
}


def run(mill, data, **sections):
    job = {"model": {"uri": mill.model}, "hardware": {"threads": 1, "accelerator": "cpu"}}
    return run_job(job | ({} if "task" in sections else {"sampling": {"max_new_tokens": 4}}) | sections, data=data)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_a_file_gives(mill, zoo, form):
    chat_model(mill, zoo)
    expected = mill.run(TEXTS, sampling={"max_new_tokens": 4})["out_token_ids"]
    assert run(mill, FORMS[form]()).table()["out_token_ids"].to_pylist() == expected


def test_a_dict_of_single_values_is_one_row(mill):
    assert run(mill, {"prompt": "Why?"}).table()["prompt"].to_pylist() == ["Why?"]


def test_a_bare_chat_is_not_taken_for_rows(mill):
    with pytest.raises(JobError, match=r"Give \[chat\] for one chat"):
        run(mill, CHAT)
    assert run(mill, [{"role": "cook", "prompt": "a"}]).table()["role"].to_pylist() == ["cook"]


def test_a_key_that_the_first_row_lacks(mill):
    assert run(mill, [{"prompt": "a"}, {"prompt": "b", "hint": "c"}]).table()["hint"].to_pylist() == [None, "c"]


def test_a_row_gets_no_other_rows_tools(mill, zoo):
    chat_model(mill, zoo, template=HERMES)
    tools = [[{"name": "find", "parameters": {"properties": {key: {"type": "string"}}}}] for key in ("city", "query")]
    frame = pd.DataFrame({"messages": [CHAT] * 2, "tools": tools})
    alone = [run(mill, [row]).table()["out_token_ids"][0] for row in frame.to_dict("records")]
    assert list(run(mill, frame).table()["out_token_ids"]) == alone


@pytest.mark.parametrize("steps", [{}, {"steps": {"a": {}, "b": {"input": {"where": "prompt != 'd'"}}}}])
def test_results_keep_a_filtered_frames_index(mill, steps):
    frame = pd.DataFrame({"prompt": list("abcd")}, index=[7, 3, 9, 1])
    result = run(mill, frame[frame.prompt != "b"].iloc[::-1], **steps).to_pandas()
    frame["echo"] = result["prompt"]
    assert frame["echo"].fillna("").tolist() == ["a", "", "c", "" if steps else "d"]


def test_a_named_index_in_parquet_is_a_column(tmp_path):
    pd.DataFrame({"prompt": TEXTS}, index=pd.RangeIndex(10, 14, 2, name="id")).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path)[0] == pd.read_parquet(tmp_path / "a.parquet").reset_index().to_dict("records")


def test_large_whole_numbers_beside_a_null_stay_exact(mill, log):
    large, out = 2**53 + 1, mill.folder / "out"
    run(mill, datasets.Dataset.from_dict({"prompt": TEXTS, "n": [large, None]}), output={"uri": out})
    assert int(open_output(out).to_pandas()["n"][0]) == large
    for name in ("a.csv", "a.jsonl"):
        assert main(["export", str(out), str(mill.folder / name)]) == 0
        assert str(large) in (mill.folder / name).read_text()


def test_images_in_any_form_and_in_any_step(mill, monkeypatch):
    saved(mill.folder / "model", "ViTForImageClassification", num_labels=5)
    mill.model, task, pictures = mill.folder / "model", {"kind": "classify"}, [picture(0), picture(1)]
    names = ["0.png", "1.png"]
    for name, image in zip(names, pictures, strict=True):
        image.save(mill.folder / name)
    expected = mill.run([{"image": name} for name in names], task=task)["out_logits"]
    monkeypatch.chdir(mill.folder)
    encoded = [base64.b64encode(file_of(image)).decode() for image in pictures]
    for cells in (names, [mill.folder / name for name in names], pictures, encoded):
        assert run(mill, pd.DataFrame({"image": cells}), task=task).table()["out_logits"].to_pylist() == expected
    steps = {"a": {"sql": "select * from input"}, "b": {"task": task}}
    mill.steps([{"image": name} for name in names], steps, sampling=None)
    assert pq.read_table(mill.folder / "out/b/data")["b_logits"].to_pylist() == expected


def test_the_index_is_followed_through_a_function_and_never_guessed_after_a_query(mill):
    frame = pd.DataFrame({"prompt": list("abc")}, index=[1, 2, 0])
    python = f"{mill.write('own.py', ECHO)}:echo"
    steps = {"a": {"input": {"where": "prompt != 'a'"}}, "b": {"python": python}, "c": {"sql": "select echo from b"}}
    result = run(mill, frame, steps=steps)
    assert result.steps["b"].to_pandas()["echo"].to_dict() == {2: "b", 0: "c"}
    assert result.to_pandas()["echo"].tolist() == ["b", "c"]
    assert not set(result.to_pandas().index) & set(frame.index)
