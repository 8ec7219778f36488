"""A vision transformer's class and register tokens, which lie beside the grid.

The grid's queries take them as additional keys. Their own queries take the grid's keys as one
sequence, which the kernels for steps serve, and the same additional keys. So the global tokens are
never joined to the grid.
"""

import dataclasses
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.sharding import varying_axes
from jax_attn._kernels.local.operands import Anchor
from jax_attn._layers.attention import Projected
from jax_attn._ops.attention import Additional, Attention, ByHead, SequenceOperands, attend
from jax_attn._ops.margins import Shards, check_shards
from jax_attn._ops.neighborhood import Neighborhood, run_neighborhood
from jax_attn._ops.patterns import WindowPattern
from jax_attn._ops.sequences import check_key_range


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithGlobalTokens:
    """A checked call of neighborhood attention, and the global tokens beside its grid."""

    grid: Neighborhood
    real: Array | None  # the grid's tokens, by `token_mask` and `sizes` alike
    tokens: Projected


@jax.jit
def run_with_global_tokens(call: WithGlobalTokens) -> tuple[Array, Array]:
    """Returns the outputs of the grid's queries, and those of the global tokens'."""
    attention = call.grid.attention
    attention = attention.replace(additional=_after_context(attention, call.tokens))
    on_grid = run_neighborhood(dataclasses.replace(call.grid, attention=attention))

    key, value = (_in_a_row(attention, x) for x in (attention.key, attention.value))
    real = None if call.real is None else _in_a_row(attention, call.real)
    to_all = attention.replace(
        query=call.tokens.query,
        key=key,
        value=value,
        token_mask=None,
        by_head=ByHead(sinks=attention.by_head.sinks),
        token_axes=1,
    )
    shards = check_shards(call.grid.shards.axis_name, key.shape[-3])
    if shards.axis_name is None:
        return on_grid, _attend_to_slice(to_all, real, shards)[0]
    return on_grid, _attend_across_devices(to_all, real, shards)


def _in_a_row(call: Attention, *parts: Array) -> Array:
    """Flattens the token axes of keys, values or their masks, and joins the parts along that axis.

    Explicit mesh axes must first split each part's examples and heads alike, and no tokens.
    """
    start, sharding = len(call.batch), jax.typeof(call.key).sharding
    rows = []
    for x in parts:
        heads = () if x.dtype == bool else sharding.spec[-2:]
        stop = x.ndim - len(heads)
        if sharding.mesh.explicit_axes:
            spec = PartitionSpec(*sharding.spec[:start], *[None] * (stop - start), *heads)
            x = jax.reshard(x, sharding.update(spec=spec))
        rows.append(jax.lax.collapse(x, start, stop))
    return jnp.concatenate(rows, start)


def _flags(additional: Additional) -> Array:
    assert additional.keys is not None
    mask = additional.mask
    return jnp.ones(additional.keys.shape[:-2], bool) if mask is None else mask


def _after_context(call: Attention, tokens: Projected) -> Additional:
    """Returns the call's additional keys, if it has any, followed by the global tokens'."""
    context, own = call.additional, Additional(tokens.key, tokens.value, tokens.real)
    if context.keys is None:
        return own
    if context.mask is not None or own.mask is not None:
        context, own = (each._replace(mask=_flags(each)) for each in (context, own))
    return jax.tree.map(lambda *parts: _in_a_row(call, *parts), context, own)


def _attend_to_slice(call: Attention, real: Array | None, shards: Shards) -> tuple[Array, Array]:
    """Returns the output and log-sum-exp of queries that see all of this device's real keys.

    The queries lie just past the whole grid. Dropout hashes a pair's positions, so it then repeats
    none of the bits of the grid's own queries, and draws the same ones however the grid is split.
    """
    (queries,), (keys,) = call.queries, call.keys
    whole = shards.size * keys
    sequence = SequenceOperands(mask=None if real is None else jnp.expand_dims(real, (-3, -2)))
    if isinstance(keys, int) and keys == 0:  # the kernels need one
        one_more = [(0, 0)] * len(call.batch) + [(0, 1), (0, 0), (0, 0)]
        call = call.replace(key=jnp.pad(call.key, one_more), value=jnp.pad(call.value, one_more))
        sequence = SequenceOperands()
    if not isinstance(keys, int) or keys == 0:  # hides that key, or those with which `batched` pads
        end = jnp.asarray(whole, jnp.int32)
        sequence = sequence._replace(key_range=check_key_range((None, end), call))
    anchor = Anchor(whole, shards.origin(keys), whole + queries)
    call, pattern = call.replace(return_lse=True), WindowPattern.of(call.heads, None)
    out, lse = attend("neighborhood_attention", call, pattern, [anchor], sequence)
    return out, lse


def _attend_across_devices(call: Attention, real: Array | None, shards: Shards) -> Array:
    """Merges the devices' attentions to their own slices. No key leaves its device."""
    name, wide = shards.axis_name, sum_dtype(call.query.dtype)
    # All devices hold the additional keys and the sinks, which must count once.
    mask = _flags(call.additional) & (jax.lax.axis_index(name) == 0)
    by_head = jax.tree.map(lambda sinks: sinks.astype(wide) - math.log(shards.size), call.by_head)
    call = call.replace(additional=call.additional._replace(mask=mask), by_head=by_head)
    out, lse = _attend_to_slice(call, real, shards)

    largest = jax.lax.pmax(jax.lax.stop_gradient(lse), name)
    sees = largest != -jnp.inf
    weight = jnp.exp(lse - jnp.where(sees, largest, 0))[..., None]
    weighted, total = jax.lax.psum((weight * out.astype(wide), weight), name)
    return (weighted / jnp.where(sees[..., None], total, 1)).astype(out.dtype)


def on_every_device(x: Array, axis_name: Hashable) -> Array:
    """Types `x` as the same on all devices, after a check of their own tokens has made it vary."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    return x if varying_axes(x).isdisjoint(names) else jax.lax.pmean(x, axis_name)
