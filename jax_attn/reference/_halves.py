"""The halves of an attention, with every query's window of keys gathered."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.keywords import refuse_rest, take
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._ops import finer, products
from jax_attn._ops.patterns import NeighborhoodPattern
from jax_attn._ops.products import Half
from jax_attn.reference._neighborhood import window_along


class Slots(NamedTuple):
    """One example's slots. Tokens are counted row by row."""

    key: Int[Array, "queries #heads slots"]
    is_seen: Bool[Array, "queries #heads slots"]
    bias: Float[Array, "queries heads slots"] | float = 0.0


def _in_window(half: Half, real: Array, ids: Array | None) -> Slots:
    (queries,), (keys,), pattern = half.queries, half.keys, half.pattern
    i = jnp.arange(keys - queries, keys)[:, None, None]
    steps = np.array([min(d, keys) for d in pattern.dilations])[:, None]
    j = i + steps * jnp.arange(-pattern.left, pattern.right + 1).clip(-keys, keys)
    is_seen = (j >= 0) & (j < keys) & real[i] & real[j]
    return Slots(j, is_seen if ids is None else is_seen & (ids[i] == ids[j]))


def _in_neighborhood(half: Half, real: Array, sizes: Array | None) -> Slots:
    grid, pattern = half.keys, half.pattern
    cells = np.indices(half.queries).reshape(len(grid), -1).T // finer.ratios(half.queries, grid)
    slots = np.indices(pattern.kernel_size).reshape(len(grid), -1)
    real, is_seen, keys, entries = real.reshape(grid), jnp.array(True), [], []
    for axis, (i, c) in enumerate(zip(cells.T[:, :, None], slots, strict=True)):
        n = grid[axis] if sizes is None else sizes[axis]
        k, s = pattern.kernel_size[axis], pattern.stride[axis]
        d = min(pattern.dilation[axis], grid[axis])
        if pattern.wrap[axis]:
            steps = c - k // 2 + 0 * i
        else:
            lo, hi = window_along(i, n, k, s, d, pattern.is_causal[axis])
            is_seen &= (i < n) & (lo + c < hi)
            steps = lo + c - i // d
        keys.append((i + d * steps) % grid[axis])
        entries.append(steps + k - 1)
    is_seen &= real[*cells.T][:, None] & real[*keys]
    found = Slots(jnp.ravel_multi_index(keys, grid, "clip")[:, None], is_seen[:, None])
    if half.relative_bias is None:
        return found
    table = half.relative_bias.astype(sum_dtype(half.by_key.dtype))
    return found._replace(bias=jnp.where(is_seen, table[:, *entries], 0).swapaxes(0, 1))


def _multiply(half: Half, slots: int, find_slots: Callable[..., Slots], further: Any) -> Array:
    """Gives `find_slots` each example's token mask, and its part of `further`."""
    wide, heads = sum_dtype(half.by_key.dtype), half.heads
    width, dtype = (
        (half.by_key.shape[-1], half.by_key.dtype) if half.fill is None else (slots, wide)
    )
    shape = (*half.by_query.shape[:-1], width)
    if math.prod(shape) == 0:
        return jnp.zeros(shape, dtype)

    def one_example(by_query: Array, by_key: Array, real: Array, further: Any) -> Array:
        key, is_seen, bias = find_slots(half, real, further)
        by_query, by_key = (x.reshape(-1, *x.shape[-2:]).astype(wide) for x in (by_query, by_key))
        by_key = jnp.repeat(by_key, heads // by_key.shape[1], axis=1)
        windows = jnp.where(is_seen[..., None], by_key[key, jnp.arange(heads)[:, None]], 0)
        if half.fill is None:
            return (jnp.where(is_seen, by_query, 0)[..., None] * windows).sum(-2)
        products = jnp.where(is_seen[..., None], by_query[:, :, None], 0) * windows
        return jnp.where(is_seen, half.scale * products.sum(-1) + bias, half.fill)

    function = one_example
    for _ in half.batch:
        function = jax.vmap(function)
    real = jnp.ones(half.by_key.shape[:-2], bool) if half.token_mask is None else half.token_mask
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return function(half.by_query, half.by_key, real, further).reshape(shape).astype(dtype)


def _own(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _windowed(half: Half, window: Any, options: dict[str, Any]) -> Array:
    half = products.in_window(half, window, **_own(options, "dilation", "segment_ids"))
    refuse_rest("the reference", options)
    slots = half.pattern.left + half.pattern.right + 1
    return _multiply(half, slots, _in_window, half.segment_ids)


def _neighborhood(half: Half, pattern: NeighborhoodPattern, options: dict[str, Any]) -> Array:
    rules = Preconditions(len(half.batch))
    arrays = (
        _own(options, "sizes") if half.fill is None else _own(options, "sizes", "relative_bias")
    )
    half = products.in_neighborhood(half, pattern, rules, **arrays)
    refuse_rest("the reference", options)
    result = _multiply(half, math.prod(pattern.kernel_size), _in_neighborhood, half.sizes)
    return rules.guard(result, is_portable=True)


def windowed_qk(query: Any, key: Any, window: Any, **options: Any) -> Array:
    """Computes `jax_attn.windowed_qk` by gathering every window, to check small cases."""
    half = products.check_qk(query, key, 1, **_own(options, "token_mask", "scale", "fill"))
    return _windowed(half, window, options)


def windowed_av(weights: Any, value: Any, window: Any, **options: Any) -> Array:
    """Computes `jax_attn.windowed_av` by gathering every window, to check small cases."""
    half = products.check_av(weights, value, 1, **_own(options, "token_mask"))
    return _windowed(half, window, options)


def neighborhood_qk(query: Any, key: Any, kernel_size: Any, **options: Any) -> Array:
    """Computes `jax_attn.neighborhood_qk` by gathering every window, to check small cases."""
    pattern = NeighborhoodPattern.of(kernel_size, **take(options, NeighborhoodPattern.of))
    own = _own(options, "token_mask", "scale", "fill")
    half = products.check_qk(query, key, len(pattern.kernel_size), **own)
    return _neighborhood(half, pattern, options)


def neighborhood_av(weights: Any, value: Any, kernel_size: Any, **options: Any) -> Array:
    """Computes `jax_attn.neighborhood_av` by gathering every window, to check small cases."""
    pattern = NeighborhoodPattern.of(kernel_size, **take(options, NeighborhoodPattern.of))
    own = _own(options, "token_mask")
    half = products.check_av(weights, value, len(pattern.kernel_size), **own)
    return _neighborhood(half, pattern, options)
