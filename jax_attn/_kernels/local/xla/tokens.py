"""Where one example's queries and keys lie, and which of them are real."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jax_attn._dispatch.operands import AXES
from jax_attn._kernels.local.operands import Anchor
from jax_attn._kernels.local.xla.softmax import take


class Tokens(NamedTuple):
    """Tokens are in row-major order, and positions are those in the whole grid."""

    anchors: Int32[Array, "3 4"]
    query_at: Int32[Array, "3 queries"]
    key_at: Int32[Array, "3 keys"]
    real_queries: Bool[Array, " queries"]
    real_keys: Bool[Array, " keys"]
    own_key: Int32[Array, " queries"]  # whose masks and ids a query takes


def _positions(grid: Sequence[int], origin: Array) -> Array:
    return jnp.indices(grid, jnp.int32).reshape(AXES, -1) + origin[:, None]


def locate(
    query_grid: Sequence[int],
    key_grid: Sequence[int],
    anchors: Array | None,
    token_mask: Array | None,
    needs_key: bool,
) -> Tokens:
    """Finds the tokens. With a `token_mask`, or if it `needs_key`, a real query lies on a key."""
    if anchors is None:
        anchors = jnp.asarray(list(map(Anchor.whole, query_grid, key_grid)), jnp.int32)
    # Given constant anchors, XLA would spend its compile time folding masks as long as the input.
    anchors = jax.lax.optimization_barrier(anchors)
    query_origin, key_origin, extent, _ = anchors.T
    query_at, key_at = _positions(query_grid, query_origin), _positions(key_grid, key_origin)

    real_keys = ((key_at >= 0) & (key_at < extent[:, None])).all(0)
    if token_mask is not None:
        real_keys &= token_mask.ravel()
    stored_at = query_at - key_origin[:, None]
    own_key = jnp.ravel_multi_index(tuple(stored_at), key_grid, mode="clip")
    real = ((stored_at >= 0) & (query_at >= 0) & (query_at < extent[:, None])).all(0)
    if token_mask is not None or needs_key:
        is_stored = (stored_at < jnp.asarray(key_grid, jnp.int32)[:, None]).all(0)
        real &= is_stored & take(real_keys, own_key)
    return Tokens(anchors, query_at, key_at, real, real_keys, own_key)
