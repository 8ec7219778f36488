from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.dtypes import sum_dtype
from jax_attn._ops import windowed
from jax_attn.reference._arguments import dense_arguments
from jax_attn.reference._dense import Example, attend_example, for_each_example


def windowed_attention(query: Any, key: Any, value: Any, window: Any, **options: Any) -> Any:
    """`jax_attn.windowed_attention` with a dense mask."""
    given = dense_arguments(windowed.windowed_attention, query, key, value, window, **options)
    call, rules = windowed.check_windowed(given)
    attention, pattern = call.attention, call.pattern
    (queries,), (keys,) = attention.queries, attention.keys
    # No two tokens are further apart than this.
    left, right = (keys if w is None else min(w, keys) for w in (pattern.left, pattern.right))
    dilation = np.array([min(d, keys + 1) for d in pattern.dilations])[:, None, None]

    def one_example(
        example: Example,
        offset: Array,
        segment_ids: Array | None,
        global_mask: Array | None,
        global_qkv: tuple[Array, ...] | None,
    ) -> tuple[Array, Array]:
        i, j = offset + jnp.arange(queries), jnp.arange(keys)
        own = j == i[:, None]
        real = (own & example.token_mask).any(-1)
        steps, off_step = jnp.divmod((j - i[:, None])[None], dilation)
        in_window = (off_step == 0) & (-left <= steps) & (steps <= right)

        allowed = jnp.ones((queries, keys), bool)
        if pattern.is_causal:
            allowed &= j <= i[:, None]
        if segment_ids is not None:
            allowed &= segment_ids == jnp.where(own, segment_ids, 0).sum(-1, keepdims=True)

        is_global = jnp.zeros(keys, bool) if global_mask is None else global_mask
        bias: Any = 0.0
        if attention.relative_bias is not None:
            assert pattern.left is not None
            heads = jnp.arange(attention.heads)[:, None, None]
            entries = attention.relative_bias.astype(sum_dtype(attention.query.dtype))
            bias = jnp.where(in_window & ~is_global, entries[heads, steps + pattern.left], 0)

        def attend(example: Example, visible: Array, bias: Any, rows: Array) -> tuple[Array, Array]:
            at = [jnp.stack([0 * x, 0 * x, x]) for x in (i, j)]
            return attend_example(example, attention.scoring, visible, bias, rows, *at)

        row_is_global = (own & is_global).any(-1)
        out, lse = attend(example, allowed & (in_window | is_global), bias, real & ~row_is_global)
        if global_mask is None:
            return out, lse
        theirs = example._replace(qkv=global_qkv or example.qkv)
        global_out, global_lse = attend(theirs, allowed, 0.0, real & row_is_global)
        return out + global_out, jnp.where(row_is_global[:, None], global_lse, lse)

    offset = keys - queries if call.query_offset is None else call.query_offset
    results = for_each_example(
        one_example,
        attention,
        jnp.broadcast_to(offset, attention.batch),
        call.segment_ids,
        call.global_mask,
        call.global_qkv,
    )
    return rules.guard(results, is_portable=True)
