"""Any number of global tokens, under `jit`, in time that grows with their number.

A loop with a traced bound has no reverse mode, and a scan that skips tiles takes quadratic memory.
So global tokens are listed first, and a `switch` picks the least of a few capacities that fits.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jax_attn._core.loops import with_least_capacity
from jax_attn._kernels.local.operands import Scoring
from jax_attn._kernels.local.xla.softmax import (
    Dense,
    Keys,
    Partial,
    Queries,
    attend_to_all,
    merge,
    take,
)


def add_global_tokens(
    windows: Partial,
    queries: Queries,
    is_global_query: Bool[Array, " queries"],
    keys: Keys,
    is_global_key: Bool[Array, " keys"],
    keys_for_global_queries: Keys,
    scoring: Scoring,
    dense: Dense,
) -> Partial:
    """Lets every query see the global keys too, and replaces the rows of global queries."""
    query_list, key_list = (
        jnp.flatnonzero(flags, size=len(flags), fill_value=len(flags))
        for flags in (is_global_query, is_global_key)
    )

    def with_capacity(capacity: int) -> Partial:
        rows, columns = query_list[:capacity], key_list[:capacity]
        global_keys = take(keys, columns)._replace(real=columns < len(key_list))
        ordinary = merge(windows, attend_to_all(queries, global_keys, scoring, dense))
        special = attend_to_all(take(queries, rows), keys_for_global_queries, scoring, dense)
        return jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), ordinary, special)

    return with_least_capacity(with_capacity, is_global_key.sum(), 32, len(key_list))
