"""Runs a call whose tokens `jit` splits between devices as if it were in a `shard_map`.

That `shard_map` takes only the mesh axes of the tokens. Explicit axes are hidden around it, so XLA
goes on splitting the batch and the heads within.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jax_attn._core import sharding
from jax_attn._core.sharding import Names, device_count
from jax_attn._ops.margins import Shards, is_bound, names_of


def token_axes(axis_name: Hashable, axis: int, *arrays: Array) -> Names:
    """Returns the mesh axes over which to slice the arrays' `axis`, or none to leave it to XLA.

    `axis_name` has been checked. Without it, only Explicit axes can be known.
    """
    mesh = sharding.mesh_of(arrays)
    if axis_name is not None:
        names = () if is_bound(axis_name) else names_of(axis_name)
    else:
        names = next(filter(None, (sharding.split_over(x, axis) for x in arrays)), ())
    has_tokens = all(isinstance(x.shape[axis], int) and x.shape[axis] > 0 for x in arrays)
    # ppermute numbers the devices in the mesh's order.
    is_in_order = names == tuple(name for name in mesh.axis_names if name in names)
    return names if has_tokens and is_in_order and device_count(names, arrays) > 1 else ()


def in_slices(
    function: Callable[[Any, Any, Shards], tuple[Any, Any]],
    names: Names,
    by_token: Any,
    shared: Any,
    like: tuple[Array, Array],
    batch_rank: int,
) -> tuple[Any, Any]:
    """Returns `function(a slice of by_token, shared, the devices)`: results by token, and shared.

    The tokens follow the batch axes, and are padded until the devices divide them. Each of the two
    results is split as its array in `like` is, which is `[*batch, *tokens, heads, dim]`.
    """
    arrays, size = (by_token, shared), device_count(names, (by_token, shared))
    # Finer queries are a multiple of the keys.
    length = min(x.shape[batch_rank] for x in jax.tree.leaves(by_token))
    shards = Shards(names if len(names) > 1 else names[0], size, -length % size)
    sliced = PartitionSpec(*[None] * batch_rank, names)

    def resize(x: Array, old: int, new: int) -> Array:
        margins = [(0, 0, 0)] * x.ndim
        margins[batch_rank] = (0, x.shape[batch_rank] // old * (new - old), 0)
        return x if old == new else jax.lax.pad(x, jnp.zeros((), x.dtype), margins)

    def run(by_token: Any, shared: Any) -> tuple[Any, Any]:
        padded, specs = length + shards.padding, (sliced, PartitionSpec())
        own, others = jax.shard_map(
            lambda by_token, shared: function(by_token, shared, shards),
            in_specs=specs,
            out_specs=specs,
            axis_names=set(names),
        )(jax.tree.map(lambda x: resize(x, length, padded), by_token), shared)
        return jax.tree.map(lambda x: resize(x, padded, length), own), others

    others = [(x, sharding.NO_HEADS) for x in jax.tree.leaves(by_token)]
    splits = [sharding.Split([(x, -2), *others], batch_rank) for x in like]
    specs = tuple(split.spec(x.ndim, -2) for split, x in zip(splits, like, strict=True))
    with jax.sharding.use_abstract_mesh(sharding.mesh_of(arrays)):
        return splits[0].hide(run, specs)(*arrays)
