import os
from pathlib import Path

import pytest

from rowmill.runner.execute.local import MODULES


@pytest.fixture
def faulty_mill(spawning_mill, zoo, monkeypatch):
    """Runs jobs in real processes around an echoing back end. They start quickly, since none loads a tokenizer."""
    monkeypatch.setitem(MODULES, "replica", "tests.support.faulty_worker")
    monkeypatch.setitem(MODULES, "worker", "tests.support.saving_worker")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    monkeypatch.setenv("FAULTY_WORKER_FOLDER", str(spawning_mill.folder))
    spawning_mill.model = zoo.folder("llama", tokenizer=False)
    return spawning_mill
