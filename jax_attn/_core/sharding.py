"""Shardings that are part of an array's type: Explicit mesh axes, and those of `shard_map`."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

NO_HEADS = 0  # in place of an axis of heads, which is counted from the end

Tree = TypeVar("Tree")
Names = tuple[Any, ...]  # the mesh axes that split one array axis


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which any array of `tree` varies."""
    return frozenset().union(
        *(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree))
    )


def summable(x: Array) -> Array:
    """Widens 16-bit floats, for a collective that sums them or their gradients.

    Many devices' terms would round badly, and XLA for a CPU aborts at such a sum in a `shard_map`
    that leaves it some axes.
    """
    return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x


def vary_over(tree: Tree, axes: frozenset[Any]) -> Tree:
    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return jax.lax.pcast(summable(x), missing, to="varying").astype(x.dtype) if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def vary_alike(tree: Tree) -> Tree:
    return vary_over(tree, varying_axes(tree))


def on_current_mesh(scalar: Array) -> Array:
    """Moves a scalar from outside the `auto_axes` that is being traced onto the current mesh."""
    own, current = jax.typeof(scalar).sharding.mesh, jax.sharding.get_abstract_mesh()
    is_stale = own.explicit_axes and not current.empty and own != current
    return jax.reshard(scalar, PartitionSpec()) if is_stale else scalar


def stack(arrays: Sequence[Any], axis: int) -> Array:
    """Broadcasts and stacks. `jnp.stack` cannot mix mapped and unmapped arrays on Explicit axes."""
    return jnp.concatenate([jnp.expand_dims(x, axis) for x in jnp.broadcast_arrays(*arrays)], axis)


def abstract_like(aval: Any, result: jax.ShapeDtypeStruct) -> Any:
    """A result's abstract value, on the mesh of `aval` and varying as it does."""
    whole = aval.sharding.update(spec=PartitionSpec())
    return aval.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=whole)


def repeat_heads(x: Array, head_axis: int, parts: int) -> Array:
    """Repeats shared heads until they divide into `parts`."""
    copies = parts // math.gcd(x.shape[head_axis], parts)
    if copies == 1:
        return x
    at = x.ndim + head_axis
    shape = (*x.shape[: at + 1], copies, *x.shape[at + 1 :])
    return jax.lax.collapse(jnp.broadcast_to(jnp.expand_dims(x, at + 1), shape), at, at + 2)


def _names(x: Array) -> list[Names]:
    entries = jax.typeof(x).sharding.spec
    return [() if e is None else e if isinstance(e, tuple) else (e,) for e in entries]


def split_over(x: Array, axis: int) -> Names:
    """Returns the Explicit mesh axes that split one axis of `x`."""
    return _names(x)[axis]


def mesh_of(tree: Any) -> AbstractMesh:
    """Returns the mesh that is set, or else that of `tree`'s arrays. It may be empty."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def device_count(names: Names, tree: Any) -> int:
    """Returns the number of devices along these axes of `tree`'s mesh."""
    return math.prod(mesh_of(tree).shape[name] for name in names)


def gathered(x: Array, axis: int) -> Array:
    """Returns `x` with no Explicit mesh axis splitting its `axis`."""
    if not (names := _names(x))[axis]:
        return x
    names[axis] = ()
    with use_explicit_mesh(x):
        return jax.reshard(x, jax.typeof(x).sharding.update(spec=_spec(names)))


def split_like(x: Array, like: Array, axes: int) -> Array:
    """Splits the first `axes` axes of `x` as those of `like`, so that no device holds all of it."""
    own, names = jax.typeof(like).sharding, _names(like)[:axes]
    if not any(names):
        return x
    kept = (() if size == 1 else entry for entry, size in zip(names, x.shape, strict=False))
    with use_explicit_mesh(like):
        return jax.reshard(x, own.update(spec=_spec(kept)))


def _spec(names: Iterable[Names]) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in names))


def use_explicit_mesh(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that sets the Explicit mesh of `tree`'s arrays, unless a mesh is set."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def split_alike(tree: Tree) -> Tree:
    """Splits every array's first axis as in the first array that is split there, for `vmap`."""
    first = next((names for x in jax.tree.leaves(tree) if (names := _names(x)[0])), None)
    if first is None:
        return tree
    return jax.tree.map(lambda x: jax.reshard(x, _spec([first, *_names(x)[1:]])), tree)


def with_auto_axes(function: Callable[..., Array], like: Array) -> Callable[..., Array]:
    """Wraps a `function` that has no rule for Explicit axes. Its result is split as `like` is."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, axes=sharding.mesh.explicit_axes, out_sharding=sharding)


def kept_sharding(x: Array, contracted: Sequence[int]) -> Any:
    """How a sum over these axes of `x` is split, or None if no Explicit axis splits them.

    It is split as `x`'s other axes are. JAX would give it no one type.
    """
    names = _names(x)
    if not any(names[axis] for axis in contracted):
        return None
    kept = (entry for axis, entry in enumerate(names) if axis not in contracted)
    return jax.typeof(x).sharding.update(spec=_spec(kept))


class Split:
    """How Explicit axes split a call whose examples and heads are independent.

    `arrays` pairs each array with its axis of heads. The first has heads and the whole batch.
    """

    def __init__(self, arrays: Sequence[tuple[Array, int]], batch_rank: int) -> None:
        meshes = [jax.typeof(x).sharding.mesh for x, _ in arrays]
        self.mesh = next((mesh for mesh in meshes if mesh.explicit_axes), meshes[0])

        # Results follow the first array, and the others where that leaves an axis whole.
        first, head_axis = arrays[0]
        taken = {name for names in _names(first) for name in names}

        def choose(own: Names, *others: Names) -> Names:
            chosen = own or next((n for n in others if n and taken.isdisjoint(n)), ())
            taken.update(chosen)
            return chosen

        self._examples = [choose(*(_names(x)[a] for x, _ in arrays)) for a in range(batch_rank)]
        self._tokens = _names(first)[batch_rank:head_axis]
        self._heads = choose(*(_names(x)[axis] for x, axis in arrays if axis != NO_HEADS))

    @property
    def head_shards(self) -> int | None:
        """The number of parts into which heads are split, or None if XLA has a say in that."""
        if not self.mesh.explicit_axes or self.mesh.auto_axes:
            return None
        return math.prod(self.mesh.shape[name] for name in self._heads)

    def spec(self, rank: int, head_axis: int) -> PartitionSpec:
        """Returns the spec of a result: batch axes, the first array's tokens if any, then heads."""
        has_tokens = rank + head_axis > len(self._examples)
        return _spec([*self._examples, *(self._tokens if has_tokens else []), self._heads])

    def hide(self, function: Callable[..., Any], specs: Any) -> Callable[..., Any]:
        """Wraps `function` so that it sees no Explicit axes, and its results take `specs`.

        A `shard_map` would serve too, but JAX cannot map one over an axis that is split.
        """
        if not self.mesh.explicit_axes:
            return function
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)
        return jax.sharding.auto_axes(
            function, axes=self.mesh.explicit_axes, out_sharding=shardings
        )
