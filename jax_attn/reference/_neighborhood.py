import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.keywords import take
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._ops import finer, neighborhood
from jax_attn._ops.misuse import not_for_flax
from jax_attn._ops.patterns import NeighborhoodPattern
from jax_attn.reference._dense import Example, attend_example, check_rest, for_each_example


def window_along(i: Any, n: Any, k: int, s: int, d: int, causal: bool) -> tuple[Array, Array]:
    """Returns `(lo, hi)`: along an axis of length `n`, query `i` sees `i % d + d * [lo, hi)`."""
    r, p = i % d, i // d
    m = (n - r + d - 1) // d
    f = p - p % s
    if causal:
        lo, hi = jnp.maximum(jnp.minimum(f + s, m) - k, 0), p + 1
    else:
        lo = jnp.maximum(jnp.minimum(f + s // 2 - k // 2, m - k), 0)
        hi = jnp.minimum(lo + k, m)
    return lo, hi


@not_for_flax
def neighborhood_attention(
    query: Any, key: Any, value: Any, kernel_size: Any, **options: Any
) -> Any:
    """Computes `jax_attn.neighborhood_attention` with a dense mask, to check small cases."""
    pattern = NeighborhoodPattern.of(kernel_size, **take(options, NeighborhoodPattern.of))
    given = options.pop("sizes", None)
    attention = check_rest((query, key, value), len(pattern.kernel_size), options)
    rules = Preconditions(len(attention.batch))
    call = neighborhood.check_neighborhood(attention, pattern, given, None, rules)
    grid = attention.keys
    at = jnp.indices((1,) * (3 - len(grid)) + grid).reshape(3, math.prod(grid))
    # Each query's key, and which of that key's queries it is.
    ratios = finer.ratios(attention.queries, grid)
    cell, within = np.divmod(np.indices(attention.queries).reshape(len(grid), -1).T, ratios)
    own = np.ravel_multi_index(cell.T, np.maximum(grid, 1))
    finer_index = jnp.asarray(np.ravel_multi_index(within.T, ratios)) if max(ratios) > 1 else None

    def one_example(example: Example, sizes: Array) -> tuple[Array, Array]:
        real, visible, entry = example.token_mask, jnp.array(True), []
        for axis, j in enumerate(at[-len(grid) :]):
            i = j[own, None]
            # Any value past the axis's length acts like any other.
            k, s, d = (
                min(values[axis], grid[axis] + 1)
                for values in (pattern.kernel_size, pattern.stride, pattern.dilation)
            )
            real &= j < sizes[axis]
            if pattern.wrap[axis]:
                c, off_step = jnp.divmod((j - i + d * (k // 2)) % grid[axis], d)
                visible &= (off_step == 0) & (c < k)
                steps = c - k // 2
            else:
                lo, hi = window_along(i, sizes[axis], k, s, d, pattern.is_causal[axis])
                visible &= (j % d == i % d) & (lo <= j // d) & (j // d < hi)
                steps = (j - i) // d
            if attention.by_head.relative_bias is not None:
                entry.append(steps + pattern.kernel_size[axis] - 1)

        bias: Any = 0.0
        if attention.by_head.relative_bias is not None:
            table = attention.by_head.relative_bias.astype(sum_dtype(attention.query.dtype))
            bias = jnp.where(visible, table[:, *entry], 0)
        example = example._replace(token_mask=real)
        return attend_example(
            example, attention, visible, bias, real[own], at[:, own], at, finer_index
        )

    sizes = jnp.asarray(grid) if call.sizes is None else call.sizes
    results = for_each_example(
        one_example, attention, jnp.broadcast_to(sizes, (*attention.batch, len(grid)))
    )
    return rules.guard(results, is_portable=True)
