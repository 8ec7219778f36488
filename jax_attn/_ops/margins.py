"""Keys from beyond a buffer's edges: from other devices, or from a periodic axis's far side."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core.checks import UNBOUNDED
from jax_attn._core.sharding import Names, mesh_of, summable
from jax_attn._ops.attention import Attention
from jax_attn._ops.patterns import Margin


class Shards(NamedTuple):
    """The devices that each hold a slice of a token axis. A lone device is its own neighbour.

    The last and the first are neighbours too. On a non-periodic axis, what they swap goes unread.
    """

    axis_name: Hashable = None
    size: int = 1
    padding: int = 0  # the tokens at the axis's end that only make the slices equal

    def whole(self, length: int) -> int:
        """Returns the length of the axis, of which each device holds `length` tokens."""
        return self.size * length - self.padding

    def origin(self, length: int) -> Any:
        """Returns the index at which this device's slice starts."""
        return 0 if self.size == 1 else jax.lax.axis_index(self.axis_name) * length

    def limit(self, margin: Margin, length: int) -> Margin:
        """Cuts `margin` down to the tokens that the other devices hold."""
        return Margin(*(min(reach, (self.size - 1) * length) for reach in margin))

    def gather(self, x: Any, axis: int) -> Any:
        """Joins all the devices' slices of each array in `x`."""

        def join(x: Array) -> Array:
            return jax.lax.all_gather(summable(x), self.axis_name, axis=axis, tiled=True).astype(
                x.dtype
            )

        return jax.tree.map(join, x)

    def own(self, x: Array, axis: int) -> Array:
        """Undoes `gather`."""
        length = x.shape[axis] // self.size
        return jax.lax.dynamic_slice_in_dim(x, self.origin(length), length, axis)

    def sum_before(self, counts: Array) -> Array:
        """Sums `counts`, whose last axis has size 1, over the devices before this one."""
        every = self.gather(counts, counts.ndim - 1)
        devices = jax.lax.broadcasted_iota(jnp.int32, every.shape, every.ndim - 1)
        is_earlier = devices < jax.lax.axis_index(self.axis_name)
        return jnp.where(is_earlier, every, 0).sum(-1, counts.dtype, keepdims=True)

    def _receive(self, x: Array, offset: int) -> Array:
        """Returns the `x` of the device that is `offset` places further on."""
        if offset % self.size == 0:
            return x
        pairs = [((i + offset) % self.size, i) for i in range(self.size)]
        return jax.lax.ppermute(x, self.axis_name, pairs)

    def attach(self, margin: Margin, x: Any, axis: int) -> Any:
        if x is None or margin == Margin():
            return x
        length, pieces = x.shape[axis], [x]
        for hop, wanted in enumerate(range(margin.before, 0, -length), start=1):
            tail = jax.lax.slice_in_dim(x, max(length - wanted, 0), length, axis=axis)
            pieces.insert(0, self._receive(tail, -hop))
        for hop, wanted in enumerate(range(margin.after, 0, -length), start=1):
            head = jax.lax.slice_in_dim(x, 0, min(wanted, length), axis=axis)
            pieces.append(self._receive(head, hop))
        return jnp.concatenate(pieces, axis)

    def attach_to_keys(self, margin: Margin, call: Attention, token_axis: int) -> Attention:
        axis, by_key = len(call.batch) + token_axis, (call.key, call.value, call.token_mask)
        key, value, token_mask = (self.attach(margin, x, axis) for x in by_key)
        return call.replace(key=key, value=value, token_mask=token_mask)


def is_bound(axis_name: Any) -> bool:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def names_of(axis_name: Any) -> Names:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or not all(isinstance(name, Hashable) for name in names):
        raise TypeError(f"axis_name must name one or more mesh axes, got {axis_name!r}.")
    return names


def check_shards(axis_name: Any, x: Array, axis: int) -> Shards:
    """Checks `axis_name`. Within a `shard_map` over it, returns the devices that split `x`'s axis.

    Outside one, `x` is the whole array.
    """
    if axis_name is None:
        return Shards()
    names, mesh, length = names_of(axis_name), mesh_of(x), x.shape[axis]
    if not is_bound(names) and not {*names} <= {*mesh.axis_names} - {*mesh.manual_axes}:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing jax.shard_map, or of the "
            f"arrays' mesh, which has {mesh.axis_names}. Name the axis that splits the first token "
            "axis, and set its mesh with jax.set_mesh, or leave axis_name out."
        )
    # ppermute numbers the devices in the mesh's order, whatever the order of the names.
    in_order = tuple(name for name in mesh.axis_names if name in names)
    if len(names) > 1 and names != in_order:
        raise ValueError(
            f"axis_name must list mesh axes in the mesh's order, {in_order}, got {axis_name!r}. "
            "Split the tokens in that order too."
        )
    if not is_bound(names):
        return Shards()
    size = jax.lax.axis_size(names)
    if isinstance(length, int) and size * length >= UNBOUNDED:
        raise ValueError(
            f"each token axis must be shorter than {UNBOUNDED}, got {size} slices of {length}."
        )
    return Shards(names if len(names) > 1 else names[0], size)
