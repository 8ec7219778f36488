"""A neighborhood's relative bias, laid out as the scores are."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_attn._core.loops import ceil_div
from jax_attn._kernels.local.operands import Anchor, Axis
from jax_attn._kernels.local.xla.geometry import first_slot


def bias_by_slot(
    table: Float[Array, "heads *table"],
    rules: Sequence[Axis],
    dilations: Sequence[int],
    anchors: Sequence[Anchor],
    queries: Sequence[int],
) -> Float[Array, "*batch_and_tokens heads slots"]:
    """Returns each slot's entry of the table. It has batch axes only if the extents do."""

    def one_example(*extents: Array) -> Array:
        bias, axes = table, len(rules)
        # One axis at a time, so that a gradient is scattered in whole slices.
        for a in reversed(range(axes)):
            at = anchors[a].query_origin + jnp.arange(queries[a], dtype=jnp.int32)[:, None]
            rank, group = jnp.divmod(at, dilations[a])
            first = first_slot(rules[a], rank, ceil_div(extents[a] - group, dilations[a]))
            slots = jnp.arange(rules[a].span, dtype=jnp.int32)[None]
            bias = jnp.take(bias, first + slots - rank + rules[a].bias_center, 1 + a, mode="clip")
        bias = bias.transpose(*range(1, bias.ndim, 2), *range(0, bias.ndim, 2))
        return jax.lax.collapse(bias, axes + 1)

    extents = jnp.broadcast_arrays(*(jnp.asarray(anchor.extent, jnp.int32) for anchor in anchors))
    function = one_example
    for _ in extents[0].shape:
        function = jax.vmap(function)
    return function(*extents)
