import datasets
import pytest

from rowmill.runner import open_output
from rowmill.runner.cli import main


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides", "columns"),
    [
        ("synthetic", ["input.limit=2"], ["id", "question", "answer"]),
        ("grid", ["input.limit=4"], ["model.uri", "params.lead", "metric", "value"]),
        ("documents", [], ["path", "text", "chunk_index", "out_embedding"]),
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
