"""The arguments that say which pairs of a sequence attend, whatever the window."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import UNBOUNDED
from jax_attn._core.sharding import stack
from jax_attn._ops.attention import Attention


def check_key_range(key_range: Any, call: Attention) -> Array | None:
    """As `[*batch, queries, 2]`, where a batch axis may have size 1."""
    if key_range is None:
        return None
    if not isinstance(key_range, tuple) or len(key_range) != 2:
        raise TypeError(
            "key_range must be a tuple (start, stop), each an array of integers or None; got "
            f"{key_range!r:.60}."
        )
    if all(end is None for end in key_range):
        return None
    ends = []
    for i, (end, default) in enumerate(zip(key_range, (0, UNBOUNDED), strict=True)):
        name, rows = f"key_range[{i}]", (*call.batch, *call.queries)
        end = checks.positions(name, default if end is None else end)
        end = checks.broadcastable(name, end, rows, "[*batch, queries]")
        ends.append(jnp.broadcast_to(end, (*end.shape[:-1], *call.queries)))
    return stack(ends, -1)


def check_dense(mask: Any, bias: Any, call: Attention) -> tuple[Array | None, Array | None]:
    def fitted(name: str, array: Array) -> Array:
        pairs = (*call.batch, call.heads, *call.queries, *call.keys)
        return checks.broadcastable(name, array, pairs, "[*batch, heads, queries, keys]")

    return (
        None if mask is None else fitted("mask", checks.bools("mask", mask)),
        None if bias is None else fitted("bias", checks.floats("bias", bias)),
    )
