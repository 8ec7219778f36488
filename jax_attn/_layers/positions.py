"""The tokens' positions, and the user's `qk_transform`, which receives them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Real

from jax_attn._core import checks
from jax_attn._core.checks import UNBOUNDED, Shape
from jax_attn._core.counting import places_from_first
from jax_attn._core.dtypes import sum_dtype
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._layers.inputs import real_or_all, without_padding
from jax_attn._layers.masked import data_of
from jax_attn._ops.margins import Shards
from jax_attn._ops.rotary import rotary

QkTransform = Callable[[Array, Array, Array], tuple[Array, Array]]


def check_transform(transform: Any) -> QkTransform | None:
    if transform is rotary:
        raise TypeError("rotary makes a qk_transform when it is called. Pass jax_attn.rotary().")
    if transform is not None and (not callable(transform) or isinstance(transform, type)):
        raise TypeError(
            "qk_transform must be a function or a Module instance that maps (query, key, "
            f"positions) to (query, key), got {transform!r:.60}."
        )
    return transform


def grid_positions(tokens: Shape, shards: Shards) -> Int32[Array, "*tokens axes"]:
    """Returns each token's index in the whole grid, given this device's slice `tokens`."""
    first, *others = (jax.lax.broadcasted_iota(jnp.int32, tokens, a) for a in range(len(tokens)))
    return jnp.stack([first + shards.origin(tokens[0]), *others], axis=-1)


def sequence_positions(
    x: Array, real: Array | None, segment_ids: Array | None, shards: Shards
) -> Int32[Array, "*batch length 1"]:
    """Returns positions from the first real token of each example or segment, as in decoding."""
    tokens, axis, real = x.shape[:-1], x.ndim - 2, real_or_all(x, real)
    if shards.size == 1:
        return places_from_first(real, segment_ids)[..., None]
    if segment_ids is None:
        own = grid_positions(tokens[-1:], shards).reshape(*[1] * axis, -1)
        first = jax.lax.pmin(
            jnp.where(real, own, UNBOUNDED).min(-1, keepdims=True), shards.axis_name
        )
        return jnp.maximum(own - first, 0)[..., None]
    # A segment may start on any device.
    return shards.own(places_from_first(*shards.gather((real, segment_ids), axis)), axis)[..., None]


def choose_positions(
    rules: Preconditions,
    name: str,
    given: Any,
    default: Array,
    real: Array | None,
    tokens: Shape,
    transform: QkTransform | None,
) -> Real[Array, "*batch_and_tokens axes"]:
    """Returns the `given` positions, checked, or `default` broadcast to `[*batch, *tokens]`."""
    if given is None:
        return jnp.broadcast_to(default, (*tokens, default.shape[-1]))
    if transform is None:
        raise ValueError(f"{name} is read by qk_transform alone, and this layer has none.")
    positions = checks.as_array(name, data_of(given))
    if positions.shape == tokens and len(tokens) == rules.batch_rank + 1:
        positions = positions[..., None]
    if positions.shape[:-1] != tokens or positions.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape [*batch, *tokens, axes], where [*batch, *tokens] = {tokens}; "
            f"got {positions.shape}."
        )
    if jnp.issubdtype(positions.dtype, jnp.floating):
        positions = checks.floats(name, positions)
        return without_padding(positions.astype(sum_dtype(positions.dtype)), real)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers or floats, got {positions.dtype}.")
    narrow = positions.astype(np.int32)
    if not np.can_cast(positions.dtype, np.int32):
        fits = (narrow.astype(positions.dtype) == positions) & ((narrow < 0) == (positions < 0))
        rules.require(fits if real is None else fits | ~real[..., None], f"{name} must fit int32.")
    return jnp.asarray(narrow)


def apply_transform(
    transform: QkTransform, query: Array, key: Array, positions: Array, real: Array | None
) -> tuple[Array, Array]:
    """Runs `qk_transform`, and casts back its results, which float32 angles may have widened."""
    if real is not None:
        # Normalising the zeros of padding would put NaN into the parameters' gradients.
        query, key = (jnp.where(real[..., None, None], x, 1) for x in (query, key))
    results = transform(query, key, positions)
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise TypeError(f"qk_transform must return (query, key), got {results!r:.60}.")

    def checked(role: str, result: Any, like: Array) -> Array:
        name = f"the {role} from qk_transform"
        result = checks.shaped(name, checks.floats(name, result), like.shape, f"{role}.shape")
        return result.astype(like.dtype)

    return checked("query", results[0], query), checked("key", results[1], key)
