"""Any number of global tokens, under `jit`, in time that grows with their number.

A loop with a traced bound has no reverse mode, and a scan that skips tiles takes quadratic memory.
So global tokens are listed first, and a `switch` picks the least of a few capacities that fits.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jax_attn._backends.operands import Scoring
from jax_attn._backends.xla.softmax import Keys, Partial, Queries, attend_to_all, merge, take


@jax.custom_batching.custom_vmap
def _largest_in_batch(count: Array) -> Array:
    """Under `vmap`, a `switch` on each example's own count would run every branch."""
    return count


@_largest_in_batch.def_vmap
def _(size: int, batched: list[bool], counts: Array) -> tuple[Array, bool]:
    return _largest_in_batch(jnp.max(counts, initial=0)), False


def _capacities(length: int) -> list[int]:
    capacities = [32]
    while capacities[-1] < length:
        capacities.append(4 * capacities[-1])
    return [*capacities[:-1], length]


def add_global_tokens(
    windows: Partial,
    queries: Queries,
    is_global_query: Bool[Array, " queries"],
    keys: Keys,
    is_global_key: Bool[Array, " keys"],
    keys_for_global_queries: Keys,
    scoring: Scoring,
) -> Partial:
    """Lets every query see the global keys too, and replaces the rows of global queries."""
    query_list, key_list = (
        jnp.flatnonzero(flags, size=len(flags), fill_value=len(flags))
        for flags in (is_global_query, is_global_key)
    )

    def with_capacity(capacity: int) -> Partial:
        rows, columns = query_list[:capacity], key_list[:capacity]
        global_keys = take(keys, columns)._replace(real=columns < len(key_list))
        ordinary = merge(windows, attend_to_all(queries, global_keys, scoring))
        special = attend_to_all(take(queries, rows), keys_for_global_queries, scoring)
        return jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), ordinary, special)

    capacities = _capacities(len(key_list))
    count = _largest_in_batch(is_global_key.sum())
    branches = [jax.checkpoint(functools.partial(with_capacity, c)) for c in capacities]
    return jax.lax.switch(jnp.sum(count > jnp.asarray(capacities)), branches)
