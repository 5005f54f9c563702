"""Level `row`: nothing about how a job runs changes a bit of its results."""

import random
from collections import Counter

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.runner.execute import EXECUTORS
from rowmill.runner.execute.local import LocalExecutor
from tests.support.marks import slow, slow_except
from tests.support.models import DECODERS
from tests.support.texts import prompts

ROWS = [{"id": f"r{index}", "prompt": text} for index, text in enumerate(prompts(20))]
SAMPLINGS = {
    "greedy": {"max_new_tokens": 20},
    "sampled": {"max_new_tokens": 20, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2, "n": 3},
}


def run_with(mill, sampling, rows=ROWS, rows_per_part="auto", model=None, **hardware):
    return mill.run(
        rows,
        input={"id_column": "id"},
        model={"uri": str(model or mill.model)},
        sampling=SAMPLINGS[sampling],
        hardware=hardware,
        output={"rows_per_part": rows_per_part},
    )


def bits(run):
    assert run.result.reproducibility == "row"
    assert not any(run["out_error"])
    logprobs = [logprob.hex() for logprob in run["out_logprob"]]
    return sorted(zip(run["id"], run["out_sample_index"], run["out_token_ids"], logprobs, strict=True))


def rows_per_step(run):
    return run.result.counters["step_rows"] / run.result.counters["steps"]


@pytest.fixture(params=SAMPLINGS)
def sampling(request):
    return request.param


@pytest.mark.parametrize("family", slow_except(["gpt2"], ["llama", "gpt2", "gpt_neox", "mistral", "qwen3"]))
@pytest.mark.parametrize("sampling", slow_except(["greedy"], SAMPLINGS))
def test_batch_rows(mill, zoo, sampling, family):
    one, five, many = (run_with(mill, sampling, model=zoo.folder(family), max_batch_rows=n) for n in (1, 5, 64))
    assert rows_per_step(one) == 1 < rows_per_step(five) <= 5 < rows_per_step(many)
    assert bits(one) == bits(five) == bits(many)


@pytest.mark.parametrize("family", slow_except(["mistral"], ["llama", "mistral"]))
def test_token_budget(mill, zoo, sampling, family):
    small, large = (run_with(mill, sampling, model=zoo.folder(family), max_batch_tokens=n) for n in (7, 2048))
    per_step = [run.result.counters["tokens_computed"] / run.result.counters["steps"] for run in (small, large)]
    assert per_step[0] <= 7 < per_step[1]
    assert bits(small) == bits(large)


@pytest.mark.parametrize("family", slow_except(["qwen3_5_moe_text"], DECODERS))
def test_each_architecture(mill, zoo, family):
    variants = [
        {}, {"max_batch_rows": 1}, {"max_batch_rows": 5, "threads": 3}, {"max_batch_tokens": 7},
        {"prefix_sharing": False}, {"cache_memory": "150KiB"},
    ]  # fmt: skip
    runs = [run_with(mill, "sampled", ROWS[:8], model=zoo.folder(family), **each) for each in variants]
    usual, alone, _, small, apart, tight = (Counter(run.result.counters) for run in runs)
    assert alone["steps"] == alone["step_rows"] and small["tokens_computed"] <= 7 * small["steps"]
    assert usual["tokens_computed"] + 80 < apart["tokens_computed"]
    assert tight["evicted_blocks"] + tight["preemptions"] > 0
    assert all(bits(run) == bits(runs[0]) for run in runs)


def test_a_recurrent_model_goes_on_after_preemption(mill, zoo):
    # Its states are small beside its keys and values, so that blocks run out before slots do.
    model = zoo.folder("qwen3_5_text", linear_key_head_dim=4, linear_value_head_dim=4)
    roomy, tight = (run_with(mill, "sampled", model=model, cache_memory=size) for size in ("auto", "90KiB"))
    assert tight.result.counters["preemptions"] > 0 < roomy.result.counters["state_snapshots"]
    assert bits(roomy) == bits(tight)


def test_prefix_sharing(mill, sampling):
    shared, separate = (run_with(mill, sampling, prefix_sharing=sharing) for sharing in (True, False))
    assert separate.result.counters["tokens_computed"] - shared.result.counters["tokens_computed"] > 250
    assert shared.result.counters["prefix_hit_tokens"] - separate.result.counters["prefix_hit_tokens"] > 250
    assert bits(shared) == bits(separate)


@pytest.mark.parametrize(
    ("width", "activation"), [slow(100, "gelu"), slow(1536, "silu"), (2560, "silu"), slow(2560, "gelu_new")]
)
@pytest.mark.parametrize("sampling", slow_except(["greedy"], SAMPLINGS))
def test_threads(mill, zoo, sampling, width, activation):
    model = zoo.folder("llama", intermediate_size=width, hidden_act=activation)
    found = []
    for threads in range(1, 8):
        run = run_with(mill, sampling, ROWS[:7], model=model, threads=threads, max_batch_rows=threads)
        assert numba.get_num_threads() == threads
        found.append(bits(run))
    assert all(each == found[0] for each in found)


def with_two_workers(mill, monkeypatch, sampling, **settings):
    with monkeypatch.context() as patch:
        patch.setitem(EXECUTORS, "local", LocalExecutor)
        run = run_with(mill, sampling, data_parallel=2, **settings)
    assert run.result.workers == 2
    return run


@pytest.mark.slow
def test_workers(mill, monkeypatch, sampling):
    one, two = run_with(mill, sampling, rows_per_part=4), with_two_workers(mill, monkeypatch, sampling, rows_per_part=4)
    assert one.table == two.table
    assert bits(one) == bits(two)


def test_part_size(mill, sampling):
    small, large = (run_with(mill, sampling, rows_per_part=size) for size in (3, 64))
    assert [len(run.manifest["parts"]) for run in (small, large)] == [7, 1]
    assert bits(small) == bits(large)


@pytest.mark.parametrize("cache_memory", [slow("68KiB"), "1KiB"])
@pytest.mark.parametrize("sampling", slow_except(["greedy"], SAMPLINGS))
def test_tight_cache(mill, sampling, cache_memory):
    roomy, tight = run_with(mill, sampling), run_with(mill, sampling, cache_memory=cache_memory)
    assert not {"evicted_blocks", "preemptions"} & roomy.result.counters.keys()
    assert tight.result.counters["evicted_blocks"] > 0
    assert tight.result.counters["preemptions"] > 0
    assert bits(roomy) == bits(tight)


def test_shuffled_input(mill, sampling):
    ordered, shuffled = run_with(mill, sampling), run_with(mill, sampling, random.Random(0).sample(ROWS, len(ROWS)))
    assert ordered["id"] != shuffled["id"]
    assert bits(ordered) == bits(shuffled)


@pytest.mark.parametrize("sampling", slow_except(["greedy"], SAMPLINGS))
def test_the_comparison_catches_torchs_own_linear(mill, sampling, monkeypatch):
    def linear(self, x, matrix):
        weight = torch.from_numpy(matrix.rows(np.arange(matrix.outputs)))
        return F.linear(torch.from_numpy(x), weight).numpy()

    monkeypatch.setattr(CpuKernels, "linear", linear)
    one, many = (run_with(mill, sampling, max_batch_rows=rows) for rows in (1, 64))
    assert one["out_token_ids"] == many["out_token_ids"]
    assert bits(one) != bits(many)


@pytest.mark.slow
def test_left_padded_batches_repeat_for_any_number_of_workers(mill, monkeypatch):
    two = with_two_workers(mill, monkeypatch, "sampled", rows_per_part=5, batching="left_pad")
    assert two.result.reproducibility == "batch"
    assert two.table == run_with(mill, "sampled", rows_per_part=5, batching="left_pad").table
