"""The GPU benchmark's limit, against torch's own count of a model's arithmetic."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.gpu.limit import Rates, limit_seconds
from benchmarks.gpu.models import SHAPES
from benchmarks.gpu.workloads import Row, Workload

ARITHMETIC, TRAFFIC = Rates("", 1, math.inf), Rates("", math.inf, 1)


@pytest.mark.parametrize(("size", "parameters"), [("0.6b", 0.6e9), ("8b", 8.2e9)])
def test_the_limit(size, parameters):
    shape, prefix = SHAPES[size], (0,) * 200
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**shape.config), attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            cache = model(torch.zeros(1, 300, dtype=torch.long), logits_to_keep=1).past_key_values
    assert model.num_parameters() == pytest.approx(parameters, rel=0.01)
    counts = {str(name): count for name, count in counter.get_flop_counts()["Global"].items()}
    # Eager attention also computes the half that the mask then hides.
    needed = counts["aten.mm"] + counts["aten.bmm"] / 2
    rows = [Row(prefix, (1,) * 100, 1), Row(prefix, (), 0)]
    assert limit_seconds(shape, Workload(rows), ARITHMETIC) == pytest.approx(needed, rel=0.005)
    cached = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert limit_seconds(shape, Workload([Row(prefix, (1,) * 299, 2)], n=3), TRAFFIC) == 3 * 2 * cached
