"""Corrupts the drafts that a job takes from stored rows."""

import random
from contextlib import contextmanager

from rowmill.runner.execute.drafts import StoredDrafts


@contextmanager
def damaged_drafts(monkeypatch, share):
    """Replace that `share` of the tokens by random ones. The first few stay, so that the draft is trusted."""
    outputs, generator = StoredDrafts._tokens, random.Random(0)

    def damaged(*arguments):
        return [
            row[:3] + [generator.randrange(320) if generator.random() < share else token for token in row[3:]]
            for row in outputs(*arguments)
        ]

    with monkeypatch.context() as patch:
        patch.setattr(StoredDrafts, "_tokens", damaged)
        yield
