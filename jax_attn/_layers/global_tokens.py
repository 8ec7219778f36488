"""A vision transformer's class and register tokens, which lie beside the grid.

The grid's queries take them as additional keys. Their own queries take the grid's keys as one
sequence, which the kernels for steps serve, and the same additional keys. So the global tokens are
never joined to the grid.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jax_attn._core.sharding import device_count, varying_axes
from jax_attn._layers.attention import Projected
from jax_attn._ops import slicing
from jax_attn._ops.across_devices import attend_to_all
from jax_attn._ops.attention import Additional, Attention, SequenceOperands
from jax_attn._ops.margins import Shards, check_shards
from jax_attn._ops.neighborhood import Neighborhood, run_neighborhood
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
    attention, split = call.grid.attention, call.grid.split
    if split and attention.keys[0] % device_count(split, attention) == 0:
        return _in_slices(call)
    attention = attention.replace(additional=_after_context(attention, call.tokens))
    on_grid = run_neighborhood(dataclasses.replace(call.grid, attention=attention))

    key, value = (_in_a_row(attention, x) for x in (attention.key, attention.value))
    real = None if call.real is None else _in_a_row(attention, call.real)
    to_all = attention.replace(
        query=call.tokens.query, key=key, value=value, token_mask=None, token_axes=1
    )
    shards = check_shards(call.grid.shards.axis_name, key, len(attention.batch))
    return on_grid, _attend_to_grid(to_all, real, shards)


def _in_slices(call: WithGlobalTokens) -> tuple[Array, Array]:
    def run(by_token: Any, shared: Any, shards: Shards) -> tuple[Array, Array]:
        (arrays, real), (attention, sizes, tokens) = by_token, shared
        grid = Neighborhood(attention.replace(**arrays), sizes, call.grid.pattern, shards)
        return run_with_global_tokens(WithGlobalTokens(grid, real, tokens))

    attention = call.grid.attention
    arrays, others = attention.parted()
    by_token, shared = (arrays, call.real), (others, call.grid.sizes, call.tokens)
    like = attention.query, call.tokens.query
    return slicing.in_slices(run, call.grid.split, by_token, shared, like, len(attention.batch))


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


def _after_context(call: Attention, tokens: Projected) -> Additional:
    """Returns the call's additional keys, if it has any, followed by the global tokens'."""
    context, own = call.additional, Additional(tokens.key, tokens.value, tokens.real)
    if context.keys is None:
        return own
    if context.mask is not None or own.mask is not None:
        context, own = (each._replace(mask=each.flags) for each in (context, own))
    return jax.tree.map(lambda *parts: _in_a_row(call, *parts), context, own)


def _attend_to_grid(call: Attention, real: Array | None, shards: Shards) -> Array:
    """Returns the output of queries that see all of the grid's real keys.

    The queries lie just past the whole grid. Dropout hashes a pair's positions, so it then repeats
    none of the bits of the grid's own queries, and draws the same ones however the grid is split.
    """
    (keys,) = call.keys
    sequence = SequenceOperands(mask=None if real is None else jnp.expand_dims(real, (-3, -2)))
    if isinstance(keys, int) and keys == 0:  # the kernels need one
        one_more = [(0, 0)] * len(call.batch) + [(0, 1), (0, 0), (0, 0)]
        call = call.replace(key=jnp.pad(call.key, one_more), value=jnp.pad(call.value, one_more))
        sequence = SequenceOperands()
    if not isinstance(keys, int) or keys == 0:  # hides that key, or those with which `batched` pads
        end = jnp.asarray(shards.size * keys, jnp.int32)
        sequence = sequence._replace(key_range=check_key_range((None, end), call))
    return attend_to_all("neighborhood_attention", call, sequence, shards)[0]


def on_every_device(x: Array, axis_name: Hashable) -> Array:
    """Types `x` as the same on all devices, after a check of their own tokens has made it vary."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    return x if varying_axes(x).isdisjoint(names) else jax.lax.pmean(x, axis_name)
