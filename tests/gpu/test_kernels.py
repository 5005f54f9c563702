"""Each CUDA kernel against its plain twin, at sizes that tiny models do not reach."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rowmill.backends.kernels.cpu.sampler import draw_tokens, score_tokens
from rowmill.backends.kernels.cuda import tiling as tiles
from rowmill.backends.kernels.cuda.device import Rows
from rowmill.backends.kernels.cuda.kernels import CudaKernels
from rowmill.backends.kernels.cuda.linear import TILES
from rowmill.backends.kernels.cuda.outputs import CudaOutputs
from rowmill.backends.kernels.cuda.tiling import BLOCK, ONE_PARTIAL, SEGMENT, TILE_FIELDS, TWO_PARTIALS
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Experts, Norm, Recurrence
from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.model.decoders.quantized import Module, in_fp8
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import AttentionShape, ExpertShape, RecurrentShape
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.types.batch import CacheMove, ForwardBatch
from rowmill.backends.types.sequence import pages_in_turn
from tests.support.batches import batch_of
from tests.support.draws import random_draws
from tests.support.gpu import FINEST, HALF_TYPES, TOLERANCES, by_device, needs_fp8
from tests.support.marks import slow

TYPES = list(dict.fromkeys([FINEST, *HALF_TYPES]))


def twin():
    return ReferenceKernels("cpu", torch.float32, BLOCK)


def normal(seed, *shape, scale=1.0):
    """Values that both half types hold exactly."""
    values = torch.from_numpy(np.random.default_rng(seed).normal(0, scale, shape))
    return values.half().bfloat16().half().float().numpy()


def rows_of(gpu, kernels, values, spare=7):
    """What lies beyond the rows in use is NaN."""
    padded = np.pad(values, ((0, spare), (0, 0)), constant_values=np.nan)
    return Rows(kernels.vector(padded).to(kernels._dtype), gpu.upload(np.array([len(values)], np.int32)))


def on_host(rows):
    return rows.values[: int(rows.used[0])].float().cpu()


def assert_close(found, expected, dtype):
    torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), by_device([(3, 100, 70)], [(3, 100, 70), (1300, 1024, 3072)]))
def test_products_with_each_epilogue(gpu, dtype, rows, inputs, outputs):
    x, residual = normal(0, rows, inputs), normal(1, rows, outputs)
    weight, bias = normal(2, outputs, inputs, scale=inputs**-0.5), normal(3, outputs)

    def products(kernels, given):
        plain, gated = kernels.matrix(weight, bias), kernels.matrix(weight, bias, gated=True)
        yield kernels.linear(given(x), kernels.matrix(weight))
        yield kernels.linear_add(given(residual), given(x), plain)
        yield kernels.linear_activation(given(x), gated, "silu")
        yield from (kernels.linear_activation(given(x), plain, kind) for kind in ("gelu", "gelu_tanh", "relu"))

    kernels = CudaKernels(gpu, getattr(torch, dtype), 1, 1)
    ours = products(kernels, lambda values: rows_of(gpu, kernels, values))
    for found, expected in zip(ours, products(twin(), torch.from_numpy), strict=True):
        assert_close(on_host(found), expected, dtype)
    logits = kernels.logits(rows_of(gpu, kernels, x[:9], 0).values, kernels.matrix(weight))
    assert_close(logits[:, :outputs].cpu(), torch.from_numpy(x[:9] @ weight.T), "float32")


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_row_of_a_product_has_the_same_bits_in_every_tile_and_place(gpu, dtype):
    count, inputs, outputs = by_device((530, 128, 64), (4000, 4096, 2048))
    x, weight, found = normal(0, count, inputs), normal(1, outputs, inputs, scale=inputs**-0.5), []
    for tile in TILES:
        kernels = CudaKernels(gpu, getattr(torch, dtype), 1, 1, tiles=[tile])
        matrix = kernels.matrix(weight, gated=True)
        found += [
            on_host(kernels.linear_activation(rows_of(gpu, kernels, some), matrix, "silu")) for some in (x, x[-5:])
        ]
    gate, signal = torch.from_numpy(x @ weight.T).chunk(2, dim=1)
    assert_close(found[0], torch.nn.functional.silu(gate) * signal, dtype)
    assert all(torch.equal(each, found[0][-len(each) :]) for each in found)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("width", "biased"), [(100, True), (576, False), (5120, False), (8200, True)])
def test_norms(gpu, dtype, width, biased):
    kernels, x = CudaKernels(gpu, getattr(torch, dtype), 1, 1), normal(0, 6, width, scale=8).round() + 4

    def norm(kernels):
        return Norm(kernels.vector(normal(1, width)), kernels.vector(normal(2, width)) if biased else None, 0.1)

    found = on_host(kernels.norm(rows_of(gpu, kernels, x), norm(kernels)))
    assert_close(found, twin().norm(torch.from_numpy(x), norm(twin())), dtype)
    assert torch.equal(on_host(kernels.norm(rows_of(gpu, kernels, x[-1:]), norm(kernels))), found[-1:])


@needs_fp8
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("blocks", [1, 3])
def test_products_in_fp8_scale_each_token_by_itself(gpu, dtype, blocks):
    kernels, rows = CudaKernels(gpu, getattr(torch, dtype), 1, 1), by_device(70, 3000)
    x = normal(0, rows, 320) * np.float32(2.0) ** (np.arange(rows, dtype=np.float32)[:, None] % 8 - 6)
    weight, _, scales = in_fp8(Module(normal(1, 96, 320, scale=320**-0.5)))
    stored = weight, normal(2, 96), True, scales * np.arange(1, blocks + 1, dtype=np.float32) / blocks
    found, alone = (
        on_host(kernels.linear_activation(rows_of(gpu, kernels, some), kernels.matrix(*stored), "silu"))
        for some in (x, x[-8:-7])
    )
    assert_close(found, twin().linear_activation(torch.from_numpy(x), twin().matrix(*stored), "silu"), dtype)
    assert torch.equal(alone, found[-8:-7])
    x[3, 5] = np.inf
    spoilt = on_host(kernels.linear_activation(rows_of(gpu, kernels, x), kernels.matrix(*stored), "silu"))
    assert spoilt.isnan().any(dim=1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "shape",
    [
        ExpertShape(5, 2, 40),
        ExpertShape(*by_device((12, 3, 16), (128, 8, 768)), "all", (1.7, 1.5)),
        ExpertShape(1, 1, 64, "sigmoid"),
    ],
    ids=lambda shape: shape.weighting,
)
def test_experts_equal_the_twin_and_a_token_keeps_its_bits_among_others(gpu, dtype, shape):
    count, width = by_device((170, 64), (3000, 1024))
    # Quarters give exact scores in any type, so both choose the same experts.
    x, router = normal(0, count, width).round(), (normal(1, shape.count, width) * 0.6).round() / 4
    up, down = (
        normal(2, shape.count, rows, size, scale=0.5 * size**-0.5)
        for rows, size in ((2 * shape.width, width), (width, shape.width))
    )

    def mixed(kernels, given, rows):
        matrices = (
            kernels.matrix(router),
            kernels.matrix(up, up[..., 0], gated=True),
            kernels.matrix(down, down[..., 0]),
        )
        experts = Experts(shape, "silu", *matrices, kernels.vector(np.linspace(1, 2, shape.count)))
        return kernels.mix_experts(given(rows), given(rows), experts, given(rows))

    kernels = CudaKernels(gpu, getattr(torch, dtype), 1, 1)
    found, alone = (on_host(mixed(kernels, partial(rows_of, gpu, kernels), some)) for some in (x, x[-3:]))
    assert_close(found, mixed(twin(), torch.from_numpy, x), dtype)
    assert torch.equal(alone, found[-3:])


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_recurrence_equals_the_twin_and_chunks_change_no_bit(gpu, dtype):
    shape, tokens = RecurrentShape(*by_device((1, 2, 100, 40), (16, 32, 128, 128)), 4), STEM[: by_device(9, 140)]

    def read(kernels, *steps):
        """A step's spans are (start, stop, the slot to go on from, the slot to write)."""
        vectors = normal(0, 4, shape.channels), -np.linspace(0.01, 1, shape.value_heads), normal(1, shape.value_heads)
        layers = [
            Recurrence(shape, *map(kernels.vector, vectors)),
            Attention(shape_of(1, 1, 16, 0), Rotary(np.zeros(0))),
        ]
        kernels.open_cache(layers, CacheLayout.of([layer.shape for layer in layers]), 1)
        kernels.reserve(1, 3)
        tables, found = [kernels.matrix(normal(2, 200, width)) for width in (shape.channels, 2 * shape.value_heads)], []
        for step in steps:
            rows = [(tokens[:stop], [0] * -(-stop // BLOCK), start) for start, stop, *_ in step]
            batch = batch_of(rows, [own[2:] for own in step])
            states = kernels.run(
                ForwardBatch.of(batch, BLOCK), lambda: kernels.recur(*(kernels.embed(t, None) for t in tables), 0)
            )
            found.append(states.float().cpu())
        return torch.cat(found)

    kernels, end = CudaKernels(gpu, getattr(torch, dtype), 8, 512, graphs=False), len(tokens)
    whole = read(kernels, [(0, end, 0, 0)])
    assert_close(whole, read(twin(), [(0, end, 0, 0)]), dtype)
    pieces = read(kernels, [(0, 2, 0, 0)], [(2, 3, 0, 0)], [(3, end, 0, 1), (3, 5, 0, 2)], [(5, end, 2, 2)])
    assert torch.equal(pieces, torch.cat([whole, whole[3:]]))


class Attending:
    """Runs the attention of some layers over steps. A token's q, k and v are its row of a random table."""

    def __init__(self, kernels, shapes, spoilt=None, blocks=40):
        self._kernels, self._layers, self._tables = kernels, [], []
        for index, shape in enumerate(shapes):
            head_norm = (
                Norm(kernels.vector(1 + normal(0, 2, shape.head_size).round() / 4), None, 1e-6) if index % 2 else None
            )
            rotary = Rotary(np.geomspace(1, 1e-3, shape.rotated // 2, dtype=np.float32), 1.25)
            sinks = kernels.vector(normal(3, shape.heads, scale=4)) if shape.cap else None
            self._layers.append(Attention(shape, rotary, head_norm, sinks))
            table = normal(index, 200, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
            if spoilt:
                table[spoilt, -1] = np.inf
            self._tables.append(kernels.matrix(table))
        self._layout = CacheLayout.of(shapes)
        kernels.open_cache(self._layers, self._layout, 1)
        kernels.reserve(blocks)

    def tall_tiles(self, layer=0):
        """Those of the last step."""
        inputs = self._kernels._inputs
        name = "tall", inputs.tiling_of(self._layers[layer].shape)
        return inputs[name][: int(inputs.count(name)[0]) * TILE_FIELDS].view(-1, TILE_FIELDS).cpu().numpy()

    def fill_cache(self):
        """With keys and values, as if earlier steps had computed them."""
        pool = self._kernels._cache.pool
        pool.copy_(torch.from_numpy(normal(9, *pool.shape)))

    def run(self, *spans, copies=(), **changes):
        """A span is (tokens, blocks, start). Gives each layer's result."""
        pages = partial(pages_in_turn, len(self._layout.groups))
        copies = pages(np.array(copies, int).reshape(-1, 2)).swapaxes(0, 1).reshape(-1, 2).tolist()
        self.step, kernels = (
            ForwardBatch.of(batch_of(spans, copies=copies, pages=pages, **changes), BLOCK),
            self._kernels,
        )
        return [
            kernels.run(self.step, lambda at=at, table=table: kernels.attend(kernels.embed(table, None), at))
            .float()
            .cpu()
            for at, table in enumerate(self._tables)
        ]


def attending(gpu, dtype, shapes, **options):
    return Attending(CudaKernels(gpu, getattr(torch, dtype), 8, 256, graphs=False), shapes, **options)


def shape_of(heads, kv_heads, size, rotated, window=None, cap=None):
    """A layer with a cap gets sinks too."""
    return AttentionShape(heads, kv_heads, size, rotated, size**-0.5, window, cap=cap)


STEM = np.random.default_rng(0).integers(1, 199, 140).tolist()
# The first is computed before. Then it goes on, and three others share its full blocks; one copies its last.
ROWS = [([*STEM, 5], [7, 2, 9], 140), ([*STEM[:128], 6, 7, 8], [7, 2, 4], 128), ([*STEM[:135], 9], [7, 2, 11], 135)]
ROWS += [([*STEM[:64], *STEM[:9]], [7, 5], 64), (STEM[3:20], [1], 0)]


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "shapes",
    [
        [shape_of(3, 1, 64, 64), shape_of(2, 2, 80, 20, window=70)],
        slow([shape_of(2, 1, 256, 256, window=9), shape_of(1, 1, 512, 128)]),
        *by_device(
            [],
            [[shape_of(32, 8, 128, 128), shape_of(71, 1, 96, 0)], [shape_of(16, 2, 192, 64), shape_of(4, 4, 12, 12)]],
        ),
    ],
    ids=lambda shapes: "-".join(str(shape.head_size) for shape in shapes),
)
def test_attention_equals_the_twin_and_a_shared_prefix_changes_no_bit(gpu, dtype, shapes):
    ours, theirs = attending(gpu, dtype, shapes), Attending(twin(), shapes)
    for spans, changes in [([(STEM, [7, 2, 9], 0)], {}), (ROWS, {"copies": [(9, 11)]})]:
        found = ours.run(*spans, **changes)
        for own, expected in zip(found, theirs.run(*spans, **changes), strict=True):
            assert_close(own, expected, dtype)
    assert TWO_PARTIALS in ours.tall_tiles()[:, -1]
    offsets = ours.step.offsets
    for row in by_device([1], range(len(ROWS))):
        tokens, _, start = ROWS[row]
        alone = ours.run((tokens, [30, 21, 35][: -(-len(tokens) // BLOCK)], 0))
        assert all(
            torch.equal(a[start:], b[offsets[row] : offsets[row + 1]]) for a, b in zip(alone, found, strict=True)
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "shape",
    [
        shape_of(2, 1, 16, 16),
        shape_of(4, 1, 32, 0, window=2 * SEGMENT + 300, cap=3.0),
        *by_device([], [shape_of(32, 8, 128, 128), shape_of(16, 2, 64, 64, cap=9.0), shape_of(8, 2, 256, 64, 1500)]),
    ],
    ids=lambda shape: f"{shape.head_size}-{shape.window}",
)
def test_long_rows_have_the_same_bits_whole_split_and_after_a_shared_prefix(gpu, monkeypatch, dtype, shape):
    """The last tokens of a row that crosses three segments, with the earlier keys already in the cache."""
    end, blocks = 3 * SEGMENT + 6, list(range(49))
    row = np.random.default_rng(0).integers(1, 199, end).tolist()
    ours, theirs = attending(gpu, dtype, [shape], blocks=52), Attending(twin(), [shape], blocks=52)
    for each in (ours, theirs):
        each.fill_cache()
    inputs, last_tokens = ours._kernels._inputs, (row, blocks, end - 20)

    def run(lanes, *spans):
        """With one lane no row keeps the others waiting, and with many each long one does."""
        tiling = inputs.tiling_of(shape)
        plan = lambda *given: tiles.plan_tiles(*given[:-1], tiling._replace(lanes=lanes))  # noqa: E731
        monkeypatch.setattr("rowmill.backends.kernels.cuda.inputs.plan_tiles", plan)
        return ours.run(*spans)[0], set(ours.tall_tiles()[:, -1])

    def sharing(count):
        """Another row with so many of its blocks."""
        return row[: count * BLOCK + 1], [*blocks[:count], 50], count * BLOCK

    whole, saved = run(1, last_tokens)
    assert_close(whole, theirs.run(last_tokens)[0], dtype)
    assert saved == {tiles.RESULT}
    splits = {ONE_PARTIAL} if (shape.window or end) > 2 * SEGMENT else None
    for lanes, at, others, expected in [
        (1, end - 1, [], set()),  # decoding
        (1, 3 * SEGMENT - 1, [], set()),  # the last key of a segment
        (1, 3 * SEGMENT, [], set()),
        (99, end - 1, [], splits),
        (1, end - 1, [sharing(32)], {TWO_PARTIALS}),  # The prefix ends with a segment.
        (1, end - 1, [sharing(41)], {TWO_PARTIALS}),
        (99, end - 1, [sharing(47)], splits),
    ]:
        found, saved = run(lanes, (row[: at + 1], blocks, at), *others)
        assert torch.equal(found[0], whole[at - end]) and expected in (saved, None)
    found, saved = run(99, last_tokens)
    assert torch.equal(found, whole) and splits in (saved, None)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("skipped", [0, 3])
def test_pooling_equals_the_hosts(gpu, dtype, skipped):
    modes, lengths = ("cls", "last", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"), [1, 70, 33]
    kernels, table = CudaKernels(gpu, getattr(torch, dtype), 8, 128, graphs=False), normal(0, 200, 150)
    kernels.open_cache([Attention(shape := shape_of(1, 1, 16, 0), Rotary(np.zeros(0)))], CacheLayout.of([shape]), 1)
    step, words = ForwardBatch.of(batch_of([(STEM[:n], [0, 0], 0) for n in lengths]), BLOCK), kernels.matrix(table)
    found = kernels.run(
        replace(step, outputs=step.offsets[:-1]), lambda: kernels.pool(kernels.embed(words, None), modes, True, skipped)
    )
    pooler = Pooler(SimpleNamespace(poolings=modes, dense=(), pools_prefix=True), None)
    pooler.skipped = skipped
    assert_close(found.cpu(), torch.stack([pooler.pool(torch.from_numpy(table[STEM[:n]])) for n in lengths]), "float32")


def test_a_group_of_more_heads_than_a_tile_has_rows(gpu):
    shapes, span = [shape_of(71, 1, 16, 0)], (STEM[:3], [4], 0)
    assert_close(attending(gpu, FINEST, shapes).run(span)[0], Attending(twin(), shapes).run(span)[0], FINEST)


def test_a_memory_is_carried_into_the_next_segment(gpu):
    shapes, found = [shape_of(2, 1, 24, 12)], []
    for each in (attending(gpu, FINEST, shapes), Attending(twin(), shapes)):
        each.run((STEM[:100], [3, 1], 0))
        found += each.run((STEM[:71], [1, 3], 70), moves=[CacheMove([3, 1], [1, 3], sinks=4, shift=30, length=70)])
    assert_close(*found, FINEST)


def test_copies_are_made_in_order(gpu):
    ours = attending(gpu, FINEST, [shape_of(1, 1, 16, 16)])
    (first,) = ours.run((STEM[:5], [1], 0), (STEM[5:10], [2], 0))
    (again,) = ours.run((STEM[:5], [3], 4), (STEM[5:10], [1], 4), copies=[(1, 3), (2, 1)])
    assert torch.equal(again, first[[4, 9]])


def test_an_infinite_value_reaches_only_the_tokens_that_see_it(gpu):
    shapes, span = [shape_of(2, 1, 16, 16, window=3)], ([*STEM[:4], 199, *STEM[:5]], [1], 0)
    (clean,), (found,) = (
        attending(gpu, "float16", shapes).run(span),
        attending(gpu, "float16", shapes, spoilt=199).run(span),
    )
    assert found.isnan().all(dim=1).tolist() == [False] * 4 + [True] * 3 + [False] * 3
    assert torch.equal(found[:4], clean[:4]) and torch.equal(found[7:], clean[7:])


def outputs_of(gpu, logits, rows_at_once=16):
    padded = np.pad(logits, ((0, 0), (0, -logits.shape[1] % 256)), constant_values=99)
    drawn = gpu.empty(len(logits), dtype=torch.int32)
    return CudaOutputs(gpu, gpu.upload(padded), torch.clone, logits.shape[1], rows_at_once, drawn)


@pytest.mark.parametrize(
    ("count", "size", "masked"),
    by_device([slow(40, 37, True), (16, 4500, False)], [(999, 37, True), (999, 50257, False), (500, 151936, True)]),
)
def test_the_sampler_draws_what_the_cpus_draws(gpu, count, size, masked):
    logits, draws = random_draws(count, size, masked=masked)
    found, expected = outputs_of(gpu, logits).draw(draws)(), draw_tokens(logits, 0, draws)
    assert found.tokens.tolist() == expected.tokens.tolist()
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=2e-5)
    scored = outputs_of(gpu, logits, 64).score(draws.outputs, found.tokens, draws.top)()
    best = np.argsort(-logits[draws.outputs], kind="stable")[:, : draws.top].tolist()
    assert found.top["token"].tolist() == expected.top["token"].tolist() == best
    np.testing.assert_allclose(found.top["logprob"], expected.top["logprob"], atol=2e-5)
    assert scored.top.tobytes() == found.top.tobytes()
    assert scored.logprobs.tobytes() == found.logprobs.tobytes()
    assert scored.greedy.tolist() == score_tokens(logits, draws.outputs, expected.tokens).greedy.tolist()
    assert 0 < scored.greedy.sum() < count


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_an_id_of_the_vocabulary_and_say_so(gpu, value):
    logits, draws = random_draws(8, 37)
    logits[:, 5], draws = value, replace(draws, logit_bias=None)
    tokens, logprobs, _ = outputs_of(gpu, logits).draw(draws)()
    assert set(tokens) <= set(range(draws.vocabulary)) and not np.isfinite(logprobs).any()
