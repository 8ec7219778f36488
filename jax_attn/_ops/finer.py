"""Queries on a finer grid than the keys.

Those that share a key's position also share its window, just as its heads do. So the kernels take
them as further heads, which read each key once between them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core import dropout
from jax_attn._core.checks import Shape
from jax_attn._core.sharding import repeat_heads
from jax_attn._ops.attention import Attention


def ratios(queries: Shape, keys: Shape, remedy: str = "") -> Shape:
    """Returns how many queries share one key along each token axis."""
    pairs = list(zip(queries, keys, strict=True))
    found = tuple(1 if q == k else 0 if k == 0 else q // k for q, k in pairs)
    if not all(
        isinstance(r, int) and r > 0 and r * k == q for r, (q, k) in zip(found, pairs, strict=True)
    ):
        raise ValueError(
            f"each token axis of query must be a whole multiple of key's, got grids of {queries} "
            f"and {keys}.{remedy}"
        )
    return found


def _move(x: Array, ratio: int, source: int, target: int) -> Array:
    """Moves a minor factor between two axes, since Explicit meshes allow one split at a time."""
    if ratio == 1:
        return x
    x = x.reshape(*x.shape[:source], x.shape[source] // ratio, ratio, *x.shape[source + 1 :])
    return jax.lax.collapse(jnp.moveaxis(x, source + 1, target + 1), target, target + 2)


def fold(x: Array, ratios: Shape, batch_rank: int) -> Array:
    """Turns the queries that share a key into consecutive heads."""
    for axis, ratio in enumerate(ratios, batch_rank):
        x = _move(x, ratio, axis, batch_rank + len(ratios))
    return x


def unfold(x: Array, ratios: Shape, batch_rank: int) -> Array:
    for axis, ratio in reversed([*enumerate(ratios, batch_rank)]):
        x = _move(x, ratio, batch_rank + len(ratios), axis)
    return x


def as_heads(call: Attention) -> Attention:
    if call.queries == call.keys:
        return call
    own = ratios(call.queries, call.keys)
    query, each = fold(call.query, own, len(call.batch)), math.prod(own)

    seeds = call.dropout_seeds
    if seeds is not None:
        seeds = dropout.finer_seeds(seeds[..., None, :], jnp.arange(each))
        seeds = jax.lax.collapse(seeds, seeds.ndim - 3, seeds.ndim - 1)
    by_head = jax.tree.map(lambda x: repeat_heads(x, -x.ndim, call.heads * each), call.by_head)
    return call.replace(query=query, by_head=by_head, dropout_seeds=seeds)


def as_tokens(results: Any, call: Attention) -> Any:
    """Turns the results of `as_heads(call)` back into the results of `call`."""
    own = ratios(call.queries, call.keys)
    return jax.tree.map(lambda x: unfold(x, own, len(call.batch)), results)
