"""Puts a call's arrays on the kernels' grid, which always has three axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_attn._core.checks import UNBOUNDED, Shape
from jax_attn._core.sharding import stack
from jax_attn._dispatch.operands import AXES
from jax_attn._kernels.local.operands import Anchor, Axis, Geometry
from jax_attn._ops.patterns import NeighborhoodPattern, WindowPattern


class Grid(NamedTuple):
    batch_rank: int
    queries: Shape
    keys: Shape

    @property
    def _missing(self) -> int:
        return AXES - len(self.queries)

    def widen(self, x: Any, at: int | None = None) -> Any:
        """Adds the missing token axes before axis `at`, by default the first after the batch."""
        at = self.batch_rank if at is None else at
        return None if x is None else jnp.expand_dims(x, range(at, at + self._missing))

    def widen_pairs(self, x: Any) -> Any:
        """Widens both token axes of `[*batch, heads, queries, keys]`."""
        return self.widen(self.widen(x, self.batch_rank + 2), self.batch_rank + 1)

    def narrow(self, x: Array) -> Array:
        return jnp.squeeze(x, range(self.batch_rank, self.batch_rank + self._missing))

    def over_batch(self, x: Any, own_rank: int) -> Any:
        missing = 0 if x is None else self.batch_rank + own_rank - x.ndim
        return None if x is None else jnp.expand_dims(x, range(missing))

    def anchors(self, anchors: Sequence[Anchor]) -> Array | None:
        """Stacks an anchor for each token axis, or returns None for a fixed whole grid.

        Their fields are scalars or `[*batch]`. `batched` sets those that are symbolic.
        """
        is_constant = all(isinstance(field, int) for anchor in anchors for field in anchor)
        if is_constant and list(anchors) == list(map(Anchor.whole, self.queries, self.keys)):
            return None
        anchors = [*[Anchor.whole(1, 1)] * self._missing, *anchors]
        rows = [stack([jnp.asarray(x, jnp.int32) for x in anchor], -1) for anchor in anchors]
        return self.over_batch(stack(rows, -2), 2)

    def geometry(
        self, pattern: WindowPattern | NeighborhoodPattern, heads: int
    ) -> tuple[Geometry, Array | None]:
        """Returns the pattern on this grid, and each head's dilations if they differ."""
        dilations = map(pattern.dilation_of, range(heads))
        steps = [(*[1] * self._missing, *(min(d, UNBOUNDED) for d in head)) for head in dilations]
        geometry = Geometry((*[Axis()] * self._missing, *pattern.axes()), tuple(sorted(set(steps))))
        if len(geometry.dilations) == 1:
            return geometry, None
        return geometry, self.over_batch(jnp.asarray(steps, jnp.int32), 2)
