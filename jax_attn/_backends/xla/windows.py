"""Attention within windows: each tile of queries against the halo of keys around it."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.operands import AXES, LocalSpec
from jax_attn._backends.xla.geometry import Halo, TiledAxis
from jax_attn._backends.xla.loops import map_chunks
from jax_attn._backends.xla.softmax import Keys, Partial, Queries, attend, take

Grid = tuple[int, ...]

# From (piece, offset, group) for each axis to (piece, group) for each, then the offsets.
_TILE_ORDER = (0, 2, 3, 5, 6, 8, 1, 4, 7)


def _tile_axes(spec: LocalSpec, dilation: Grid, queries: Grid, keys: Grid) -> list[TiledAxis]:
    """Tiles of about 64 queries make good matrix products and halos that waste little."""
    long_axes = sum(size > step for size, step in zip(queries, dilation, strict=True))
    return [
        TiledAxis(rule, d, q, k, {2: 8, 3: 4}.get(long_axes, min(max(rule.span // 4, 32), 128)))
        for rule, d, q, k in zip(spec.axes, dilation, queries, keys, strict=True)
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
    mask = a[:, None, None, :, None, None] & b[:, None, None, :, None] & c[:, None, None, :]
    return mask.reshape(len(a) * len(b) * len(c), -1)


def _tile_bias(table: Array, halos: Sequence[Halo]) -> Array:
    """`[heads, *table]` to `[heads, tile, halo]`."""
    for a in reversed(range(AXES)):
        table = jnp.take(table, halos[a].bias_index, axis=1 + a, mode="clip")
    table = table.transpose(0, 1, 3, 5, 2, 4, 6)
    return table.reshape(len(table), math.prod(table.shape[1:4]), -1)


def _attend_tiles(
    queries: Queries,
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

    tiles = jax.tree.map(lambda x: _to_tiles(x, axes), queries)
    partials = map_chunks(
        lambda chunk: jax.vmap(attend_tile)(*chunk),
        (jnp.arange(len(tiles.vectors), dtype=jnp.int32), tiles),
        scores_per_item=queries.vectors.shape[1] * math.prod(a.tile * a.halo_size for a in axes),
        shared=keys.vectors.size + keys.values.size,
    )
    return jax.tree.map(lambda x: _from_tiles(x, axes), partials)


def attend_in_windows(
    queries: Queries,
    keys: Keys,
    bias: Array | None,
    frames: Array,
    spec: LocalSpec,
    query_grid: Grid,
    key_grid: Grid,
) -> Partial:
    """Tokens are in row-major order of their grids."""
    tilings = {d: _tile_axes(spec, d, query_grid, key_grid) for d in spec.dilations}
    if len(tilings) == 1:
        return _attend_tiles(queries, keys, bias, frames, spec, *tilings.values())

    # Dilation shapes the tiles, so the heads that share one run together.
    sharing = queries.vectors.shape[1] // keys.vectors.shape[1]
    parts: list[Partial] = []
    order: list[int] = []
    for dilation, axes in tilings.items():
        heads = np.array([h for h, d in enumerate(spec.dilations) if d == dilation])
        their_queries = queries._replace(
            vectors=queries.vectors[:, heads],
            codes=None if queries.codes is None else queries.codes[:, heads],
        )
        their_keys = keys._replace(
            vectors=keys.vectors[:, heads // sharing],
            values=keys.values[:, heads // sharing],
            codes=None if keys.codes is None else keys.codes[:, heads],
        )
        their_bias = None if bias is None else bias[heads]
        parts.append(_attend_tiles(their_queries, their_keys, their_bias, frames, spec, axes))
        order.extend(heads)
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, 1)[:, np.argsort(order)], *parts)
