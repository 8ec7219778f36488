"""Keys from beyond a buffer's edges: from other devices, or from a periodic axis's far side."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core.checks import UNBOUNDED
from jax_attn._ops.attention import Attention


class Ring(NamedTuple):
    """The devices that each hold a slice of a token axis. One alone is its own neighbour."""

    axis_name: Hashable = None
    size: int = 1

    def origin(self, length: int) -> Any:
        """Where this device's slice starts."""
        return 0 if self.size == 1 else jax.lax.axis_index(self.axis_name) * length

    def receive(self, x: Array, offset: int) -> Array:
        """The `x` of the device that is `offset` places further on."""
        if offset % self.size == 0:
            return x
        pairs = [((i + offset) % self.size, i) for i in range(self.size)]
        return jax.lax.ppermute(x, self.axis_name, pairs)


def is_bound(axis_name: Any) -> bool:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def check_ring(axis_name: Any, length: int) -> Ring:
    """`length` is that of one slice."""
    if axis_name is None:
        return Ring()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or not all(isinstance(name, Hashable) for name in names):
        raise TypeError(f"axis_name must name one or more mesh axes, got {axis_name!r}.")
    if not is_bound(names):
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing jax.shard_map. Call this "
            "inside one that splits the first token axis over it, or leave axis_name out."
        )
    size = jax.lax.axis_size(names)
    # ppermute numbers the devices in the mesh's order, whatever the order of the names.
    in_order = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in names)
    if len(names) > 1 and names != in_order:
        raise ValueError(
            f"axis_name must list mesh axes in the mesh's order, {in_order}, got {axis_name!r}. "
            "Split the tokens in that order too."
        )
    if isinstance(length, int) and size * length >= UNBOUNDED:
        raise ValueError(
            f"each token axis must be shorter than {UNBOUNDED}, got {size} slices of {length}."
        )
    return Ring(names if len(names) > 1 else names[0], size)


class Margin(NamedTuple):
    """So many tokens before a slice, and after it.

    The ring is closed even where the axis is not periodic. What arrives across its ends then lies
    outside the grid, where no kernel reads it.
    """

    before: int = 0
    after: int = 0

    def within(self, ring: Ring, length: int) -> "Margin":
        """No longer than the other devices' slices."""
        return Margin(*(min(reach, (ring.size - 1) * length) for reach in self))

    def attach(self, x: Any, axis: int, ring: Ring) -> Any:
        if x is None or self == Margin():
            return x
        length = x.shape[axis]
        pieces = [x]
        for hop, wanted in enumerate(range(self.before, 0, -length), start=1):
            tail = jax.lax.slice_in_dim(x, max(length - wanted, 0), length, axis=axis)
            pieces.insert(0, ring.receive(tail, -hop))
        for hop, wanted in enumerate(range(self.after, 0, -length), start=1):
            head = jax.lax.slice_in_dim(x, 0, min(wanted, length), axis=axis)
            pieces.append(ring.receive(head, hop))
        return jnp.concatenate(pieces, axis)

    def attach_to_keys(self, call: Attention, token_axis: int, ring: Ring) -> Attention:
        axis = len(call.batch) + token_axis
        return dataclasses.replace(
            call,
            key=self.attach(call.key, axis, ring),
            value=self.attach(call.value, axis, ring),
            token_mask=self.attach(call.token_mask, axis, ring),
        )
