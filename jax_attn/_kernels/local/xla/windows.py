"""Attention within windows: each tile of queries against the halo of keys around it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.loops import ceil_div, map_chunks, with_least_capacity
from jax_attn._core.sharding import repeat_heads
from jax_attn._dispatch.operands import AXES
from jax_attn._kernels.local.operands import LocalSpec
from jax_attn._kernels.local.xla.geometry import (
    Halo,
    TiledAxis,
    flat_indices,
    hull,
    in_all_axes,
    tile_axes,
)
from jax_attn._kernels.local.xla.softmax import Dense, Keys, Partial, Queries, attend, take

Grid = tuple[int, ...]

# From (piece, offset, group) for each axis to (piece, group) for each, then the offsets.
_TILE_ORDER = (0, 2, 3, 5, 6, 8, 1, 4, 7)

# Ranges narrow a halo to this many keys at the least, which suit tiles of up to so many queries.
_LEAST_HALO, _TILE_IN_RANGES = 320, 64


class Windows(NamedTuple):
    """One example's operands for attention within windows, with tokens in row-major order."""

    queries: Queries
    keys: Keys
    bias: Array | None
    dense: Dense
    anchors: Array
    dilations: Array | None


def _to_tiles(x: Array, axes: Sequence[TiledAxis]) -> Array:
    """Rearranges `[queries, ...]` into `[tiles, tile, ...]`."""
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


def _tile_bias(table: Array, halos: Sequence[Halo]) -> Array:
    """Gathers a tile's bias, `[heads, tile, halo]`, from the table, `[heads, *table]`."""
    for a in reversed(range(AXES)):
        table = jnp.take(table, halos[a].bias_index, axis=1 + a, mode="clip")
    table = table.transpose(0, 1, 3, 5, 2, 4, 6)
    return table.reshape(len(table), math.prod(table.shape[1:4]), -1)


def _attend_tiles(
    tiles: Queries, call: Windows, spec: LocalSpec, axes: Sequence[TiledAxis]
) -> Partial:
    def attend_tile(index: Array, tile: Queries) -> Partial:
        place = jnp.unravel_index(index, [a.tiles for a in axes])
        least = (0, 0, 0 if tile.ranges is None else hull(tile.ranges)[0])
        halos = [axes[a].halo(place[a], call.anchors[a], least[a]) for a in range(AXES)]
        seen = take(call.keys, flat_indices([h.keys for h in halos], [a.keys for a in axes]))
        in_window = in_all_axes([halo.in_window for halo in halos])
        tile_bias = None if call.bias is None else _tile_bias(call.bias, halos)
        return attend(tile, seen, spec.scoring, call.dense, in_window, tile_bias)

    return map_chunks(
        lambda chunk: jax.vmap(attend_tile)(*chunk),
        (jnp.arange(len(tiles.vectors), dtype=jnp.int32), tiles),
        scores_per_item=tiles.vectors.shape[2] * math.prod(a.tile * a.halo_size for a in axes),
        shared=call.keys.vectors.size + call.keys.values.size + call.dense.bias_size,
    )


def _attend_head_by_head(call: Windows, spec: LocalSpec, axes: Sequence[TiledAxis]) -> Partial:
    """Gathers tiles head by head. Sorting heads by dilation would move them between devices."""

    def one_head(call: Any) -> Partial:
        line = axes[-1].with_dilation(call.dilations[-1])
        tiles = take(call.queries, line.members())
        partials = _attend_tiles(tiles, call, spec, [*axes[:-1], line])
        return take(
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:, 0], partials), line.places()
        )

    def apart(x: Any) -> Any:
        return None if x is None else x[:, :, None]

    queries, keys, heads = call.queries, call.keys, call.queries.vectors.shape[1]
    vectors, values = (apart(repeat_heads(x, -2, heads)) for x in (keys.vectors, keys.values))
    is_bad = repeat_heads(apart(keys.is_bad), -2, heads)
    in_axes: Any = Windows(
        Queries(1, None, None, 1, None, None),  # type: ignore[arg-type]
        Keys(1, 1, 1, None, None, None, 1, None),  # type: ignore[arg-type]
        0,  # type: ignore[arg-type]
        jax.tree.map(lambda x: 0 if len(x) > 1 else None, call.dense),
        None,  # type: ignore[arg-type]
        0,  # type: ignore[arg-type]
    )
    call = call._replace(
        queries=queries._replace(vectors=apart(queries.vectors), codes=apart(queries.codes)),
        keys=keys._replace(vectors=vectors, values=values, is_bad=is_bad, codes=apart(keys.codes)),
        bias=None if call.bias is None else call.bias[:, None],
        dense=jax.tree.map(lambda x: x[:, None] if len(x) > 1 else x, call.dense),
    )
    return jax.vmap(one_head, [in_axes], out_axes=1)(call)


def _attend(call: Windows, spec: LocalSpec, axes: Sequence[TiledAxis], halo_size: int) -> Partial:
    axes = [*axes[:-1], axes[-1]._replace(halo_size=halo_size)]
    if call.dilations is not None:
        return _attend_head_by_head(call, spec, axes)
    tiles = jax.tree.map(lambda x: _to_tiles(x, axes), call.queries)
    return jax.tree.map(lambda x: _from_tiles(x, axes), _attend_tiles(tiles, call, spec, axes))


def attend_in_windows(call: Windows, spec: LocalSpec, query_grid: Grid, key_grid: Grid) -> Partial:
    """Attends within windows. With ranges, the tile with the longest halo sizes all the halos."""
    ranges = call.queries.ranges
    axes = tile_axes(spec, query_grid, key_grid, 128 if ranges is None else _TILE_IN_RANGES)
    line, in_halos = axes[-1], functools.partial(_attend, call, spec, axes)
    if ranges is None or line.halo_size <= _LEAST_HALO:
        return in_halos(line.halo_size)

    def longest(dilation: int) -> Array:
        start, stop = hull(take(ranges, line.with_dilation(jnp.int32(dilation)).members()))
        return ceil_div((stop - start).max(), dilation)

    needed = functools.reduce(jnp.maximum, (longest(head[-1]) for head in spec.dilations))
    return with_least_capacity(in_halos, lambda _: needed, _LEAST_HALO, line.halo_size)
