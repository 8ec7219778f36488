"""Counts tokens along sequences, which may hold several segments."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core.sharding import (
    device_count,
    split_like,
    split_over,
    use_explicit_mesh,
    with_auto_axes,
)


def _in_segments(flags: Array, ids: Array) -> Array:
    order = jnp.argsort(ids, stable=True)
    counts = jnp.pad(flags[order].cumsum(dtype=jnp.int32), (1, 0))
    before = counts[jnp.searchsorted(ids[order], ids[order])]
    return (counts[1:] - before)[jnp.argsort(order)]


def _first_in_segments(flags: Array, ids: Array) -> Array:
    order = jnp.lexsort((~flags, ids))  # stable, so each segment starts with its first true one
    return order[jnp.searchsorted(ids[order], ids)].astype(jnp.int32)


def _by_row(function: Callable[..., Array], flags: Array, ids: Array) -> Array:
    mapped = functools.reduce(lambda f, _: jax.vmap(f), flags.shape[:-1], function)
    with use_explicit_mesh((flags, ids)):
        return with_auto_axes(mapped, like=ids)(flags, ids)


def _in_sequences(flags: Array) -> Array:
    """Where an Explicit axis splits the tokens, devices exchange only their slices' totals."""
    if not (names := split_over(flags, -1)):
        return jnp.cumsum(flags, -1, jnp.int32)
    parts = device_count(names, flags)

    def by_slice(flags: Array) -> Array:
        counts = jnp.cumsum(flags.reshape(*flags.shape[:-1], parts, -1), -1, jnp.int32)
        return (counts + jnp.cumsum(counts[..., -1:], -2) - counts[..., -1:]).reshape(flags.shape)

    with use_explicit_mesh(flags):
        return with_auto_axes(by_slice, like=flags)(flags)


def places(like: Array) -> Array:
    """Returns each token's index along the last axis. The other axes have size 1."""
    shape = (*[1] * (like.ndim - 1), like.shape[-1])
    return split_like(jax.lax.broadcasted_iota(jnp.int32, shape, like.ndim - 1), like, like.ndim)


def place_of_first(flags: Array, segment_ids: Array | None) -> Array:
    """Returns, for each token, the index of the first true flag in its sequence or segment.

    With no true flag it is the first token's index. Without segments the last axis has size 1.
    """
    if segment_ids is not None:
        return _by_row(_first_in_segments, flags, segment_ids)
    before = (_in_sequences(flags) == 0).sum(-1, jnp.int32, keepdims=True)
    return jnp.where(flags.any(-1, keepdims=True), before, 0)


def places_from_first(flags: Array, segment_ids: Array | None) -> Array:
    """Returns how far each token lies past `place_of_first`, or 0 if it lies before."""
    return jnp.maximum(places(flags) - place_of_first(flags, segment_ids), 0)


def count_so_far(flags: Array, segment_ids: Array | None) -> Array:
    """Counts the true flags in each token's sequence or segment, up to and including its own."""
    if segment_ids is None:
        return _in_sequences(flags)
    return _by_row(_in_segments, flags, segment_ids)


def count_in_all(flags: Array, segment_ids: Array) -> Array:
    """Counts, for each token, all the true flags of its segment."""

    def count(flags: Array, ids: Array) -> Array:
        to_come = _in_segments(flags[::-1], ids[::-1])[::-1]
        return _in_segments(flags, ids) + to_come - flags.astype(jnp.int32)

    return _by_row(count, flags, segment_ids)
