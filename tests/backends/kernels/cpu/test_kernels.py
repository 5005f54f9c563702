"""The matrix product and attention on their own, against torch, at sizes that tiny models do not reach."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu.attention import plan_tiles
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.matrices import PackedMatrix
from rowmill.backends.kernels.cpu.page_tiles import BLOCK
from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.model.decoders.random_weights import RandomWeights
from rowmill.backends.model.decoders.shapes import AttentionShape, LayerShape
from rowmill.backends.torch.verdicts import TYPICAL, miniature
from tests.support.paged_attention import Cache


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
        (kernels.linear_add(residual.copy(), x, plain), expected + torch.from_numpy(residual)),
        (kernels.linear_activation(x, plain, "gelu"), F.gelu(expected)),
        (kernels.linear_activation(x, gated, "silu"), F.silu(gate) * up),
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


@pytest.mark.parametrize(("in_int16", "tolerance"), [(False, 1e-5), (True, 1e-3)])
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("size", [24, 64, 80])
def test_rows_that_share_a_tile_get_the_bits_that_they_get_alone(size, window, in_int16, tolerance):
    heads, kv_heads, common = 6, 2, 9
    # (first position, tokens) of rows that have the first blocks in common, and two blocks of their own
    spans = [(common * BLOCK + past, count) for past, count in [(0, 1), (20, 1), (3, 4), (31, 1), (14, 5)]]
    tables = np.array([[*range(common), common + 2 * row, common + 2 * row + 1] for row in range(len(spans))])
    keys, values = normal(0, 2, (tables.max() + 1) * BLOCK, kv_heads, size)
    slots = (tables[:, :, None] * BLOCK + np.arange(BLOCK)).reshape(len(spans), -1)
    for own, (start, count) in zip(slots, spans, strict=True):  # What an earlier row left there must not matter.
        keys[own[start + count :]] = values[own[start + count :]] = np.nan
    cache = Cache(keys, values, in_int16)
    stops = np.concatenate([np.arange(start, start + count) + 1 for start, count in spans])
    visible = np.stack([np.maximum(0, stops - (window or stops)), stops], axis=1)
    counts = [count for _, count in spans]
    owners, queries = np.repeat(np.arange(len(spans)), counts), normal(2, len(stops), heads, size)
    settled = np.array([start // BLOCK for start, _ in spans])
    together = plan_tiles(np.cumsum([0, *counts]), tables, settled, heads // kv_heads)
    assert together.tolist() == [[0, len(stops), common]]
    apart = np.array([[token, token + 1, 0] for token in range(len(stops))])
    found, alone = (cache.attend(queries, visible, owners, tiles, tables, size**-0.5) for tiles in (together, apart))
    assert found.tobytes() == alone.tobytes()
    for token, (first, stop) in enumerate(visible):
        seen = (torch.from_numpy(each[slots[owners[token], first:stop]]).transpose(0, 1) for each in (keys, values))
        expected = F.scaled_dot_product_attention(torch.from_numpy(queries[token, :, None]), *seen, enable_gqa=True)
        np.testing.assert_allclose(found[token], expected[:, 0].numpy(), atol=tolerance)


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3, 1e12])
def test_attention_in_int16_overflows_at_no_size(size):
    """Equal keys and equal values make every integer sum as large as it can be."""
    keys = np.full((8 * BLOCK, 1, 256), size, np.float32)
    keys[BLOCK:] *= np.where(np.arange(7 * BLOCK) % 2, 1, -1).astype(np.float32)[:, None, None]
    values, queries = np.sign(keys) * np.float32(size), np.full((1, 1, 256), 1 / size, np.float32)
    one_tile = np.array([[0, 8 * BLOCK]]), np.zeros(1, np.int64), np.array([[0, 1, 0]]), np.arange(8)[None]
    np.testing.assert_allclose(Cache(keys, values, True).attend(queries, *one_tile, 1.0), size, rtol=1e-3)


def test_layers_may_differ_in_their_heads():
    usual = AttentionShape(4, 2, 24, 24, 0.2)
    shapes = tuple(LayerShape(each, 64) for each in (usual, AttentionShape(2, 1, 80, 20, 0.1, window=9), usual))
    weights, found = RandomWeights(replace(miniature(TYPICAL), layers=shapes), "float32"), []
    for kernels in (CpuKernels(), ReferenceKernels("cpu", torch.float32)):
        found.append(PackedDecoder(weights, kernels).forward_single(list(range(40)), 40).states()())
    np.testing.assert_allclose(*found, atol=1e-4)
