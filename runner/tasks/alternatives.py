"""The columns of each token's likeliest alternatives."""

import numpy as np
import pyarrow as pa

from rowmill.runner.tasks.base import Cells, ModelView

_COLUMNS = {"top_token_ids": ("token", pa.int32()), "top_logprobs": ("logprob", pa.float32())}
FIELDS = {name: pa.list_(pa.list_(kind)) for name, (_, kind) in _COLUMNS.items()}


def too_many(count: int, model: ModelView) -> str | None:
    vocabulary = model.facts.vocabulary
    return f"top_logprobs: the model has only {vocabulary} tokens. Lower it." if count > vocabulary > 0 else None


def alternative_cells(top: np.ndarray | None) -> Cells:
    """As Arrow's own values: Python's numbers would take eight times the memory while they wait for their part."""
    if top is None:
        return {}
    offsets = np.arange(len(top) + 1, dtype=np.int32) * top.shape[1]
    steps = {name: pa.ListArray.from_arrays(offsets, top[field].ravel()) for name, (field, _) in _COLUMNS.items()}
    return {name: pa.ListArray.from_arrays([0, len(top)], own)[0] for name, own in steps.items()}
