"""What the self-test finds, and what a job makes of it."""

import json
import os
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from rowmill import backends
from rowmill.backends.devices import find_machine
from rowmill.backends.kernels.cuda import kernels
from rowmill.backends.model.decoders.architectures import read_architecture
from rowmill.backends.model.decoders.shapes import AttentionShape, LayerShape
from rowmill.backends.torch import self_test, verdicts
from rowmill.backends.torch.verdicts import TYPICAL, Verdict, miniature
from rowmill.runner.cli import main
from tests.support.gpu import HALF_TYPES, by_device
from tests.support.marks import slow
from tests.support.models import DECODERS, settings_of

pytestmark = pytest.mark.usefixtures("thin_model", "rehearsals")

DTYPE = HALF_TYPES[0]
SMALL = miniature(replace(TYPICAL, layers=(LayerShape(AttentionShape(1, 1, 16, 16, 1), 64),)))
JOB = {"model": {"dtype": DTYPE}, "hardware": {"accelerator": "cuda"}, "sampling": {"max_new_tokens": 1}}


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def plant(mill, monkeypatch, file, right, wrong):
    """The self-test's process gets a copy of the back ends, with a fault in one kernel."""
    copy = shutil.copytree(Path(backends.__file__).parent, mill.folder / "planted/rowmill/backends")
    path = copy / "kernels/cuda" / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(copy.parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]))


@pytest.mark.parametrize(
    ("file", "right", "wrong", "problem"),
    [
        slow("attention.py", "key <= last[:, None]", "key <= last[:, None] + 1", "are off by"),
        slow("sampler.py", "(counter >> 27)", "(counter >> 28)", "draws other tokens"),
        ("sampler.py", "tl.div_rn(", "tl.no_such_function(", "do not compile or run here"),
    ],
)
def test_a_planted_fault_makes_the_job_fall_back(mill, monkeypatch, log, file, right, wrong, problem):
    plant(mill, monkeypatch, file, right, wrong)
    run = mill.run(["the mill"], **JOB)
    assert (run.manifest["engines"], run.result.reproducibility, run.result.rows_failed) == (["left_pad"], "batch", 0)
    assert any("left-padded batches" in line and problem in line for line in log)
    assert any((mill.folder / "cache").rglob("*.json")) == ("compile" not in problem)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_kernels_pass(gpu, dtype):
    verdict = self_test.self_test(gpu, by_device(replace(SMALL, layers=SMALL.layers[:1]), miniature(TYPICAL)), dtype)
    assert (verdict.level, verdict.problem) == ("row", None)


@pytest.mark.slow
@pytest.mark.parametrize("family", by_device(["gemma4_text", "qwen3_5_moe_text"], DECODERS))
def test_each_architecture_passes(gpu, monkeypatch, family):
    config = AutoConfig.for_model(family, **settings_of(family))
    monkeypatch.setattr(self_test, "TILES", by_device(self_test.TILES[-1:], self_test.TILES))
    monkeypatch.setattr(self_test, "_NEW_TOKENS", by_device(1, 3))
    fp8 = find_machine("cuda").fp8 and "moe" in family
    verdict = self_test.self_test(gpu, miniature(replace(read_architecture(config), fp8=fp8)), DTYPE)
    assert (verdict.level, verdict.problem) == ("row", None)


@pytest.mark.parametrize("level", [slow("batch"), "none"])
def test_other_bits_lower_the_level(gpu, monkeypatch, level):
    logits, calls = kernels.CudaKernels.logits, count()

    def unsteady(self, states, lm_head):
        nudge = len(states) if level == "batch" else next(calls)
        return logits(self, states, lm_head) * (1 + nudge * 2**-20)

    monkeypatch.setattr(kernels.CudaKernels, "logits", unsteady)
    monkeypatch.setattr(self_test, "TILES", self_test.TILES[:2])
    monkeypatch.setattr(self_test, "_NEW_TOKENS", by_device(1, 3))
    assert self_test.self_test(gpu, replace(SMALL, layers=SMALL.layers[:1]), DTYPE).level == level


@pytest.mark.slow
def test_a_lowered_level_is_recorded_and_verified_in_whole_batches(mill, monkeypatch, capsys, log):
    tests = []
    monkeypatch.setattr(verdicts, "_run_in_subprocess", lambda *_: tests.append(1) or Verdict("batch", "other bits"))
    run = mill.run(["the mill", "a river"], **JOB)
    assert (run.manifest["engines"], run.result.reproducibility) == (["packed"], "batch")
    assert main(["verify", str(run.folder), "hardware.accelerator=cuda"]) == 0
    assert "bit for bit" in capsys.readouterr().out
    assert len(tests) == 1
    monkeypatch.setattr("rowmill.backends.devices._version", lambda library: "99")
    mill.run(["the mill"], **JOB)
    assert len(tests) == 2


def test_a_plan_begun_left_padded_finishes_so_once_the_kernels_pass(mill, monkeypatch):
    job, rows = JOB | {"out": "out", "output": {"rows_per_part": 1}}, ["the mill", "a river"]
    monkeypatch.setattr(verdicts, "_run_in_subprocess", lambda *_: Verdict(None, "wrong values"))
    first = mill.run(rows, **job)
    shutil.rmtree(mill.folder / "cache")
    (first.folder / "data/part-00001.parquet").unlink()
    monkeypatch.setattr(verdicts, "_run_in_subprocess", lambda *_: Verdict("row"))
    again = mill.run(rows, **job)
    assert (again.result.rows_computed, again.manifest["engines"], again.table) == (1, ["left_pad"], first.table)


@pytest.mark.parametrize(
    ("verdict", "status", "words"), [(Verdict("row"), 0, "level `row`"), (Verdict(None, "so"), 1, "FAILED")]
)
def test_doctor(monkeypatch, capsys, log, verdict, status, words):
    monkeypatch.setattr(verdicts, "_run_in_subprocess", lambda *_: verdict)
    assert main(["doctor"]) == status
    printed = capsys.readouterr().out
    assert f"self-test {DTYPE}: " in printed and words in printed
    assert main(["doctor", "--json"]) == status
    assert json.loads(capsys.readouterr().out)["versions"]["torch"].startswith(torch.__version__.partition("+")[0])


def test_only_ids_and_log_probabilities_come_back(trusting_mill, gpu, monkeypatch):
    sizes, download = [], type(gpu).download
    monkeypatch.setattr(
        type(gpu), "download", lambda self, tensor: sizes.append(tensor.numel()) or download(self, tensor)
    )
    trusting_mill.run(["the mill", "a river"], **JOB)
    assert max(sizes) == 2 * 3
