"""Attention within windows: each tile of queries against the halo of keys around it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.loops import map_chunks, with_least_capacity
from jax_attn._core.sharding import repeat_heads
from jax_attn._dispatch.operands import AXES
from jax_attn._kernels.local.operands import LocalSpec
from jax_attn._kernels.local.xla.geometry import Halo, TiledAxis
from jax_attn._kernels.local.xla.softmax import Keys, Partial, Queries, attend, take

Grid = tuple[int, ...]

# From (piece, offset, group) for each axis to (piece, group) for each, then the offsets.
_TILE_ORDER = (0, 2, 3, 5, 6, 8, 1, 4, 7)


def _tile_axes(spec: LocalSpec, queries: Grid, keys: Grid) -> list[TiledAxis]:
    """Tiles of about 64 queries make good matrix products and halos that waste little."""
    dilations = list(zip(*spec.dilations, strict=True))
    long_axes = sum(size > min(steps) for size, steps in zip(queries, dilations, strict=True))
    return [
        TiledAxis.of(rule, d, q, k, {2: 8, 3: 4}.get(long_axes, min(max(rule.span // 4, 32), 128)))
        for rule, d, q, k in zip(spec.axes, dilations, queries, keys, strict=True)
    ]


def _to_tiles(x: Array, axes: Sequence[TiledAxis]) -> Array:
    """`[queries, ...]` to `[tiles, tile, ...]`."""
    rest = x.shape[1:]
    x = x.reshape(*(a.queries for a in axes), *rest)
    x = jnp.pad(x, [(0, a.tiles * a.tile - a.queries) for a in axes] + [(0, 0)] * len(rest))
    x = x.reshape(*(size for a in axes for size in (a.pieces, a.tile, a.groups)), *rest)
    x = x.transpose(*_TILE_ORDER, *range(len(_TILE_ORDER), x.ndim))
    return x.reshape(-1, math.prod(a.tile for a in axes), *rest)


def _from_tiles(x: Array, axes: Sequence[TiledAxis]) -> Array:
    rest = x.shape[2:]
    sizes = [size for a in axes for size in (a.pieces, a.tile, a.groups)]
    x = x.reshape(*(sizes[i] for i in _TILE_ORDER), *rest)
    x = x.transpose(*np.argsort(_TILE_ORDER), *range(len(_TILE_ORDER), x.ndim))
    x = x.reshape(*(a.tiles * a.tile for a in axes), *rest)
    return x[tuple(slice(a.queries) for a in axes)].reshape(-1, *rest)


def _tile_mask(halos: Sequence[Halo]) -> Array:
    """`[tile, halo]`."""
    a, b, c = (halo.in_window for halo in halos)
    mask = a[:, None, None, :, None, None] & b[None, :, None, None, :, None]
    mask &= c[None, None, :, None, None, :]
    return mask.reshape(len(a) * len(b) * len(c), -1)


def _tile_bias(table: Array, halos: Sequence[Halo]) -> Array:
    """`[heads, *table]` to `[heads, tile, halo]`."""
    for a in reversed(range(AXES)):
        table = jnp.take(table, halos[a].bias_index, axis=1 + a, mode="clip")
    table = table.transpose(0, 1, 3, 5, 2, 4, 6)
    return table.reshape(len(table), math.prod(table.shape[1:4]), -1)


def _attend_tiles(
    tiles: Queries,
    keys: Keys,
    bias: Array | None,
    frames: Array,
    spec: LocalSpec,
    axes: Sequence[TiledAxis],
) -> Partial:
    def attend_tile(index: Array, tile: Queries) -> Partial:
        place = jnp.unravel_index(index, [a.tiles for a in axes])
        halos = [a.halo(i, frame) for a, i, frame in zip(axes, place, frames, strict=True)]
        k0, k1, k2 = jnp.ix_(*(halo.keys for halo in halos))
        seen = take(keys, ((k0 * axes[1].keys + k1) * axes[2].keys + k2).ravel())
        tile_bias = None if bias is None else _tile_bias(bias, halos)
        return attend(tile, seen, spec.scoring, _tile_mask(halos), tile_bias)

    return map_chunks(
        lambda chunk: jax.vmap(attend_tile)(*chunk),
        (jnp.arange(len(tiles.vectors), dtype=jnp.int32), tiles),
        scores_per_item=tiles.vectors.shape[2] * math.prod(a.tile * a.halo_size for a in axes),
        shared=keys.vectors.size + keys.values.size,
    )


def _attend_head_by_head(
    queries: Queries,
    keys: Keys,
    bias: Array | None,
    frames: Array,
    dilations: Array,
    spec: LocalSpec,
    axes: Sequence[TiledAxis],
) -> Partial:
    """For a sequence whose heads differ in dilation.

    Each head gathers its own tiles. Sorting heads by dilation would move them between devices.
    """

    def one_head(queries: Queries, keys: Keys, bias: Array | None, dilation: Array) -> Partial:
        line = axes[-1].with_dilation(dilation)
        tiles = take(queries, line.members())
        partials = _attend_tiles(tiles, keys, bias, frames, spec, [*axes[:-1], line])
        return take(
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:, 0], partials), line.places()
        )

    def apart(x: Any) -> Any:
        return None if x is None else x[:, :, None]

    heads = queries.vectors.shape[1]
    vectors, values = (apart(repeat_heads(x, -2, heads)) for x in (keys.vectors, keys.values))
    is_bad = repeat_heads(apart(keys.is_bad), -2, heads)
    in_axes = (Queries(1, None, None, 1), Keys(1, 1, 1, None, None, None, 1), 0, 0)  # type: ignore[arg-type]
    return jax.vmap(one_head, in_axes, out_axes=1)(
        queries._replace(vectors=apart(queries.vectors), codes=apart(queries.codes)),
        keys._replace(vectors=vectors, values=values, is_bad=is_bad, codes=apart(keys.codes)),
        None if bias is None else bias[:, None],
        dilations[:, -1],
    )


def attend_in_windows(
    queries: Queries,
    keys: Keys,
    bias: Array | None,
    frames: Array,
    dilations: Array | None,
    query_grid: Grid,
    key_grid: Grid,
    spec: LocalSpec,
) -> Partial:
    """Tokens are in row-major order of their grids."""
    axes = _tile_axes(spec, query_grid, key_grid)
    if dilations is not None:
        return _attend_head_by_head(queries, keys, bias, frames, dilations, spec, axes)
    tiles = jax.tree.map(lambda x: _to_tiles(x, axes), queries)
    partials = _attend_tiles(tiles, keys, bias, frames, spec, axes)
    return jax.tree.map(lambda x: _from_tiles(x, axes), partials)


def attend_in_segments(
    in_windows: Callable[[LocalSpec], Partial], spec: LocalSpec, bounds: Array
) -> Partial:
    """Narrows the windows to about the longest segment."""
    *others, rule = spec.axes

    def within(reach: int) -> Partial:
        narrow = dataclasses.replace(
            rule, before=min(rule.before, reach), after=min(rule.after, reach)
        )
        return in_windows(dataclasses.replace(spec, axes=(*others, narrow)))

    longest = (bounds[:, 1] - bounds[:, 0]).max()
    return with_least_capacity(within, longest, 128, min(max(rule.before, rule.after), len(bounds)))
