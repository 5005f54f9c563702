"""A model split over two processes, which sum through gloo on loopback."""

import gc

import psutil
import pytest

from rowmill.schemas import JobError
from tests.support.agreement import TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.marks import slow_except
from tests.support.mill import read_output
from tests.support.processes import has_ended, part_stamps, running, wait_until
from tests.support.texts import prompts
from tests.support.vision_language import expected_of, saved_model, with_pictures

pytestmark = pytest.mark.usefixtures("in_float32")

SPLIT = {"tensor_parallel": 2}


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    gc.collect()
    assert not [child for child in psutil.Process().children() if "rowmill.backends.torch.follower" in child.cmdline()]


@pytest.mark.parametrize(
    "family", slow_except(["qwen3_next"], ["gpt_neox", "olmo3", "gemma4_text", "gpt_oss", "qwen3_next"])
)
def test_it_gives_transformers_results(mill, zoo, family):
    run = run_rows(mill, zoo.folder(family), **SPLIT)
    assert_matches(run, reference(zoo.folder(family), TINY_PROMPTS), 1e-4)


@pytest.mark.slow
def test_with_images(mill, zoo):
    run = with_pictures(mill, zoo)("qwen3_vl", hardware=SPLIT)
    assert_matches(run, expected_of(saved_model(zoo.root, "qwen3_vl")), 1e-4)


@pytest.mark.slow
def test_a_split_model_keeps_its_bits_in_other_batches_and_after_kill_9(mill):
    rows, sampling = prompts(24), {"temperature": 1, "n": 2, "max_new_tokens": 40}
    unsplit, split = (mill.run(rows, sampling=sampling, hardware=variant) for variant in ({}, SPLIT))
    assert split.result.reproducibility == "row" and split["out_logprob"] != unsplit["out_logprob"]
    assert split.manifest["fingerprint"] != unsplit.manifest["fingerprint"]
    hardware = SPLIT | {"max_batch_rows": 3, "max_batch_tokens": 7, "cache_memory": "20KiB", "threads": 4}
    job, out = (
        mill.job(rows, "out", sampling=sampling, hardware=hardware, output={"rows_per_part": 2}),
        mill.folder / "out",
    )
    with running(job) as process:
        wait_until(lambda: part_stamps(out) or has_ended(process))
        children = process.children(recursive=True)
        process.kill()
    wait_until(lambda: all(map(has_ended, children)), seconds=20)
    assert len(children) >= 2 and not (out / "_SUCCESS").exists()
    assert mill.run(rows, "out", sampling=sampling, hardware=hardware, output={"rows_per_part": 2}).result.rows_reused
    assert read_output(out) == split.table


@pytest.mark.parametrize(
    ("family", "hardware", "message"),
    [
        ("llama", {"tensor_parallel": 3}, "Choose from 1, 2, 4"),
        ("llama", SPLIT | {"batching": "left_pad"}, "hardware.batching is left_pad"),
        ("bloom", SPLIT, "the architecture bloom"),
    ],
)
def test_refusals(mill, zoo, family, hardware, message):
    with pytest.raises(JobError, match=rf"hardware\.tensor_parallel: .*{message}"):
        run_rows(mill, zoo.folder(family), **hardware)
