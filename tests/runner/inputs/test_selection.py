from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rowmill.runner import verify_output
from rowmill.runner.execute import EXECUTORS
from rowmill.runner.inputs.chunking import Chunker
from rowmill.schemas import Job, JobError
from tests.support.files import read, written
from tests.support.marks import slow
from tests.support.thread_workers import ThreadExecutor

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
ROWS = [{"prompt": f"row {at}. " * (1 + at % 4), "lang": ["en", "de", None][at % 3], "n": at} for at in range(20)]
SAMPLED = {"sampling": {"temperature": 1, "n": 2}}


def chunker(model, **chunk):
    return Chunker(Job(input={"uri": "x", "chunk": chunk}, model={"uri": model}, output={"uri": "o"}), None)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_where_leaves_the_other_rows_as_they_were(mill, form):
    pq.write_table(pa.Table.from_pylist(ROWS), mill.folder / "rows.parquet", row_group_size=3)
    whole, source = (
        mill.run(ROWS, **SAMPLED).table.to_pylist(),
        {"uri": f"rows.{form}", "where": "LANG = 'en' or n > 17"},
    )
    some = mill.run(input=source, output={"rows_per_part": 3}, **SAMPLED)
    assert some.table.to_pylist() == [row for row in whole if row["lang"] == "en" or row["n"] > 17]
    assert some.notices == {"filtered_rows": 12} and verify_output(some.folder)["problems"] == []
    few = mill.run(input=source | {"limit": 3, "keep_columns": []}, metrics=[{"kind": "mean", "column": "n"}])
    assert (few["out_row"], few.result.metrics[0]["value"], few.notices) == ([0, 3, 6], 3, {"filtered_rows": 4})
    assert verify_output(few.folder)["problems"] == []
    assert mill.run(input=source | {"where": "false"}).notices == {"filtered_rows": 20, "empty_input": 0}


def test_a_line_that_cannot_be_read_is_still_reported(mill):
    mill.write("rows.jsonl", '{"prompt": "a", "n": 1}\n{"prompt": \n{"prompt": "b", "n": 2}\n')
    run = mill.run(input={"where": "n = 2", "chunk": {"column": "prompt"}})
    assert (run["out_row"], run.error_codes[1]) == ([1, 2], None) and run.error_codes[0]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("language = 'en'", "language"),
        ("lang > 3", "needs a cast"),
        ("random() < 0.5", "other rows each time"),
        ("n > avg(n)", "aggregate"),
        ("row_number() over () < 3", "window"),
        ("n in (select max(n) from rowmill_rows)", "has no table"),
        ("true); select (1", "only one SELECT"),
    ],
)
def test_where_refusals(mill, where, message):
    with pytest.raises(JobError, match=f"input.where: .*{message}"):
        mill.run(ROWS, input={"where": where})


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("tokens", "overlap"), [slow(8, 0), (12, 5)])
def test_pieces_fit_and_lose_nothing(model, tokens, overlap):
    cutter, tokenizer = chunker(model, tokens=tokens, overlap=overlap), AutoTokenizer.from_pretrained(model)
    words = st.sampled_from(["mill", " wheel", ". ", "\n\n", "\n", " ", "水車。", "😀", "x" * 150, " " * 90, "é!"])

    @given(st.lists(words, max_size=60).map("".join))
    def check(text):
        spans = cutter.spans(text, {})
        assert all(len(tokenizer.tokenize(text[start:end])) <= tokens for start, end in spans)
        assert not text[: spans[0][0]].strip() and not text[spans[-1][1] :].strip()
        for (first, end), (start, last) in pairwise(spans):
            assert first < start and end < last and not text[end:start].strip()
            assert len(tokenizer.tokenize(text[start:end])) <= overlap

    check()


def test_pieces_end_with_paragraphs_and_else_with_sentences():
    sentence = "The wheel turns all day. "
    text = f"{sentence * 2}\n\n{sentence * 5}"
    pieces = [text[start:end] for start, end in chunker(MODELS[0], tokens=20).spans(text, {})]
    assert pieces == [sentence * 2 + "\n\n", sentence * 3, sentence * 2]
    (_, end), (start, _), *_ = chunker(MODELS[0], tokens=20, overlap=4).spans(sentence * 9, {})
    assert (sentence * 9)[start:end] == "all day. "


@pytest.mark.parametrize("form", ["jsonl", slow("parquet")])
def test_a_piece_is_a_row_with_its_own_identity(mill, monkeypatch, form):
    pq.write_table(pa.Table.from_pylist(ROWS), mill.folder / "rows.parquet", row_group_size=3)
    source = {"uri": f"rows.{form}", "where": "n != 1", "id_column": "n", "chunk": {"column": "prompt", "tokens": 9}}
    run = mill.run(ROWS, input=source, **SAMPLED)
    pieces = run.table.select(["prompt", "n", "chunk_index", "chunk_start", "chunk_end"]).to_pylist()[::2]
    assert len(pieces) > 25 and run["out_row"] == run["n"] and verify_output(run.folder)["problems"] == []
    assert all(ROWS[own["n"]]["prompt"][own["chunk_start"] : own["chunk_end"]] == own["prompt"] for own in pieces)
    monkeypatch.setitem(EXECUTORS, "local", ThreadExecutor)
    assert mill.run(input=source, output={"rows_per_part": 4}, **SAMPLED).table == run.table
    assert mill.run(pieces, input={"id_column": ["n", "chunk_index"]}, **SAMPLED)["out_key"] == run["out_key"]


def test_each_text_file_is_a_document(tmp_path):
    files = {
        "a.md": "# Ünï\r\n\r\ntext",
        "b/c.txt": "wide".encode("utf-16"),
        "b/empty": "",
        "d.dat": b"\1\0\0\0\0\2\xff",
    }
    for name, data in (files | {"f.png": "", ".git/config": "hidden"}).items():
        written(tmp_path, name, data)
    values, table = read(tmp_path, format="documents")
    assert table.to_pydict() == {"path": list(files), "text": ["# Ünï\n\ntext", "wide", "", None]}
    assert values[3] == "bad_encoding"


def test_a_documents_text_is_its_prompt(mill):
    mill.write("notes/a.md", "the mill")
    assert mill.prompts(None, input={"uri": "notes", "format": "documents"}) == ["the mill"]


@pytest.mark.parametrize("prompt", [{"column": "text"}, {"template": "A passage of {{ title }}: {{ text }}"}])
def test_default_pieces_fit_the_embedder_with_their_template(mill, prompt):
    rows = [{"text": "word " * 600, "title": "a long title " * count} for count in (1, 20)]
    run = mill.run(rows, input={"chunk": {}}, prompt=prompt, model={"uri": MODELS[1]}, task={"kind": "embed"})
    assert set(run["out_truncated_tokens"]) == {0} and 250 <= max(run["out_prompt_tokens"]) <= 256
    assert "".join(run["text"]) == "word " * 1200


@pytest.mark.slow
def test_a_danda_ends_a_sentence():
    sentence = "चक्की दिन भर चलती है। "
    tokens = len(AutoTokenizer.from_pretrained(MODELS[0]).tokenize(sentence))
    spans = chunker(MODELS[0], tokens=tokens * 3 // 2).spans(sentence * 3, {})
    assert [(sentence * 3)[start:end] for start, end in spans] == [sentence] * 3


def test_where_is_not_troubled_by_columns_that_duckdb_lacks(mill):
    odd = {"half": pa.array([1, 2], pa.float16()), "wide": pa.array([1, 2], pa.decimal256(50))}
    pq.write_table(pa.table({"prompt": ["a", "b"]} | odd), mill.folder / "a.parquet")
    run = mill.run(input={"uri": "a.parquet", "where": "prompt = 'b'"})
    assert (run["prompt"], run["half"], run["wide"]) == (["b"], [2], [2])
