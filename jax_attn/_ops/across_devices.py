"""Queries that every device holds, attending to keys of which each holds a slice.

Each device attends to its own keys, and the results are merged. So no key leaves its device.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core.dtypes import sum_dtype
from jax_attn._kernels.local.operands import Anchor
from jax_attn._kernels.local.xla import isolation
from jax_attn._ops.attention import Attention, ByHead, Homes, SequenceOperands, attend
from jax_attn._ops.margins import Shards
from jax_attn._ops.patterns import WindowPattern


def attend_to_all(
    operation: str,
    call: Attention,
    sequence: SequenceOperands,
    shards: Shards,
    homes: Array | None = None,
) -> tuple[Array, Array]:
    """Returns the output and log-sum-exp of queries with no window and no relative bias.

    For dropout, the queries lie at their `homes`, or else just past the keys.
    """
    (queries,), (keys,) = call.queries, call.keys
    anchor = Anchor(shards.size * keys, shards.origin(keys), shards.size * keys + queries)
    sinks, additional = call.by_head.sinks, call.additional
    # All devices hold the additional keys and the sinks, which must count once.
    if shards.size > 1 and sinks is not None:
        sinks = sinks.astype(sum_dtype(call.query.dtype)) - math.log(shards.size)
    if shards.size > 1 and additional.keys is not None:
        is_first = jax.lax.axis_index(shards.axis_name) == 0
        additional = additional._replace(mask=additional.flags & is_first)
    call = call.replace(by_head=ByHead(sinks=sinks), additional=additional, return_lse=True)
    pattern = WindowPattern.of(call.heads, None)
    out, lse = attend(operation, call, pattern, [anchor], sequence, homes=Homes(queries=homes))
    return (out, lse) if shards.axis_name is None else _merge(out, lse, shards)


def _merge(out: Array, lse: Array, shards: Shards) -> tuple[Array, Array]:
    """As `merge_attentions`, with one part on each device."""
    is_bad, is_spoiled = ~(lse < jnp.inf), ~jnp.isfinite(out)
    lse = isolation.replace(lse, is_bad, 0.0)
    largest = jax.lax.pmax(jax.lax.stop_gradient(lse), shards.axis_name)
    sees = largest != -jnp.inf
    weight = jnp.exp(lse - jnp.where(sees, largest, 0))
    weighted = weight[..., None] * isolation.replace(out.astype(lse.dtype), is_spoiled, 0.0)
    faults = jnp.stack([is_bad, is_bad | is_spoiled.any(-1)]).astype(jnp.int32)
    weighted, total, faults = jax.lax.psum((weighted, weight, faults), shards.axis_name)
    total = jnp.where(sees, total, 1)
    merged = isolation.spoil(weighted / total[..., None], faults[1, ..., None] > 0)
    lse = jnp.where(sees, isolation.spoil(largest + jnp.log(total), faults[0] > 0), -jnp.inf)
    return merged.astype(out.dtype), lse
