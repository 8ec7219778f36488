"""The global tokens of `global_prefix`, in a pass over whole sequences."""

from collections.abc import Hashable

from jax import Array

from jax_attn._core import checks
from jax_attn._core.counting import count_so_far
from jax_attn._core.sharding import split_over
from jax_attn._layers.inputs import real_or_all
from jax_attn._ops.margins import Shards
from jax_attn._ops.sequences import SequenceOptions, check_segment_ids


def _count(real: Array, ids: Array | None, shards: Shards) -> Array:
    if shards.size == 1:
        return count_so_far(real, ids)
    if ids is None:
        counts = count_so_far(real, None)
        return counts + shards.sum_before(counts[..., -1:])
    # A segment may start on any device.
    return shards.own(count_so_far(*shards.gather((real, ids), ids.ndim - 1)), ids.ndim - 1)


def with_prefix(
    prefix: int,
    x: Array,
    real: Array | None,
    options: SequenceOptions,
    shards: Shards,
    axis_name: Hashable,
) -> SequenceOptions:
    """Makes the first `prefix` real tokens of each example or segment global too."""
    tokens, real, prefix = x.shape[:-1], real_or_all(x, real), min(prefix, checks.UNBOUNDED)
    ids = check_segment_ids(options.segment_ids, tokens)
    is_first = real & (_count(real, ids, shards) <= prefix)
    given = checks.mask("global_mask", options.global_mask, tokens, "[*batch, length]")
    if given is not None:
        return options._replace(global_mask=is_first | given)
    # Only devices that split the tokens gain from a bound, and it costs a check.
    is_split = axis_name is not None or split_over(x, -2)
    if is_split and ids is None and options.max_global_tokens is None:
        options = options._replace(max_global_tokens=prefix)
    return options._replace(global_mask=is_first)
