"""Causal windowed attention on a rolling cache."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jax_attn._core.checks import UNBOUNDED, Arguments, Shape
from jax_attn._core.sharding import NO_HEADS, Split
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._kernels.local.operands import Frame
from jax_attn._ops.attention import Attention, check_attention, run_local_attention
from jax_attn._ops.windowed import OPERATION, WindowPattern

# A cache beyond both of these is a mistake, unless the caller expects sequences that fill it.
_MANY_SLOTS, _MANY_BYTES = 2**17, 2**31


class Cache(NamedTuple):
    """An example's `p`-th real token is in slot `p % slots`. Users store this."""

    cached_key: Float[Array, "*batch slots kv_heads head_dim"]
    cached_value: Float[Array, "*batch slots kv_heads head_dim"]
    cache_index: Int32[Array, "*batch"]  # the real tokens so far

    def positions(self, length: int, token_mask: Array | None) -> Int32[Array, "*batch length"]:
        """Of the next tokens. Padding takes that of the real token after it."""
        if token_mask is None:
            return _count_from(self.cache_index, length)
        counts = token_mask.astype(jnp.int32)
        return self.cache_index[..., None] + counts.cumsum(-1, jnp.int32) - counts


def _count_from(start: Array, length: int) -> Array:
    steps = jax.lax.broadcasted_iota(jnp.int32, (*[1] * start.ndim, length), start.ndim)
    return start[..., None] + steps


def _slots(pattern: WindowPattern) -> int | None:
    """None where the window has no bound."""
    if not pattern.is_causal and pattern.right != 0:
        raise ValueError(
            f"decoding needs a causal layer, got window={(pattern.left, pattern.right)} and "
            "is_causal=False. Build it with is_causal=True."
        )
    slots = pattern.margin().before + 1
    return slots if slots < UNBOUNDED else None


def empty_cache(pattern: WindowPattern, tokens: Shape, head: Shape, dtype: DTypeLike) -> Cache:
    """For keys of `[*tokens, *head]`. Their length matters only to a window without a bound."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"a cache's dtype must be a floating type, got {jnp.dtype(dtype)}.")
    *batch, length = tokens
    slots = _slots(pattern) or max(length, 1)
    shape = (*batch, slots, *head)
    if (
        slots > max(length, _MANY_SLOTS)
        and (size := 2 * math.prod(shape) * jnp.dtype(dtype).itemsize) > _MANY_BYTES
    ):
        raise ValueError(
            f"this window needs a cache of {slots:,} slots, or {size / 1e9:.1f} GB, for sequences "
            f"of {length:,} tokens. Use window=None, whose cache holds just that length, or ask "
            f"for a length of {slots:,} to get it anyway."
        )
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(batch, jnp.int32))


def check_cache(cache: Cache, pattern: WindowPattern, batch: Shape, head: Shape) -> None:
    stored = cache.cached_key.shape
    shape = (*batch, _slots(pattern) or stored[-3], *head)
    if (stored, cache.cached_value.shape, cache.cache_index.shape) != (shape, shape, batch):
        raise ValueError(
            f"this call needs a cache of [*batch, slots, kv_heads, head_dim] = {shape}, and the "
            f"layer holds one of {stored}. Initialise the cache for this batch."
        )


def decode(
    cache: Cache, given: Arguments, pattern: WindowPattern, rules: Preconditions
) -> tuple[Array, Cache]:
    """Appends each example's real tokens to a checked cache, and gives their attention.

    `given` are `windowed_attention`'s. The caller guards its results with `rules`.
    """
    out, advanced = _decode(cache, check_attention(given, token_axes=1), pattern)
    if _slots(pattern) is None:
        most = cache.cached_key.shape[-3]
        rule = (
            f"the cache of a window without a bound is full at {most} tokens, and this call makes "
            "{}. Initialise the cache for a greater length."
        )
    else:
        most = UNBOUNDED - 1
        rule = f"a decoded sequence may have {most} tokens, and this call makes {{}}."
    rules.require(advanced.cache_index <= most, rule, advanced.cache_index)
    return out, advanced


def _by_example(function: Callable[..., Array], vectors: list[Array], *indices: Array) -> Array:
    """Maps a function from one example's `[tokens, heads, dim]` arrays to another such."""
    rank = vectors[0].ndim
    for _ in range(rank - 3):
        function = jax.vmap(function)
    split = Split([*((x, -2) for x in vectors), *((x, NO_HEADS) for x in indices)], rank - 3)
    return split.hide(function, split.spec(rank, -2))(*vectors, *indices)


def _take(x: Array, tokens: Array) -> Array:
    return _by_example(lambda x, tokens: x[tokens], [x], tokens)


@functools.partial(jax.jit, static_argnames="pattern")
def _decode(cache: Cache, call: Attention, pattern: WindowPattern) -> tuple[Array, Cache]:
    length, real = call.queries[0], call.token_mask
    counts = jnp.full(call.batch, length, jnp.int32) if real is None else real.sum(-1, jnp.int32)
    order_matters = (
        call.relative_bias is not None
        or call.dropout_seeds is not None
        or max(pattern.dilations) > 1
    )
    if length == 1 and not order_matters:
        return _decode_in_place(cache, call, counts)
    if real is None or length <= 1:
        return _decode_in_order(cache, call, counts, pattern)

    # Windows count real tokens alone, so those move to the front.
    order = jnp.argsort(~real, stable=True)
    query, key, value = (_take(x, order) for x in (call.query, call.key, call.value))
    call = dataclasses.replace(call, query=query, key=key, value=value)
    out, cache = _decode_in_order(cache, call, counts, pattern)
    return _take(out, jnp.argsort(order)), cache


def _attend(call: Attention, keys: list[Array], pattern: WindowPattern, frame: Frame) -> Any:
    key, value = (x.astype(call.query.dtype) for x in keys)
    call = dataclasses.replace(call, key=key, value=value, token_mask=None)
    dilations = [[dilation] for dilation in pattern.dilations]
    return run_local_attention(OPERATION, call, [pattern.rule()], [frame], dilations)


def _decode_in_place(cache: Cache, call: Attention, counts: Array) -> tuple[Array, Cache]:
    """One token sees every filled slot, so the cache is read as it lies, and never copied."""
    slots = cache.cached_key.shape[-3]

    def write(cached: Array, new: Array, slot: Array) -> Array:
        return cached.at[slot].set(new[0].astype(cached.dtype), mode="drop")

    slot = jnp.where(counts > 0, cache.cache_index % slots, slots)
    keys = [
        _by_example(write, [cached, new], slot)
        for cached, new in zip(cache[:2], (call.key, call.value), strict=True)
    ]
    index = cache.cache_index + counts
    everything = WindowPattern(None, None, (1,) * call.heads, is_causal=False)
    frame = Frame(0, 0, counts * jnp.minimum(index, slots))
    return _attend(call, keys, everything, frame), Cache(keys[0], keys[1], index)


def _decode_in_order(
    cache: Cache, call: Attention, counts: Array, pattern: WindowPattern
) -> tuple[Array, Cache]:
    """Lines up the cache, oldest first, and the new tokens, of which `counts` are real."""
    slots, start = cache.cached_key.shape[-3], cache.cache_index
    end = start + counts

    def line_up(cached: Array, new: Array, start: Array) -> Array:
        oldest_first = (start + jnp.arange(slots, dtype=jnp.int32)) % slots
        return jnp.concatenate([cached[oldest_first], new.astype(cached.dtype)])

    keys = [
        _by_example(line_up, [cached, new], start)
        for cached, new in zip(cache[:2], (call.key, call.value), strict=True)
    ]
    # Slots that were never filled lie before the grid's start, and padding lies past its end.
    out = _attend(call, keys, pattern, Frame(start, start - slots, end))
    newest = counts[..., None] + _count_from(-end, slots) % slots
    return out, Cache(_take(keys[0], newest), _take(keys[1], newest), end)
