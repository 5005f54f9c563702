import json
import os
import subprocess
import sys

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

from rowmill.runner import lm_eval
from rowmill.runner.lm_eval import RowmillLM
from rowmill.schemas import JobError
from tests.support.scripted import chat_model, follow
from tests.support.texts import BOS

TEXT = "The miller opens the sluice gate, and the wheel begins to turn. "


def asked(kind, *arguments):
    return [Instance(kind, {}, each, at) for at, each in enumerate(arguments)]


def test_each_kind_of_request_gets_the_answer_of_the_harnesss_own_model(mill, zoo):
    chat_model(mill, zoo)
    ours, theirs = (kind(str(mill.model), max_length=48, device="cpu", dtype="float32") for kind in (RowmillLM, HFLM))
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    prompt = ours.apply_chat_template(chat)
    assert prompt == theirs.apply_chat_template(chat)
    pairs = asked(
        "loglikelihood", ("", "The"), ("a mill ", "wheel"), (TEXT * 4, " the"), (prompt, "So"), ("a mill", " b")
    )
    for (value, greedy), expected in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
        assert (value, greedy) == (pytest.approx(expected[0], abs=1e-3), expected[1])
    documents = asked("loglikelihood_rolling", (TEXT * 5,), ("short",))
    assert ours.loglikelihood_rolling(documents) == pytest.approx(theirs.loglikelihood_rolling(documents), rel=1e-5)
    free = {"until": [], "max_gen_toks": 12}
    stop = theirs.generate_until(asked("generate_until", ("a mill", free)))[0][4:6]
    prompts = asked("generate_until", (TEXT * 4, free), ("a mill", free | {"until": [stop]}), (prompt, free))
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    with pytest.raises(JobError, match="num_beams"):
        ours.generate_until(asked("generate_until", ("a", {"num_beams": 4})))
    with pytest.raises(JobError, match="has no parallelize"):
        RowmillLM(str(mill.model), parallelize=True)


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [True, False])
def test_the_harnesss_command_runs_a_task(mill, monkeypatch, log, in_process):
    rows = mill.write_rows([{"q": f"question {at}", "gold": at % 2} for at in range(6)])
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "gold"}
    task["dataset_kwargs"]["cache_dir"] = str(mill.folder / "cache")
    mill.write("tasks/own.yaml", json.dumps(task | {"doc_to_choice": ["a", "b"], "metric_list": [{"metric": "acc"}]}))
    arguments = ["--model", "rowmill", "--tasks", "tasks/own.yaml", "--output_path", "found"]
    arguments += ["--model_args", f"pretrained={mill.model},hardware.threads=1"]
    monkeypatch.chdir(mill.folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if in_process:
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr(sys, "argv", ["lm_eval", *arguments])
        assert lm_eval.main() == 0
    else:
        command = [sys.executable, "-P", "-m", "rowmill.runner.lm_eval", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
    (found,) = (json.loads(file.read_text()) for file in mill.folder.glob("found/*/results*.json"))
    by_job = mill.run(task={"kind": "choose", "choices": ["a", "b"]}, metrics=[{"kind": "accuracy", "target": "gold"}])
    assert found["results"]["own"]["acc,none"] == pytest.approx(by_job.result.metrics[0]["value"])


def test_what_has_been_answered_is_cached_before_a_failure(mill, monkeypatch):
    monkeypatch.setattr(lm_eval, "_FIRST_ROUND_ROWS", 2)
    ours, requests = RowmillLM(str(mill.model)), asked("loglikelihood", *((each, " mill") for each in "abcde"))
    cached, run = CachingLM(ours, str(mill.folder / "cache.db")), ours._engine.run

    def only_once(*arguments, **options):
        monkeypatch.setattr(ours._engine, "run", None)
        return run(*arguments, **options)

    monkeypatch.setattr(ours._engine, "run", only_once)
    with pytest.raises(TypeError):
        cached.loglikelihood(requests)
    assert len(cached.dbdict) == 2


def test_a_bos_token_is_added_on_request(mill):
    usual, with_bos = (RowmillLM(str(mill.model), add_bos_token=each).tok_encode("a mill") for each in (None, True))
    assert with_bos == [BOS, *usual]


@pytest.mark.parametrize("by_id", [False, True])
def test_a_special_token_may_end_the_thought(mill, zoo, monkeypatch, by_id):
    tokenizer = chat_model(mill, zoo, special=["</think>"])
    follow(monkeypatch, tokenizer, {"q": "x\n\ny</think>\n\n4\n\nNext</s>"})
    ours = RowmillLM(str(mill.model), think_end_token=tokenizer.encode("</think>")[0] if by_id else "</think>")
    assert ours.generate_until(asked("generate_until", ("q", {"until": ["\n\n"]}))) == ["4"]


def test_a_numbered_gpu_is_the_only_one_that_workers_see(mill, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    ours, seen = RowmillLM(str(mill.model), device="cuda:1", **{"hardware.accelerator": "cpu"}), []
    run = ours._engine.run
    monkeypatch.setattr(
        ours._engine, "run", lambda *a, **k: seen.append(os.environ["CUDA_VISIBLE_DEVICES"]) or run(*a, **k)
    )
    ours.loglikelihood(asked("loglikelihood", ("a", " mill")))
    assert (seen, os.environ["CUDA_VISIBLE_DEVICES"]) == (["6"], "4,6")
