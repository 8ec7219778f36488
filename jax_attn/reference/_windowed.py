from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.keywords import take
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._ops import windowed
from jax_attn._ops.attention import SequenceOperands
from jax_attn._ops.misuse import not_for_flax
from jax_attn._ops.patterns import WindowPattern
from jax_attn._ops.sequences import SequenceOptions
from jax_attn.reference._dense import Example, attend_example, check_rest, for_each_example


@not_for_flax
def windowed_attention(query: Any, key: Any, value: Any, window: Any, **options: Any) -> Any:
    """Computes `jax_attn.windowed_attention` with a dense mask, to check small cases."""
    given, geometry = (
        SequenceOptions(**take(options, SequenceOptions)),
        take(options, WindowPattern.of),
    )
    attention = check_rest((query, key, value), 1, options)
    pattern = WindowPattern.of(attention.heads, window, **geometry)
    rules = Preconditions(len(attention.batch))
    call = windowed.check_windowed(attention, pattern, given, None, rules)
    (queries,), (keys,) = attention.queries, attention.keys
    # No two tokens are further apart than this.
    left, right = (keys if w is None else min(w, keys) for w in (pattern.left, pattern.right))
    dilation = np.array([min(d, keys + 1) for d in pattern.dilations])[:, None, None]

    def one_example(
        example: Example, offset: Array, sequence: SequenceOperands
    ) -> tuple[Array, Array]:
        segment_ids, global_mask, global_qkv, key_range, mask, block, dense_bias = sequence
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
        if key_range is not None:
            allowed &= (key_range[:, :1] <= j) & (j < key_range[:, 1:])
        if mask is not None:
            for axis, size, count in ((1, block.queries, queries), (2, block.keys, keys)):
                if mask.shape[axis] > 1:
                    mask = jnp.repeat(mask, size, axis, total_repeat_length=count)
            allowed &= mask

        is_global = jnp.zeros(keys, bool) if global_mask is None else global_mask
        wide = sum_dtype(attention.query.dtype)
        bias: Any = 0.0
        if attention.by_head.relative_bias is not None:
            m = pattern.max_distance
            entry = steps + (pattern.left or 0) if m is None else steps.clip(-m, m) + m
            heads = jnp.arange(attention.heads)[:, None, None]
            entries = attention.by_head.relative_bias.astype(wide)
            bias = jnp.where(in_window & ~is_global, entries[heads, entry], 0)

        def attend(example: Example, visible: Array, bias: Any, rows: Array) -> tuple[Array, Array]:
            at = [jnp.stack([0 * x, 0 * x, x]) for x in (i, j)]
            bias += 0.0 if dense_bias is None else dense_bias.astype(wide)
            return attend_example(example, attention, visible, bias, rows, *at)

        row_is_global = (own & is_global).any(-1)
        out, lse = attend(example, allowed & (in_window | is_global), bias, real & ~row_is_global)
        if global_mask is None:
            return out, lse
        theirs = example._replace(qkv=global_qkv or example.qkv)
        global_out, global_lse = attend(theirs, allowed, 0.0, real & row_is_global)
        return out + global_out, jnp.where(row_is_global[:, None], global_lse, lse)

    offset = keys - queries if call.query_offset is None else call.query_offset
    batch = attention.batch
    sequence = jax.tree.map(
        lambda x: jnp.broadcast_to(x, batch + x.shape[len(batch) :]), call.sequence
    )
    results = for_each_example(one_example, attention, jnp.broadcast_to(offset, batch), sequence)
    return rules.guard(results, is_portable=True)
