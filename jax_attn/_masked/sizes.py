"""What a trace's symbolic sizes stand for: a true size in each example, and a padded one in all."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.sharding import on_current_mesh

Dim = Any  # an int, or an expression in symbols such as `floordiv(n + 1, 2)`

# A value within the domain of nearly every function.
HARMLESS = 0.5

is_ragged = jax.export.is_symbolic_dim


def ragged_axes(shape: Sequence[Dim], among: Iterable[int] | None = None) -> list[int]:
    axes = range(len(shape)) if among is None else among
    return [int(axis) for axis in axes if is_ragged(shape[axis])]


@functools.lru_cache(maxsize=4096)
def _formula(text: str) -> CodeType:
    """An expression's text is the only view of it that JAX offers."""
    return compile(text.replace("^", "**"), "<symbolic size>", "eval")


def _evaluate(text: str, symbols: Mapping[str, Any], xp: Any) -> Any:
    functions = {"floordiv": xp.floor_divide, "mod": xp.mod, "max": xp.maximum, "min": xp.minimum}
    return eval(_formula(text), {"__builtins__": {}, **functions}, dict(symbols))


@functools.lru_cache(maxsize=4096)
def _largest(text: str, padded: tuple[tuple[str, int], ...]) -> int:
    """Some expressions, such as a padding's, do not grow with the sizes. So all are tried.

    With several symbols, only the sizes near either end are. `Sizes` checks that each fits.
    """
    used = {name: size for name, size in padded if name in _formula(text).co_names}
    most = round(2 ** (20 / len(used)))
    ranges = [
        np.arange(size + 1) if size < most else np.r_[: most // 2, size - most // 2 : size + 1]
        for size in used.values()
    ]
    with np.errstate(divide="ignore"):  # by the size of an empty example
        return int(np.max(_evaluate(text, dict(zip(used, np.ix_(*ranges), strict=True)), np)))


class Sizes(NamedTuple):
    """For one example."""

    symbols: Mapping[str, Array]  # true sizes
    padded: tuple[tuple[str, int], ...]
    scope: Any  # of the symbols
    varying: frozenset[Any]  # the axes of a `shard_map` that split the batch
    # These grow as rules run: what the trace took for granted and an example may break, by
    # message, and the axes whose formulas can go below 0.
    requirements: dict[str, Callable[["Sizes"], Any]]
    fragile: dict[str, Dim]

    def with_symbols(self, symbols: Mapping[str, Array]) -> Self:
        return self._replace(symbols=symbols)

    def value(self, dim: Dim) -> Any:
        if not is_ragged(dim):
            return int(dim)
        return _evaluate(str(dim), jax.tree.map(on_current_mesh, self.symbols), jnp)

    def true(self, dim: Dim) -> Any:
        """JAX assumes that no example is empty, so for one that is, `x[1:]` has a length of -1."""
        return jnp.maximum(self.value(dim), 0) if is_ragged(dim) else int(dim)

    def largest(self, dim: Dim) -> int:
        return _largest(str(dim), self.padded) if is_ragged(dim) else int(dim)

    def extent(self, dim: Dim) -> int:
        """The length of a padded axis."""
        if not is_ragged(dim):
            return int(dim)
        extent = max(self.largest(dim), 1)
        self.require(lambda sizes: sizes.value(dim) <= extent, f"{dim} must be at most {extent}")
        return extent

    def shape(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self.extent, dims))

    def require(self, holds: Callable[["Sizes"], Any], message: str) -> None:
        """`holds` is asked later, outside whatever loop or branch is being traced now."""
        self.requirements.setdefault(message, holds)

    def require_sound(self, source: Dim, user: str, unless_empty: Dim = 1) -> None:
        """Once an axis's formula is below 0, whatever JAX derived from it is wrong."""
        self.require(
            lambda sizes: (sizes.value(source) >= 0) | (sizes.value(unless_empty) <= 0),
            f"{user} needs {source} to be at least 0",
        )

    def mask(self, dims: Sequence[Dim], axes: Iterable[int] | None = None) -> Array:
        """True for what is real along `axes`, or along all. Its other axes have length 1."""
        inside = (
            along(axis, self.extent(dims[axis]), len(dims)) < self.true(dims[axis])
            for axis in ragged_axes(dims, axes)
        )
        return functools.reduce(operator.and_, inside, jnp.ones([1] * len(dims), bool))

    def flat_indices(self, dims: Sequence[Dim]) -> Array:
        """Where each entry would lie in the flattened array, if that had no padding."""
        flat = jnp.zeros((), jnp.int32)
        for axis, dim in enumerate(dims):
            flat = flat * self.true(dim) + along(axis, self.extent(dim), len(dims))
        return flat

    def fill(
        self, x: Any, dims: Sequence[Dim], value: Any = 0, axes: Iterable[int] | None = None
    ) -> Array:
        """Replaces the padding. Backwards, that also drops whatever gradient the padding has."""
        axes = ragged_axes(dims, axes)
        if not axes or jnp.issubdtype(x.dtype, jax.dtypes.extended):
            return x
        return jnp.where(self.mask(dims, axes), x, jnp.asarray(value, x.dtype))

    def window(self, x: Array, axis: int, start: Dim, length: int, outside: Any = 0) -> Array:
        """`x[start : start + length]` along an axis, where that may reach past either end."""
        before, last = self.largest(-start), self.largest(start)
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (before, last + length - x.shape[axis], 0)
        if widths[axis] != (0, 0, 0):
            x = jax.lax.pad(x, jnp.asarray(outside, x.dtype), widths)
        if not is_ragged(start):
            return x
        return jax.lax.dynamic_slice_in_dim(x, self.value(start) + before, length, axis)

    def fit(self, x: Array, dims: Sequence[Dim]) -> Array:
        """Adds or removes padding, to give the shape that `dims` has everywhere."""
        for axis, extent in enumerate(self.shape(dims)):
            x = self.window(x, axis, 0, extent)
        return x


def along(axis: int, length: int, rank: int) -> Array:
    """`arange(length)` on one axis of `rank`."""
    return jax.lax.broadcasted_iota(
        jnp.int32, [length if a == axis else 1 for a in range(rank)], axis
    )
