"""The matrix product and attention on their own, against torch, at sizes that tiny models do not reach."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu.attention import attend, plan_tiles
from rowmill.backends.kernels.cpu.cache import BLOCK
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.linear import PackedMatrix
from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.model.decoders.random_weights import RandomWeights
from rowmill.backends.model.decoders.shapes import AttentionShape, LayerShape
from rowmill.backends.torch.verdicts import TYPICAL, miniature


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(np.float32)


def in_bfloat16(array):
    return torch.from_numpy(array).bfloat16().float().numpy()


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 5, 6), (7, 64, 128), (33, 777, 70), (200, 1601, 260)])
def test_products_equal_torchs(rows, inputs, outputs, rounded):
    kernels = CpuKernels()
    x, bias, residual = normal(0, rows, inputs), normal(1, outputs), normal(2, rows, outputs)
    weight = normal(3, outputs, inputs) / np.float32(inputs**0.5)
    weight = in_bfloat16(weight) if rounded else weight
    expected = F.linear(*(torch.from_numpy(each).double() for each in (x, weight, bias)))
    gate, up = expected.chunk(2, dim=1)
    plain, gated = kernels.matrix(weight, bias), kernels.matrix(weight, bias, gated=True)
    for found, wanted in [
        (kernels.linear(x, plain), expected),
        (kernels.logits(x, plain), expected),
        (kernels.added(residual.copy(), x, plain), expected + torch.from_numpy(residual)),
        (kernels.activated(x, plain, "gelu"), F.gelu(expected)),
        (kernels.activated(x, gated, "silu"), F.silu(gate) * up),
    ]:
        np.testing.assert_allclose(found, wanted.numpy(), atol=2e-5, rtol=1e-5)
    assert np.array_equal(plain.rows(np.arange(outputs)), weight)


def test_bfloat16_weights_take_half_the_memory_and_change_no_bit():
    weight, x = in_bfloat16(normal(0, 200, 900)), normal(1, 20, 900)
    spoilt = weight.copy()
    spoilt[-1, -1] = np.nextafter(weight[-1, -1], np.float32(9))
    narrow, wide = PackedMatrix.pack(weight, None), PackedMatrix.pack(spoilt, None)
    assert wide.panels.nbytes == 2 * narrow.panels.nbytes
    assert np.array_equal(wide.rows(np.arange(200)), spoilt)
    assert CpuKernels().linear(x, narrow)[:, :-1].tobytes() == CpuKernels().linear(x, wide)[:, :-1].tobytes()


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("size", [24, 64, 80])
def test_rows_that_share_a_tile_get_the_bits_that_they_get_alone(size, window):
    heads, kv_heads, common = 6, 2, 9
    # (first position, tokens) of rows that have the first blocks in common, and two blocks of their own
    spans = [(common * BLOCK + past, count) for past, count in [(0, 1), (20, 1), (3, 4), (31, 1), (14, 5)]]
    tables = np.array([[*range(common), common + 2 * row, common + 2 * row + 1] for row in range(len(spans))])
    keys = normal(0, tables.max() + 1, kv_heads, size, BLOCK)
    values = normal(1, tables.max() + 1, kv_heads, BLOCK, -(-size // BLOCK) * BLOCK)
    for table, (start, count) in zip(tables, spans, strict=True):
        for position in range(start + count, len(table) * BLOCK):  # What an earlier row left there must not matter.
            block, offset = table[position // BLOCK], position % BLOCK
            keys[block, :, :, offset] = values[block, :, offset] = np.nan
    stops = np.concatenate([np.arange(start, start + count) + 1 for start, count in spans])
    visible = np.stack([np.maximum(0, stops - (window or stops)), stops], axis=1)
    counts = [count for _, count in spans]
    owners, qkv = np.repeat(np.arange(len(spans)), counts), normal(2, len(stops), heads + 2 * kv_heads, size)

    def attended(tiles):
        plain = np.float32(0), np.full(heads, -np.inf, np.float32)
        return attend(qkv, visible, owners, tiles, tables, size**-0.5, *plain, keys, values)

    settled = np.array([start // BLOCK for start, _ in spans])
    together = plan_tiles(np.cumsum([0, *counts]), tables, settled, heads // kv_heads)
    assert together.tolist() == [[0, len(stops), common]]
    found = attended(together)
    assert found.tobytes() == attended(np.array([[token, token + 1, 0] for token in range(len(stops))])).tobytes()
    for token, (first, stop) in enumerate(visible):
        table = tables[owners[token]]
        own_keys = torch.from_numpy(keys[table]).permute(1, 0, 3, 2).flatten(1, 2)[:, first:stop]
        own_values = torch.from_numpy(values[table]).transpose(0, 1).flatten(1, 2)[:, first:stop, :size]
        query = torch.from_numpy(qkv[token, :heads, None])
        expected = F.scaled_dot_product_attention(query, own_keys, own_values, enable_gqa=True)
        np.testing.assert_allclose(found[token], expected[:, 0].numpy(), atol=1e-5)


def test_layers_may_differ_in_their_heads():
    usual = AttentionShape(4, 2, 24, 24, 0.2)
    shapes = tuple(LayerShape(each, 64) for each in (usual, AttentionShape(2, 1, 80, 20, 0.1, window=9), usual))
    weights, found = RandomWeights(replace(miniature(TYPICAL), layers=shapes), "float32"), []
    for kernels in (CpuKernels(), ReferenceKernels("cpu", torch.float32)):
        found.append(PackedDecoder(weights, kernels).alone(list(range(40)), 40).states()())
    np.testing.assert_allclose(*found, atol=1e-4)
