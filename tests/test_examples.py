from pathlib import Path

import pytest

from rowmill.runner import run_job
from rowmill.schemas import load_job
from tests.support.chat_templates import HERMES, cutting_thoughts
from tests.support.encoders import saved
from tests.support.marks import slow_except
from tests.support.scripted import chat_model
from tests.support.vision_language import saved_model

# tests/runner/graph/test_starters.py runs the others.
EXAMPLES = sorted(
    path
    for path in (Path(__file__).parents[1] / "jobs").glob("*.yaml")
    if path.stem not in ("synthetic", "grid", "documents", "agent", "chats")
)
QUICK = [path for path in EXAMPLES if path.stem in ("quickstart", "classify", "few-shot-maths", "tool-calls")]
# To spare the downloads, these run on tiny models of the same class.
STAND_INS = {
    "seq2seq": "T5ForConditionalGeneration",
    "classify": "DistilBertForSequenceClassification",
    "fill-mask": "DistilBertForMaskedLM",
    "images": "ResNetForImageClassification",
}


@pytest.mark.parametrize("example", slow_except(QUICK, EXAMPLES), ids=lambda path: path.stem)
def test_each_example_runs(mill, zoo, example):
    overrides = [f"output.uri={mill.folder}/out", "input.limit=2"]
    if example.stem == "gpt-j":
        overrides += [f"model.uri={zoo.folder('gptj')}", "hardware.tensor_parallel=4"]
    if example.stem == "pictures":
        overrides.append(f"model.uri={saved_model(zoo.root, 'idefics3')}")
    if example.stem in ("reasoning", "tool-calls"):
        chat_model(mill, zoo, ["<think>", "</think>"], template=cutting_thoughts(HERMES))
        overrides.append(f"model.uri={mill.model}")
    if example.stem in STAND_INS:
        saved(mill.folder / "model", STAND_INS[example.stem])
        overrides.append(f"model.uri={mill.folder}/model")
    if load_job(example).task.kind == "generate" and example.stem not in ("structured", "reasoning"):
        overrides.append("sampling.max_new_tokens=4")
    job = load_job(example, overrides)
    result = run_job(job)
    assert (result.rows, result.rows_failed) == (2 * job.sampling.n, 0)
    assert [metric["value"] is None for metric in result.metrics] == [False] * len(job.metrics)
