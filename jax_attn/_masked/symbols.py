"""Which symbol stands for each ragged axis of a call's arguments."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, ShapeDtypeStruct

from jax_attn._masked.batch import MaskedBatch

Batch = MaskedBatch | Array

# Each attempt is a trace, and so many axes can share symbols in 15 ways.
_MOST_SEARCHED = 4


class Ragged(NamedTuple):
    """One ragged axis of one argument."""

    argument: int
    column: int  # of its sizes
    axis: int
    padded: int

    @property
    def name(self) -> str:
        return f"batch{self.argument}_axis{self.axis}"

    def size(self, batches: Sequence[Any]) -> Array:
        return batches[self.argument].sizes[..., self.column]


Sharing = dict[Ragged, Ragged]  # whose symbol each takes


def _partitions(axes: Sequence[Ragged]) -> Iterator[Sharing]:
    if not axes:
        yield {}
        return
    for earlier in _partitions(axes[:-1]):
        for leader in (axes[-1], *sorted(set(earlier.values()))):
            yield earlier | {axes[-1]: leader}


def sharings(batches: Sequence[Batch]) -> list[Sharing]:
    """The ways to take axes to have the same sizes, from the fewest assumptions on."""
    axes = [
        Ragged(i, column, axis, batch.data.shape[1 + axis])
        for i, batch in enumerate(batches)
        if isinstance(batch, MaskedBatch)
        for column, axis in enumerate(batch.ragged_axes)
    ]

    def alike_in(trait: Callable[[Ragged], Hashable]) -> Sharing:
        return {a: next(b for b in axes if trait(a) == trait(b)) for a in axes}

    traits = (lambda a: a, lambda a: (a.column, a.padded), lambda a: a.column, lambda a: a.padded)
    ways = _partitions(axes) if len(axes) <= _MOST_SEARCHED else map(alike_in, traits)
    return sorted(ways, key=lambda way: -len(set(way.values())))


def example_types(batches: Sequence[Batch], sharing: Sharing) -> tuple[list[ShapeDtypeStruct], Any]:
    """Also gives the symbols' scope."""
    # With these bounds, `table[: x.shape[0]]` has the length of `x` if the table is long enough.
    bounds = [f"{axis.name} <= {max(axis.padded, 1)}" for axis in sorted(set(sharing.values()))]
    scope = jax.export.SymbolicScope(bounds)
    arrays = [batch.data if isinstance(batch, MaskedBatch) else batch for batch in batches]
    shapes: list[list[Any]] = [list(x.shape[1:]) for x in arrays]
    for ragged, leader in sharing.items():
        (shapes[ragged.argument][ragged.axis],) = jax.export.symbolic_shape(
            leader.name, scope=scope
        )
    types = [
        ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)
        for shape, x in zip(shapes, arrays, strict=True)
    ]
    return types, scope
