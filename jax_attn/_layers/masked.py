"""A `MaskedBatch` as a layer's input."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._backends.sharding import stack
from jax_attn._masked.batch import MaskedBatch


def data_of(x: Any) -> Any:
    """Also for masks, ids and positions, whose padding is that of the input."""
    return x.data if isinstance(x, MaskedBatch) else x


def like(x: Any, out: Array) -> Any:
    return (
        MaskedBatch.tree_unflatten(x.ragged_axes, (out, x.sizes))
        if isinstance(x, MaskedBatch)
        else out
    )


def token_sizes(name: str, x: MaskedBatch, token_axes: Sequence[int]) -> Array:
    """`[*batch, len(token_axes)]`. `token_axes` count from the end."""
    rank = x.data.ndim - 1
    axes = [rank + axis for axis in token_axes]
    if axes[0] < 0 or not set(x.ragged_axes) <= set(axes):
        raise ValueError(
            f"{name} may be ragged along its token axes alone, which are the last "
            f"{len(axes)} of an example beside the features; got ragged_axes={x.ragged_axes} for "
            f"examples of {x.data.shape[1:]}."
        )
    batch = x.data.shape[: x.data.ndim - len(axes) - 1]
    own = dict(zip(x.ragged_axes, x.sizes.T, strict=True))
    sizes = stack([own.get(axis, jnp.int32(x.data.shape[1 + axis])) for axis in axes], -1)
    return jnp.broadcast_to(jnp.expand_dims(sizes, range(1, len(batch))), (*batch, len(axes)))


def sequence_mask(name: str, x: Any, mask: Array | None) -> Array | None:
    """A checked mask over `x`'s tokens, less `x`'s own padding."""
    if not isinstance(x, MaskedBatch):
        return mask
    sizes = token_sizes(name, x, [-2])
    inside = jnp.expand_dims(jnp.arange(x.data.shape[-2]), range(sizes.ndim - 1)) < sizes
    return inside if mask is None else inside & mask


def refuse_split(x: Any, axis_name: Any) -> None:
    if isinstance(x, MaskedBatch) and axis_name is not None:
        raise ValueError(
            "axis_name cannot be used with a MaskedBatch, whose sizes describe whole examples. "
            "Pass a slice of its data, with token_mask or sizes."
        )
