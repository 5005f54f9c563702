import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rowmill.backends.torch.verdicts import Verdict
from rowmill.runner.execute import base
from tests.support.gpu import ON_GPU

pytest.importorskip("triton")


@pytest.fixture(scope="session", autouse=True)
def gpu():
    from rowmill.backends.kernels.cuda.device import open_device

    assert torch.cuda.is_available() or not ON_GPU, f"torch {torch.__version__} finds no GPU"
    return open_device("cuda:0")


@pytest.fixture(autouse=True)
def sums_as_on_a_gpu(monkeypatch):
    """In this process, and in those that it starts."""
    if not ON_GPU:
        from tests.gpu.startup import sitecustomize

        monkeypatch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def share_of_the_gpu(gpu, monkeypatch):
    """Several test processes use it at once, and a job would give its cache all that is free."""
    free_memory = type(gpu).free_memory
    monkeypatch.setattr(type(gpu), "free_memory", lambda self: min(free_memory(self), 3 * 2**30))


@pytest.fixture
def thin_model(mill, zoo):
    """For tests of loading and falling back, where the interpreter would spend most of its time on the layers."""
    if not ON_GPU:
        mill.model = zoo.folder("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)


@pytest.fixture
def rehearsals(gpu, monkeypatch):
    """Loading runs empty steps, two fifths of an interpreted job. Their kernels are skipped unless `are_run` is set."""
    from rowmill.backends.kernels.cuda.kernels import CudaKernels

    settings, rehearse = SimpleNamespace(are_run=ON_GPU), CudaKernels.rehearse

    def without_launches(self, *arguments):
        launch = type(gpu).launch

        def only_into_graphs(device, *arguments, **options):
            if settings.are_run or device._recorded is not None:
                launch(device, *arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(gpu), "launch", only_into_graphs)
            return rehearse(self, *arguments)

    monkeypatch.setattr(CudaKernels, "rehearse", without_launches)
    return settings


@pytest.fixture
def trusting_mill(mill, monkeypatch, rehearsals):
    """Spares each model its self-test, which has tests of its own."""
    monkeypatch.setattr(base, "cuda_verdict", lambda *_: Verdict("row"))
    return mill


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """It spends a third of its time patching Triton's language again for each call within a kernel. Once will do."""
    from triton.runtime.interpreter import InterpretedFunction

    call, patched = InterpretedFunction.__call__, set()

    def quick(self, *arguments, **options):
        function = self.rewrite() if self.fn in patched else partial(call, self)
        patched.add(self.fn)
        return function(*arguments, **options)

    InterpretedFunction.__call__ = quick


def pytest_runtest_logreport(report):
    """A run on a GPU may be cut off, and pytest would print its tracebacks only at the end."""
    if ON_GPU and report.failed and not os.environ.get("PYTEST_XDIST_WORKER"):
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}\n", flush=True)
