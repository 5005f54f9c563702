"""Spares the jobs of one test process from reading the same tokenizer and config again, as a warm pool would."""

from copy import copy
from functools import lru_cache
from pathlib import Path

from rowmill.backends.model.facts import read_facts
from rowmill.backends.model.text import load_tokenizer
from rowmill.backends.output_processors import factory
from rowmill.runner.plan import model


def _stamps(files):
    """Changes when any file of the model does."""
    folders = {Path(folder) for folder in (files.weights, files.tokenizer, files.adapter) if folder}
    found = ((path, path.stat()) for folder in folders for path in folder.rglob("*") if path.is_file())
    return frozenset((path, status.st_size, status.st_ctime_ns) for path, status in found)


@lru_cache(maxsize=16)
def _loaded(load, files, stamps):
    return load(files)


def remember_models(monkeypatch):
    # A back end may change its config, so it reads its own.
    for module, load in ((model, read_facts), (model, load_tokenizer), (factory, load_tokenizer)):
        monkeypatch.setattr(module, load.__name__, lambda files, load=load: copy(_loaded(load, files, _stamps(files))))
