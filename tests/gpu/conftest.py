import os
from functools import partial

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
def share_of_the_gpu(gpu, monkeypatch):
    """Several test processes use it at once, and a job would give its cache all that is free."""
    free_memory = type(gpu).free_memory
    monkeypatch.setattr(type(gpu), "free_memory", lambda self: min(free_memory(self), 3 * 2**30))


@pytest.fixture
def trusting_mill(mill, monkeypatch):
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
