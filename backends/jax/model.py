"""The decoder, as pure functions of one tensor-parallel shard's weights.

Heads and the MLP's inner width are split, so a layer needs two sums over shards and gathers no weights. The cache of a
layer is a pair of [KV heads * slots, head_size] arrays, where slot = block * BLOCK + offset.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rowmill.backends.jax.layout import BLOCK
from rowmill.backends.jax.weights import Module, Modules
from rowmill.backends.model.decoders.shapes import Architecture

# Attention reads the cache this many blocks at a time, as often as the longest row needs: no shape follows a length.
BLOCKS_PER_PASS = 4
Cache = tuple[Array, Array]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}
# By default, TPUs and GPUs round float32 operands to fewer bits.
_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


class ModelInputs(NamedTuple):
    """The arrays that describe one padded batch."""

    tokens: Any  # [rows, columns]; -1 where the first layer's input, otherwise 0, already holds the embedding
    positions: Any  # [rows, columns]; -1 is padding, which sees nothing
    slots: Any  # [rows, columns]: where each token goes in the cache; padding goes to a spare block
    rotary: Any  # [rows, columns, 2, rotated size / 2]: cosines and sines
    query_scales: Any  # [rows, columns]
    tables: Any  # [rows, blocks]


class LayerVariant(NamedTuple):
    """How a layer differs from the others, beside its weights. It is data, so that one program serves all layers."""

    is_first: Any
    scale: Any
    window: Any


def layer(
    model: Architecture,
    cache: Cache,
    x: Array,
    inputs: Modules,
    modules: Modules,
    variant: LayerVariant,
    batch: ModelInputs,
) -> Any:
    """Run one layer, and return its cache and output. The first layer also embeds the tokens, with `inputs`."""
    x = lax.cond(variant.is_first, lambda: x + _embed(inputs, batch, model.embedding_scale), lambda: x)
    shape = model.attentions[0]

    def through(role: str, values: Array) -> Array:
        return _norm(values, modules[role], model.epsilon) if role in modules else values

    def addend(role: str, values: Array, norm: str) -> Array:
        return through(norm, _join(values, modules[role]) * model.residual_scale)

    normed = through("attention_norm", x)
    query, key, value = (_linear(normed, modules[role]).astype(x.dtype) for role in ("query", "key", "value"))
    if shape.wide_norms:
        query = _norm(query, modules["query_norm"], model.epsilon, split=True)
        key = _norm(key, modules["key_norm"], model.epsilon, split=True)
    query, key, value = (part.reshape(*x.shape[:2], -1, shape.head_size) for part in (query, key, value))
    if not shape.wide_norms:
        query, key = through("query_norm", query), through("key_norm", key)
    query, key = _rotate(query, batch.rotary), _rotate(key, batch.rotary)
    if shape.growth:
        query *= batch.query_scales[..., None, None].astype(x.dtype)
    where = _cache_rows(cache, batch.slots, key.shape[2])
    cache = cache[0].at[where].set(key), cache[1].at[where].set(value)
    attended = addend("out", _attend(query, cache, key.shape[2], variant, batch, shape.cap), "attention_post_norm")
    if "mlp_norm" in modules or not model.parallel_residual:
        normed = through("mlp_norm", x if model.parallel_residual else x + attended)
    inner = _ACTIVATIONS[model.activation](_linear(normed, modules.get("gate", modules["up"])))
    if "gate" in modules:
        inner *= _linear(normed, modules["up"])
    return cache, x + attended + addend("down", inner.astype(x.dtype), "mlp_post_norm")


def head(model: Architecture, states: Array, modules: Modules) -> Array:
    """This shard's part of the logits, in float32."""
    logits = _linear(_norm(states, modules["final_norm"], model.epsilon), modules["head"])
    return _capped(logits * model.logit_scale, model.logit_cap)


def move(kv_heads: int, cache: Cache, sources: Array, targets: Array, rotary: Array) -> Cache:
    """Copy slots, rotating their keys."""
    read, write = _cache_rows(cache, sources, kv_heads), _cache_rows(cache, targets, kv_heads)
    return cache[0].at[write].set(_rotate(cache[0][read], rotary)), cache[1].at[write].set(cache[1][read])


def _capped(x: Array, cap: float | None) -> Array:
    return jnp.tanh(x / cap) * cap if cap else x


def _embed(modules: Modules, batch: ModelInputs, scale: float) -> Array:
    """Embed the tokens. Each shard looks up the ids in its range of the vocabulary, and gives zeros for the others."""
    table = modules["embedding"]["weight"]
    local_ids = batch.tokens - lax.axis_index("model") * len(table)
    inside = (local_ids >= 0) & (local_ids < len(table))
    x = lax.psum(jnp.where(inside[..., None], table[jnp.where(inside, local_ids, 0)], 0), "model") * scale
    return x + modules["positions"]["weight"][jnp.maximum(batch.positions, 0)] if "positions" in modules else x


def _linear(x: Array, module: Module) -> Array:
    return _einsum("...i,oi->...o", x, module["weight"]) + module.get("bias", 0)


def _join(x: Array, module: Module) -> Array:
    """A linear layer whose inputs are split. The bias is added once, after the sum."""
    return (lax.psum(_einsum("...i,oi->...o", x, module["weight"]), "model") + module.get("bias", 0)).astype(x.dtype)


def _norm(x: Array, module: Module, epsilon: float, split: bool = False) -> Array:
    """LayerNorm, or RMSNorm without a bias. If `split`, each shard has a part of the values."""
    exact = x.astype(jnp.float32)
    if "bias" in module:
        exact -= exact.mean(-1, keepdims=True)
    squares = (exact * exact).mean(-1, keepdims=True)
    exact *= lax.rsqrt((lax.pmean(squares, "model") if split else squares) + epsilon)
    return (exact * module["weight"] + module.get("bias", 0)).astype(x.dtype)


def _rotate(x: Array, rotary: Array) -> Array:
    """x is [..., heads, head_size], and rotary [..., 2, half]."""
    half, cos, sin = rotary.shape[-1], rotary[..., :1, :], rotary[..., 1:, :]
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1).astype(x.dtype)


def _cache_rows(cache: Cache, slots: Array, kv_heads: int) -> Array:
    return slots[..., None] + jnp.arange(kv_heads) * (len(cache[0]) // kv_heads)


def _attend(
    query: Array, cache: Cache, kv_heads: int, variant: LayerVariant, batch: ModelInputs, cap: float | None
) -> Array:
    """Softmax in passes over the cache, rescaling the running sums whenever a pass finds a higher score."""
    rows, columns, heads, size = query.shape
    group, reach = heads // kv_heads, BLOCKS_PER_PASS * BLOCK
    # [rows, KV heads, columns * group, head_size]
    query = query.reshape(rows, columns, kv_heads, group, size).swapaxes(1, 2).reshape(rows, kv_heads, -1, size)
    positions = jnp.repeat(batch.positions, group, axis=1)[:, None, :, None]
    blocks = [array.reshape(-1, BLOCK, size) for array in cache]
    head_starts = jnp.arange(kv_heads)[:, None] * (len(blocks[0]) // kv_heads)

    def one_pass(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, mixed = sums
        chosen = lax.dynamic_slice_in_dim(batch.tables, index * BLOCKS_PER_PASS, BLOCKS_PER_PASS, axis=1)
        keys, values = (part[chosen[:, None] + head_starts].reshape(rows, kv_heads, reach, size) for part in blocks)
        seen = index * reach + jnp.arange(reach)
        visible = (seen <= positions) & (seen > positions - variant.window)
        scores = jnp.where(visible, _capped(_einsum("rhqd,rhkd->rhqk", query, keys) * variant.scale, cap), -jnp.inf)
        higher = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - higher), jnp.exp(top - higher)
        # Slots past a row's end hold what an earlier row left, which may not be finite.
        values = jnp.where((seen <= batch.positions[:, -1:])[:, None, :, None], values, 0)
        mixed = mixed * fade + _einsum("rhqk,rhkd->rhqd", weights.astype(values.dtype), values)
        return higher, total * fade + weights.sum(-1, keepdims=True), mixed

    narrow = jnp.zeros((*query.shape[:3], 1), jnp.float32)
    start = narrow + jnp.finfo(jnp.float32).min, narrow, jnp.zeros(query.shape, jnp.float32)
    _, total, mixed = lax.fori_loop(0, batch.positions.max() // reach + 1, one_pass, start)
    mixed = (mixed / jnp.maximum(total, 1e-30)).astype(query.dtype)
    return mixed.reshape(rows, kv_heads, columns, group, size).swapaxes(1, 2).reshape(rows, columns, -1)
