"""Global tokens on a sequence that is split between devices, which exchange only those tokens.

As keys, the global tokens beyond a slice's margins are moved up to them, in their order. The
kernels then see one sequence with its own global tokens. As queries, they attend across devices.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core.sharding import summable, vary_alike
from jax_attn._kernels.local.operands import Anchor
from jax_attn._ops.across_devices import attend_to_all
from jax_attn._ops.attention import Attention, Homes, Results, SequenceOperands, attend
from jax_attn._ops.margins import Shards
from jax_attn._ops.patterns import Margin, WindowPattern


class _Listing:
    """A list of `most` places for each example's global tokens, in order, on every device."""

    def __init__(self, is_global: Array, most: int, shards: Shards) -> None:
        self._shards, self._axis, length = shards, is_global.ndim - 1, is_global.shape[-1]
        self.ranks = self.over_batch(jnp.arange(most, dtype=jnp.int32))
        counts = jnp.cumsum(is_global, -1, jnp.int32)
        self.count = jax.lax.psum(counts[..., -1:], shards.axis_name)
        ranks = jnp.where(is_global, shards.sum_before(counts[..., -1:]) + counts - 1, most)
        own = self.over_batch(jnp.arange(length))
        # In this device's slice. Tokens that are not there get distinct places beyond it.
        self._places = self._by_example(
            lambda beyond, ranks, own: beyond.at[ranks].set(own, mode="drop"),
            *(length + self.ranks, ranks, own),
        )
        positions = self.share(shards.origin(length) + own)
        self.positions = jnp.where(self.ranks < self.count, positions, shards.size * length)

    def over_batch(self, x: Array) -> Array:
        return jnp.expand_dims(x.astype(jnp.int32), range(self._axis))

    def _by_example(self, function: Callable[..., Array], *arrays: Array) -> Array:
        batch = jnp.broadcast_shapes(*(x.shape[: self._axis] for x in arrays))
        mapped = functools.reduce(lambda f, _: jax.vmap(f), batch, function)
        spread = [jnp.broadcast_to(x, batch + x.shape[self._axis :]) for x in arrays]
        return mapped(*vary_alike(spread))

    def take(self, x: Array, indices: Array) -> Array:
        """Picks tokens of `x`. An index that is out of bounds gives zeros."""
        pick = {"mode": "fill", "fill_value": 0, "wrap_negative_indices": False}
        return self._by_example(lambda x, at: x.at[at].get(**pick), x, indices)

    def share(self, x: Array) -> Array:
        """Turns a slice of tokens into the list."""
        own = summable(self.take(x, self._places))
        return jax.lax.psum(own, self._shards.axis_name).astype(x.dtype)

    def put_back(self, x: Array, listed: Array) -> Array:
        return self._by_example(
            lambda x, at, new: x.at[at].set(new, mode="drop", unique_indices=True),
            x,
            self._places,
            listed,
        )

    def count_before(self, positions: Array) -> Array:
        """Counts the listed tokens before each of `positions`, which start with batch axes."""
        listed = jnp.where(self.ranks < self.count, self.positions, jnp.iinfo(jnp.int32).max)
        listed = jnp.expand_dims(listed, range(self._axis, positions.ndim))
        return (listed < positions[..., None]).sum(-1, jnp.int32)


def attend_with_global_tokens(
    operation: str,
    call: Attention,
    pattern: WindowPattern,
    sequence: SequenceOperands,
    most: int,
    shards: Shards,
    margin: Margin,
) -> Results:
    """Attends from a device's slice, where no example has more than `most` global tokens."""
    is_global: Any = sequence.global_mask
    is_global = is_global if call.token_mask is None else is_global & call.token_mask
    listing = _Listing(is_global, min(most, shards.size * call.keys[0]), shards)
    ids = None if sequence.segment_ids is None else listing.share(sequence.segment_ids)
    results = _from_slice(operation, call, pattern, sequence, listing, ids, shards, margin)
    theirs = _from_list(operation, call, pattern, sequence, listing, ids, shards)
    return jax.tree.map(listing.put_back, results, theirs if call.return_lse else theirs[0])


def _from_slice(
    operation: str,
    call: Attention,
    pattern: WindowPattern,
    sequence: SequenceOperands,
    listing: _Listing,
    listed_ids: Array | None,
    shards: Shards,
    margin: Margin,
) -> Results:
    """Gives the results of the slice's ordinary queries. Those of its global ones mean nothing."""
    (length,), axis, most = call.keys, len(call.batch), listing.ranks.shape[-1]
    origin = shards.origin(length)
    start, stop = origin - margin.before, origin + length + margin.after
    earlier, later = (listing.count_before(listing.over_batch(x[None])) for x in (start, stop))
    sides = earlier - most + listing.ranks, later + listing.ranks

    def between(x: Array, listed: Array) -> Array:
        first, last = (listing.take(listed, ranks) for ranks in sides)
        return jnp.concatenate(
            [first, jnp.broadcast_to(x, call.batch + x.shape[axis:]), last], axis
        )

    def extended(x: Any, listed: Any) -> Any:
        return None if x is None else between(shards.attach(margin, x, axis), listed)

    exists, ranges = listing.ranks < listing.count, sequence.key_range
    if ranges is not None:
        inside = ranges.clip(start, stop)
        ranges = inside + listing.count_before(ranges) - listing.count_before(inside)
    call = call.replace(
        key=extended(call.key, listing.share(call.key)),
        value=extended(call.value, listing.share(call.value)),
        token_mask=extended(call.token_mask, exists),
    )
    sequence = SequenceOperands(
        segment_ids=extended(sequence.segment_ids, listed_ids),
        global_mask=extended(sequence.global_mask, exists),
        key_range=ranges,
    )
    positions = listing.over_batch(start + jnp.arange(length + sum(margin)))
    homes = Homes(keys=between(positions, listing.positions))
    anchor = Anchor(origin, start - most, shards.whole(length))
    return attend(operation, call, pattern, [anchor], sequence, homes=homes)


def _from_list(
    operation: str,
    call: Attention,
    pattern: WindowPattern,
    sequence: SequenceOperands,
    listing: _Listing,
    listed_ids: Array | None,
    shards: Shards,
) -> tuple[Array, Array]:
    """Gives the results of the global queries, which see the whole sequence."""
    (length,), positions = call.keys, listing.positions
    whole = shards.whole(length)
    stops = jnp.where(positions < whole, positions + 1 if pattern.is_causal else whole, 0)
    starts = jnp.zeros_like(stops)
    if sequence.key_range is not None:
        starts, given = jnp.unstack(listing.share(sequence.key_range), axis=-1)
        stops = jnp.minimum(stops, given)
    sees = None if call.token_mask is None else call.token_mask[..., None, :]
    if listed_ids is not None and sequence.segment_ids is not None:
        is_same = listed_ids[..., None] == sequence.segment_ids[..., None, :]
        sees = is_same if sees is None else is_same & sees
    query, key, value = sequence.global_qkv or (call.query, call.key, call.value)
    call = call.replace(query=listing.share(query), key=key, value=value, token_mask=None)
    hiding = SequenceOperands(
        key_range=jnp.stack([starts, stops], -1),
        mask=None if sees is None else sees[..., None, :, :],
    )
    return attend_to_all(operation, call, hiding, shards, homes=positions)
