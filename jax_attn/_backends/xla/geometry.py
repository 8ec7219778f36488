"""One axis of a grid, cut into tiles. The terms are those of `common/window.h`."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jax_attn._backends.operands import Axis
from jax_attn._backends.xla.loops import ceil_div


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


class Halo(NamedTuple):
    keys: Int32[Array, " halo"]  # indices into the buffer, wherever any query sees them
    in_window: Bool[Array, "tile halo"]
    bias_index: Int32[Array, "tile halo"]


@dataclass(frozen=True)
class TiledAxis:
    """Query `(piece * tile + offset) * groups + group` is in tile `piece * groups + group`."""

    rule: Axis
    dilation: int
    queries: int
    keys: int
    largest_tile: int

    @property
    def groups(self) -> int:
        return min(self.dilation, self.queries)

    @property
    def pieces(self) -> int:
        return ceil_div(self.queries, self.groups * self.largest_tile)

    @property
    def tile(self) -> int:
        return ceil_div(self.queries, self.groups * self.pieces)

    @property
    def tiles(self) -> int:
        return self.pieces * self.groups

    @property
    def halo_size(self) -> int:
        widest = self.rule.span + self.tile + self.rule.stride - 2
        return min(widest, ceil_div(self.keys, self.dilation))

    def halo(self, index: Array, frame: Int32[Array, "3"]) -> Halo:
        query_origin, key_origin, extent = frame
        first_rank, group = jnp.divmod(query_origin + index % self.groups, self.dilation)
        members = ceil_div(extent - group, self.dilation)
        ranks = first_rank + index // self.groups * self.tile + jnp.arange(self.tile, dtype="int32")
        # A query outside the grid is padding. As its nearest neighbour inside, it moves no halo.
        ranks = ranks.clip(max=members - 1).clip(min=0)[:, None]
        begin, end = key_ranks(self.rule, ranks, members)

        first_stored = ceil_div(key_origin - group, self.dilation)
        end_stored = ceil_div(key_origin + self.keys - group, self.dilation)
        keys = jnp.maximum(begin[0], first_stored) + jnp.arange(self.halo_size, dtype="int32")
        return Halo(
            keys=(group + keys * self.dilation - key_origin).clip(0, self.keys - 1),
            in_window=(begin <= keys) & (keys < jnp.minimum(end, end_stored)),
            bias_index=keys - ranks + self.rule.bias_center,
        )
