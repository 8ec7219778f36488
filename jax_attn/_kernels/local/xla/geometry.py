"""One axis of a grid, cut into tiles. The terms are those of `common/window.h`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jax_attn._core.checks import UNBOUNDED
from jax_attn._core.loops import ceil_div
from jax_attn._kernels.local.operands import Axis, Geometry


def key_ranks(rule: Axis, rank: Array, members: Array) -> tuple[Array, Array]:
    """The half-open interval of ranks that the query of `rank` sees in a group of `members`."""
    if not rule.shifts:
        after = rule.span - rule.before
        return jnp.maximum(rank - rule.before, 0), jnp.minimum(rank + after, members)
    first = rank - rank % rule.stride
    if rule.causal:
        return jnp.maximum(jnp.minimum(first + rule.stride, members) - rule.span, 0), rank + 1
    begin = jnp.minimum(first + rule.stride // 2 - rule.before, members - rule.span).clip(min=0)
    return begin, jnp.minimum(begin + rule.span, members)


def first_slot(rule: Axis, rank: Array, members: Array) -> Array:
    """The rank that a query's first slot stands for. A window cut by an edge has no key there."""
    return key_ranks(rule, rank, members)[0] if rule.shifts else rank - rule.before


def hull(ranges: Array) -> tuple[Array, Array]:
    """Returns the least interval that holds all non-empty ranges of `[..., tile, 2]`."""
    start, stop = ranges[..., 0], ranges[..., 1]
    return (
        jnp.where(start < stop, start, UNBOUNDED).min(-1),
        jnp.where(start < stop, stop, 0).max(-1),
    )


class Halo(NamedTuple):
    keys: Int32[Array, " halo"]  # indices into the buffer, wherever any query sees them
    in_window: Bool[Array, "tile halo"]
    bias_index: Int32[Array, "tile halo"]
    slot: Int32[Array, "tile halo"]


class TiledAxis(NamedTuple):
    """Query `(piece * tile + offset) * groups + group` is in tile `piece * groups + group`."""

    rule: Axis
    queries: int
    keys: int
    tile: int
    tiles: int
    halo_size: int
    dilation: Any  # traced where it differs between heads, and then so is `groups`
    groups: Any

    @classmethod
    def of(
        cls, rule: Axis, dilations: Sequence[int], queries: int, keys: int, largest_tile: int
    ) -> Self:
        """Returns a tiling that suits each of `dilations`, and is set to the first."""
        groups = [min(dilation, queries) for dilation in dilations]
        tile = min(ceil_div(queries, g * ceil_div(queries, g * largest_tile)) for g in groups)
        tiles = max(g * ceil_div(queries, g * tile) for g in groups)
        halo_size = min(rule.span + tile + rule.stride - 2, ceil_div(keys, min(dilations)))
        return cls(rule, queries, keys, tile, tiles, halo_size, dilations[0], groups[0])

    def with_dilation(self, dilation: Array) -> Self:
        return self._replace(dilation=dilation, groups=jnp.minimum(dilation, self.queries))

    @property
    def pieces(self) -> int:
        return self.tiles // self.groups

    def members(self) -> Int32[Array, "tiles tile"]:
        """Returns the query in each place of each tile. Indices past the last query are padding."""
        piece, group = jnp.divmod(jnp.arange(self.tiles, dtype="int32")[:, None], self.groups)
        return (
            piece * self.tile + jnp.arange(self.tile, dtype="int32")[None]
        ) * self.groups + group

    def places(self) -> Int32[Array, " queries"]:
        """Returns each query's place in the flattened tiles, which inverts `members`."""
        rank, group = jnp.divmod(jnp.arange(self.queries, dtype="int32"), self.groups)
        return (rank // self.tile * self.groups + group) * self.tile + rank % self.tile

    def halo(self, index: Array, anchor: Int32[Array, "4"], least_place: Array | int = 0) -> Halo:
        """Returns the halo of tile `index`, which starts at key `least_place` or later."""
        query_origin, key_origin, extent, _ = anchor
        first_rank, group = jnp.divmod(query_origin + index % self.groups, self.dilation)
        members = ceil_div(extent - group, self.dilation)
        ranks = first_rank + index // self.groups * self.tile + jnp.arange(self.tile, dtype="int32")
        # A query outside the grid is padding. As its nearest neighbour inside, it moves no halo.
        ranks = ranks.clip(max=members - 1).clip(min=0)[:, None]
        begin, end = key_ranks(self.rule, ranks, members)

        first_stored = ceil_div(key_origin + least_place - group, self.dilation)
        end_stored = ceil_div(key_origin + self.keys - group, self.dilation)
        keys = jnp.maximum(begin[0], first_stored) + jnp.arange(self.halo_size, dtype="int32")
        return Halo(
            keys=(group + keys * self.dilation - key_origin).clip(0, self.keys - 1),
            in_window=(begin <= keys[None]) & (keys[None] < jnp.minimum(end, end_stored)),
            bias_index=keys[None] - ranks + self.rule.bias_center,
            slot=keys[None] - first_slot(self.rule, ranks, members),
        )


def tile_axes(
    spec: Geometry, queries: Sequence[int], keys: Sequence[int], longest: int
) -> list[TiledAxis]:
    """Cuts the grid into tiles of about 64 queries, which multiply well and waste little halo."""
    dilations = list(zip(*spec.dilations, strict=True))
    long_axes = sum(size > min(steps) for size, steps in zip(queries, dilations, strict=True))
    return [
        TiledAxis.of(
            rule, d, q, k, {2: 8, 3: 4}.get(long_axes, min(max(rule.span // 4, 32), longest))
        )
        for rule, d, q, k in zip(spec.axes, dilations, queries, keys, strict=True)
    ]


def in_all_axes(flags: Sequence[Array]) -> Array:
    """Joins one `[tile, n]` array of flags for each axis into one for the whole tile."""
    a, b, c = flags
    joined = a[:, None, None, :, None, None] & b[None, :, None, None, :, None]
    joined &= c[None, None, :, None, None, :]
    return joined.reshape(len(a) * len(b) * len(c), -1)


def flat_indices(indices: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Returns the row-major indices of the box that has these `indices` along its axes."""
    a, b, c = jnp.ix_(*indices)
    return ((a * sizes[1] + b) * sizes[2] + c).ravel()
