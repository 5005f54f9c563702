"""What happens on a GPU before the first row: compiling, tuning, capturing graphs and checking bits."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from rowmill.backends.kernels.cuda import attention, kernels, tuning
from rowmill.backends.kernels.cuda.device import Rows
from rowmill.backends.kernels.cuda.graphs import Graphs
from rowmill.backends.kernels.cuda.linear import TILES, CudaMatrix, Epilogue, Product
from rowmill.backends.torch import verdicts
from rowmill.backends.torch.verdicts import Verdict
from rowmill.schemas.errors import RunError
from tests.support.gpu import HALF_TYPES, by_device
from tests.support.marks import slow

pytestmark = pytest.mark.usefixtures("thin_model")

JOB = {"model": {"dtype": HALF_TYPES[0]}, "hardware": {"accelerator": "cuda", "data_parallel": 1}}
ROWS = ["the mill", "a river"]


@pytest.mark.slow
def test_a_collection_during_each_capture_destroys_no_graph(trusting_mill, gpu, monkeypatch):
    """The first job's graphs are garbage by then. Destroying one would spoil the capture."""
    capture, graphs, destroyed = type(gpu).capture, [], []

    def with_a_collection(self, work):
        def collecting():
            assert not gc.isenabled()
            alive = [graph for graph in graphs if graph()]
            gc.collect()
            destroyed.extend(graph for graph in alive if not graph())
            return work()

        graphs.append(weakref.ref(replay := capture(self, collecting)))
        return replay

    monkeypatch.setattr(type(gpu), "capture", with_a_collection)
    gc.disable()
    gc.freeze()  # Or each collection would walk through torch and transformers.
    try:
        first, second = (trusting_mill.run(ROWS, sampling={"max_new_tokens": 2}, **JOB) for _ in range(2))
    finally:
        gc.unfreeze()
        gc.enable()
    assert len(graphs) >= 4 and not destroyed
    assert first.table == second.table


def test_the_longest_row_keeps_the_graphs_and_attention_has_one_variant(trusting_mill, zoo, gpu, monkeypatch):
    model = zoo.folder("llama", tokenizer=False, max_position_embeddings=20_000, num_hidden_layers=1)
    events, launch, variants = [], type(gpu).launch, set()

    def noted(self, kernel, grid, *arguments, **options):
        if kernel is attention._attend_tall:
            variants.add(arguments[12:])
        # The interpreter would take an hour over so long a row.
        return by_device(lambda *_, **__: None, launch)(self, kernel, grid, *arguments, **options)

    monkeypatch.setattr(type(gpu), "launch", noted)
    for name in ("run", "forget"):
        method = getattr(Graphs, name)
        monkeypatch.setattr(
            Graphs, name, lambda self, *a, n=name, m=method: events.append((n, self.enabled)) or m(self, *a)
        )
    job = JOB | {"model": {"uri": str(model), "dtype": HALF_TYPES[0]}, "prompt": {"tokens_column": "ids"}}
    run = trusting_mill.run([{"ids": [5] * 17_000}], task={"kind": "embed"}, **job)
    assert run.result.counters["tokens_computed"] == 17_000
    assert ("run", True) in events and ("forget", True) not in events
    assert len(variants) == 1


@pytest.mark.parametrize("is_faulty", [slow(False), True])
def test_the_loaded_model_is_checked_and_a_failure_is_remembered(mill, monkeypatch, tmp_path, log, is_faulty):
    """A fault that only a step of many tokens shows, as the self-test's would not."""
    monkeypatch.setenv("ROWMILL_CHECK_INTERPRETED", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "_run_in_subprocess", lambda *_: Verdict("row"))
    logits = kernels.CudaKernels.logits
    monkeypatch.setattr(
        kernels.CudaKernels,
        "logits",
        lambda self, states, lm_head: logits(self, states, lm_head) * (1 + is_faulty * (len(states) > 3) * 2**-20),
    )
    job = JOB | {"out": "out", "sampling": {"max_new_tokens": 1}}
    if is_faulty:
        with pytest.raises(RunError, match="faulty on this GPU"):
            mill.run(ROWS, **job)
        assert not list(mill.folder.glob("out/data/*"))
    run = mill.run(ROWS, **job)
    assert run.manifest["engines"] == ["left_pad" if is_faulty else "packed"]
    assert any("has the same bits" in line for line in log) != is_faulty


def test_the_tuner_takes_the_fastest_tile_among_those_with_the_standard_bits(gpu, monkeypatch):
    dtype, launch, timed = getattr(torch, HALF_TYPES[0]), Product.launch, []
    matrix = CudaMatrix.pack(torch.randn(256, 64, device=gpu.place).to(dtype), None, False, None)
    x = Rows(torch.randn(64, 64, device=gpu.place).to(dtype), gpu.upload(np.array([64], np.int32)))
    product = Product(x, matrix, gpu.empty(64, 256, dtype=dtype), Epilogue())
    standard, fast, faulty = tiles = TILES[2:]

    def with_a_fault(self, device, tile):
        launch(replace(self, matrix=replace(self.matrix, scale=1.01)) if tile == faulty else self, device, tile)

    def seconds(calls):
        timed.append(tile := calls[0].args[1])
        return {faulty: 0, fast: 1, standard: 2}[tile]

    monkeypatch.setattr(Product, "launch", with_a_fault)
    monkeypatch.setattr(tuning, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(gpu, "is_real", True)
    monkeypatch.setattr(gpu, "seconds", seconds)
    (tuner := tuning.Tuner(gpu, tiles)).add(matrix)
    tuner.launch(product)
    tuner.launch(product)
    assert list(tuner.choices.values()) == [fast] and sorted(timed) == sorted([standard, fast])
    assert torch.allclose(product.out.float(), x.values.float() @ matrix.weight.float().T, atol=0.2)
