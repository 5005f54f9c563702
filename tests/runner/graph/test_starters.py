import shutil
import subprocess
from itertools import pairwise, product

import datasets
import pypdfium2
import pytest

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.schemas import load_job
from tests.support.encoders import saved
from tests.support.recordings import noise, save_whisper, wav


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides", "columns"),
    [
        ("synthetic", ["input.limit=2"], ["id", "question", "answer"]),
        ("grid", ["input.limit=4"], ["model.uri", "params.lead", "metric", "value"]),
        ("documents", [], ["question", "rank", "path", "page", "text", "score"]),
    ],
)
def test_each_starter_runs_as_it_is_written(mill, name, overrides, columns):
    assert main(["init", str(mill.folder / "new"), "--starter", name]) == 0
    assert main(["run", str(mill.folder / "new/job.yaml"), *overrides]) == 0
    table = open_output(mill.folder / "new/out" / name).table(columns)
    assert len(table) and not any(column.null_count for column in table.columns)


@pytest.mark.slow
def test_the_agent_starter_solves_requests_with_two_calls(mill):
    assert main(["init", str(mill.folder / "new"), "--starter", "agent"]) == 0
    assert main(["run", str(mill.folder / "new/job.yaml"), "input.limit=3"]) == 0
    rows = open_output(mill.folder / "new/out/agent").table().to_pylist()
    assert any(row["out_reward"] == 1 and len(row["out_tool_calls"]) == 2 for row in rows)


def test_the_documents_starter_keeps_file_and_page_and_computes_only_what_is_new(mill):
    folder = mill.folder / "new"
    assert main(["init", str(folder), "--starter", "documents"]) == 0
    saved(mill.folder / "embedder", "BertModel", max_position_embeddings=256)
    saved(mill.folder / "reranker", "BertForSequenceClassification", max_position_embeddings=256, num_labels=1)
    models = [f"model.uri={mill.folder}/embedder", f"steps.rerank.model.uri={mill.folder}/reranker"]
    save_whisper(mill.folder / "whisper")
    models.append(f"steps.heard.model.uri={mill.folder}/whisper")
    chunks = [f"steps.{name}.input.chunk.tokens=96" for name in ("written", "spoken")]
    job = load_job(folder / "job.yaml", [*models, *chunks])
    rows = (result := run_job(job)).table().to_pylist()
    assert result.ok and not result.notices
    assert [(row["id"], row["rank"]) for row in rows] == list(product(range(1, 5), range(1, 11)))
    assert all(a["score"] >= b["score"] for a, b in pairwise(rows) if a["id"] == b["id"])
    pages = {(path.name, 1): path.read_text() for path in (folder / "data/notes").glob("*.md")}
    for number, page in enumerate(pypdfium2.PdfDocument(folder / "data/notes/bees.pdf"), 1):
        pages["bees.pdf", number] = page.get_textpage().get_text_bounded().replace("\r\n", "\n")
    assert all(row["text"] in pages[row["path"], row["page"]] for row in rows)
    assert {row["path"] for row in rows} == {"bees.pdf", "bread.md", "water-mills.md"}

    (folder / "data/notes/a.txt").write_text("A short note that comes first.")
    computed = {name: step.rows_computed for name, step in run_job(job).steps.items()}
    assert (computed["written"], computed["asked"]) == (1, 0) and computed["rerank"] <= 4
    assert verify_output(folder / "out/documents/top")["ok"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to make speech")
def test_the_documents_starter_takes_any_mix_of_files_and_reports_those_that_fail(mill, capsys):
    assert main(["init", str(mill.folder / "new"), "--starter", "documents"]) == 0
    job, notes = mill.folder / "new/job.yaml", mill.folder / "new/data/notes"
    mill.write_rows([{"id": 1, "question": "When should apple trees be pruned?"}], "new/data/searches.jsonl")
    written = run_job(job).table()

    speech = "Prune apple trees in late winter, before the buds open."
    subprocess.run(["espeak-ng", "-s", "140", "-w", notes / "apples.wav", speech], check=True)
    (notes / "silence.wav").write_bytes(wav(noise(2, 0)))
    best = (result := run_job(job)).table().to_pylist()[0]
    assert (best["path"], best["page"], best["start"]) == ("apples.wav", None, 0)
    assert "winter" in best["text"] and result.ok and result.steps["written"].rows_computed == 0

    for name in ("apples.wav", "silence.wav"):
        (notes / name).rename(mill.folder / name)
    assert (result := run_job(job)).table() == written
    assert not any(result.steps[name].rows_computed for name in ("written", "heard", "spoken"))

    shutil.rmtree(notes)
    notes.mkdir()
    (mill.folder / "apples.wav").rename(notes / "apples.wav")
    assert (result := run_job(job)).ok and result.table()["path"].to_pylist() == [best["path"]]

    for name in ("torn.mp3", "torn.pdf"):
        (notes / name).write_bytes(b"\0 neither sound nor pages")
        assert [main(["run", str(job)]) for _ in range(2)] == [3, 3]
        capsys.readouterr()
        main(["show", str(mill.folder / "new/out/documents"), "--errors"])
        assert name in capsys.readouterr().out
        assert open_output(mill.folder / "new/out/documents").table()["path"].to_pylist() == [best["path"]]
        (notes / name).unlink()
        assert (result := run_job(job, overwrite=True)).ok and result.steps["heard"].rows_computed == 0


def test_trl_loads_the_export_of_the_chats_starter(mill, agent):
    import trl  # It takes seconds.

    agent(calls=[])
    assert main(["init", str(mill.folder / "new"), "--starter", "chats"]) == 0
    assert main(["run", str(mill.folder / "new/job.yaml"), f"model.uri={mill.model}"]) == 0
    assert main(["export", str(mill.folder / "new/out/chats"), str(mill.folder / "chats.jsonl")]) == 0
    chats = datasets.Dataset.from_json(str(mill.folder / "chats.jsonl"), cache_dir=str(mill.folder))
    settings = trl.SFTConfig(mill.folder / "sft", use_cpu=True, bf16=False, report_to="none")
    trainer = trl.SFTTrainer(str(mill.model), settings, train_dataset=chats)
    texts = trainer.processing_class.batch_decode(trainer.train_dataset["input_ids"][:])
    assert [(text.count("<|user|>"), text.count("<|assistant|>")) for text in texts] == [(2, 2)] * 16
