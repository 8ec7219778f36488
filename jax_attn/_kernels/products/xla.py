"""The products in plain JAX: each tile of queries against the halo of keys around it.

JAX never differentiates these, since each one's derivatives are the other two.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.loops import map_chunks, over_examples
from jax_attn._core.sharding import repeat_heads
from jax_attn._dispatch.operands import AXES, batch_of, extents_of, map_group
from jax_attn._kernels.local.xla.geometry import flat_indices, in_all_axes, tile_axes
from jax_attn._kernels.local.xla.softmax import take
from jax_attn._kernels.local.xla.tokens import locate
from jax_attn._kernels.products.operands import (
    AvInputs,
    AvtInputs,
    ProductData,
    ProductSpec,
    QkInputs,
)

_LONGEST_TILE = 128


class Tile(NamedTuple):
    queries: Int32[Array, " tile"]
    keys: Int32[Array, " halo"]
    sees: Bool[Array, "tile halo"]
    slots: Sequence[Array]  # for each axis, `[tile, halo]` along that axis


class Tiling:
    """One example's tiles, for heads that share their dilation."""

    def __init__(self, inputs: Any, data: ProductData, spec: ProductSpec) -> None:
        extents = extents_of(inputs)
        grids = extents["*queries"], extents["*keys"]
        self.axes = tile_axes(spec, *grids, _LONGEST_TILE)
        if data.dilations is not None:
            self.axes[-1] = self.axes[-1].with_dilation(data.dilations[0, -1])
        self._ids = None if data.segment_ids is None else data.segment_ids.ravel()
        self._tokens = locate(*grids, data.anchors, data.token_mask, self._ids is not None)
        self._heads = extents["heads"]
        self._shared = math.prod((*grids[1], extents["kv_heads"], extents["head_dim"]))

    def _tile(self, index: Array) -> Tile:
        axes, tokens = self.axes, self._tokens
        place = jnp.unravel_index(index, [a.tiles for a in axes])
        halos = [axes[a].halo(place[a], tokens.anchors[a]) for a in range(AXES)]
        members = [a.members()[i] for a, i in zip(axes, place, strict=True)]
        queries = flat_indices(members, [a.queries for a in axes])
        keys = flat_indices([halo.keys for halo in halos], [a.keys for a in axes])
        by_axis = zip(axes, halos, members, strict=True)
        sees = in_all_axes([h.in_window & (own < a.queries)[:, None] for a, h, own in by_axis])
        sees &= take(tokens.real_queries, queries)[:, None] & take(tokens.real_keys, keys)[None]
        if self._ids is not None:
            own = take(self._ids, take(tokens.own_key, queries))
            sees &= own[:, None] == take(self._ids, keys)[None]
        return Tile(queries, keys, sees, [halo.slot for halo in halos])

    def map(self, function: Callable[[Tile], Array]) -> Array:
        """Joins each tile's `[tile, heads, n]` into `[*queries, heads, n]`."""
        axes = self.axes
        results = map_chunks(
            jax.vmap(lambda index: function(self._tile(index))),
            jnp.arange(math.prod(a.tiles for a in axes), dtype=jnp.int32),
            scores_per_item=self._heads * math.prod(a.tile * a.halo_size for a in axes),
            shared=self._shared,
        )
        tiles, offsets = zip(*(jnp.divmod(a.places(), a.tile) for a in axes), strict=True)
        tile = flat_indices(tiles, [a.tiles for a in axes])
        places = tile * results.shape[1] + flat_indices(offsets, [a.tile for a in axes])
        joined = take(jax.lax.collapse(results, 0, 2), places)
        return joined.reshape(*(a.queries for a in axes), *joined.shape[1:])


def _pick(
    x: Float[Array, "tile heads n"], indices: Sequence[Array], sizes: Sequence[int]
) -> Float[Array, "tile heads m"]:
    """Gathers from each query's own box of `sizes`. `indices` has `[tile, m]` for each axis."""
    a, b, c = (index.clip(0, size - 1) for index, size in zip(indices, sizes, strict=True))
    flat = a[:, None, None, :, None, None] * sizes[1] + b[None, :, None, None, :, None]
    flat = flat * sizes[2] + c[None, None, :, None, None, :]
    return jnp.take_along_axis(x, flat.reshape(len(x), 1, -1), -1, mode="clip")


def _by_token(x: Array) -> Array:
    return jax.lax.collapse(x, 0, AXES).astype(sum_dtype(x.dtype))


def _grouped(x: Array, kv_heads: int) -> Array:
    return x.reshape(len(x), kv_heads, -1, x.shape[-1])


def _screened(vectors: Array) -> tuple[Array, Array]:
    """Returns finite vectors, and flags for those that were not. 0 times NaN would be NaN."""
    is_finite = jnp.isfinite(vectors)
    return jnp.where(is_finite, vectors, 0), ~is_finite.all(-1)


def qk(inputs: QkInputs, data: ProductData, spec: ProductSpec) -> Array:
    tiling, query, key = Tiling(inputs, data, spec), *map(_by_token, inputs)
    halo_sizes = [a.halo_size for a in tiling.axes]

    def one_tile(tile: Tile) -> Array:
        rows = _grouped(take(query, tile.queries), key.shape[1])
        scores = jnp.einsum("qhgd,khd->qhgk", rows, take(key, tile.keys))
        scores = jnp.where(
            tile.sees[:, None], jax.lax.collapse(scores, 1, 3) * spec.scale, spec.fill
        )
        places = [
            jnp.arange(rule.span, dtype=jnp.int32)[None] - slot[:, :1]
            for rule, slot in zip(spec.axes, tile.slots, strict=True)
        ]
        in_halo = [(at >= 0) & (at < size) for at, size in zip(places, halo_sizes, strict=True)]
        return jnp.where(
            in_all_axes(in_halo)[:, None], _pick(scores, places, halo_sizes), spec.fill
        )

    return tiling.map(one_tile)


def _weighted_sums(
    tiling: Tiling, spec: ProductSpec, weights: Array, is_bad: Array | None, values: Array
) -> Array:
    """Sums finite `values`. A row that sees one that `is_bad` gives NaN."""

    def one_tile(tile: Tile) -> Array:
        own = _pick(take(weights, tile.queries), tile.slots, [rule.span for rule in spec.axes])
        own = _grouped(own, values.shape[1])
        if is_bad is not None:
            own = jnp.where(take(is_bad, tile.keys).T[None, :, None], jnp.nan, own)
        own = jnp.where(tile.sees[:, None, None], own, 0)
        return jax.lax.collapse(jnp.einsum("qhgk,khd->qhgd", own, take(values, tile.keys)), 1, 3)

    return tiling.map(one_tile) * spec.scale


def av(inputs: AvInputs, data: ProductData, spec: ProductSpec) -> Array:
    values, is_bad = _screened(_by_token(inputs.value))
    return _weighted_sums(
        Tiling(inputs, data, spec), spec, _by_token(inputs.weights), is_bad, values
    )


def avt(inputs: AvtInputs, data: ProductData, spec: ProductSpec) -> Array:
    vectors, is_bad = _screened(inputs.query.astype(inputs.weights.dtype))
    weights = _by_token(jnp.where(is_bad[..., None], jnp.nan, inputs.weights))
    shape = (*inputs.outline.shape[:-1], vectors.shape[-1])
    sums = functools.partial(_weighted_sums, Tiling(inputs, data, spec), spec, weights, None)
    zeros = jnp.zeros_like(vectors, shape=shape)
    return jax.vjp(lambda values: sums(_by_token(values)), zeros)[1](vectors)[0]


def _head_by_head(product: Callable[..., Array], inputs: Any, data: ProductData) -> Array:
    """Gives each head its own tiles. The copies of a key head then have their results summed."""
    extents = extents_of(inputs)
    apart = map_group(lambda _, x: repeat_heads(x, -2, extents["heads"])[..., None, :], inputs)
    one_head = jax.vmap(
        lambda inputs, dilation: product(inputs, data._replace(dilations=dilation[None])),
        in_axes=(AXES, 0),
        out_axes=AXES,
    )
    out = one_head(apart, data.dilations)[..., 0, :]
    if not isinstance(inputs, AvtInputs):
        return out
    return out.reshape(*out.shape[:AXES], extents["kv_heads"], -1, out.shape[-1]).sum(-2)


def over_batch(product: Callable[..., Array]) -> Callable[..., tuple[Array]]:
    """Turns a product of one example into a `Kernel`'s `in_jax`."""

    def in_jax(inputs: Any, data: ProductData, spec: ProductSpec) -> tuple[Array]:
        one_example = functools.partial(product, spec=spec)
        if data.dilations is not None:
            one_example = functools.partial(_head_by_head, one_example)
        return (over_examples(one_example, len(batch_of(inputs)))(inputs, data),)

    return in_jax
