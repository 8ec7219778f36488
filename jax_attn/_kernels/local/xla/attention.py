"""Local attention: windows, global tokens and additional keys, merged into one softmax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core import dropout
from jax_attn._core.checks import UNBOUNDED
from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.loops import over_examples, with_least_capacity
from jax_attn._dispatch.operands import AXES, batch_of
from jax_attn._kernels.local import cache, segments
from jax_attn._kernels.local.operands import LocalData, LocalInputs, LocalSpec, MaskBlock
from jax_attn._kernels.local.xla.geometry import key_ranks
from jax_attn._kernels.local.xla.global_tokens import GlobalTokens, add_global_tokens
from jax_attn._kernels.local.xla.isolation import screen
from jax_attn._kernels.local.xla.softmax import (
    Dense,
    Keys,
    Partial,
    Queries,
    add_sinks,
    attend,
    attend_to_all,
    merge,
    normalize,
    take,
)
from jax_attn._kernels.local.xla.tokens import locate
from jax_attn._kernels.local.xla.windows import Windows, attend_in_windows

_LEAST_SLOTS = 128

# The queries, which of them are real, and what they have seen of their own sequence or grid.
_Seen = tuple[Queries, Array, Partial]


def local_attention(inputs: LocalInputs, data: LocalData, spec: LocalSpec) -> tuple[Array, Array]:
    rows, dtype = inputs.query.shape[:-1], inputs.query.dtype
    shape = (*rows, inputs.value.shape[-1])
    if inputs.query.size == 0:
        return jnp.zeros(shape, dtype), jnp.full(rows, -jnp.inf, sum_dtype(dtype))
    to_sequence = _attend_example if inputs.cached_key is None else _attend_to_cache
    one_example = functools.partial(_attend_with, to_sequence, spec=spec)
    out, lse = over_examples(one_example, len(batch_of(inputs)))(inputs, data)
    return out.reshape(shape).astype(dtype), lse.reshape(rows)


def _tokens_at(positions: Array, period: Array) -> tuple[Array, ...]:
    """Returns the positions along each axis as dropout counts them, within any period."""
    period = period[:, None]
    return tuple(jnp.where(period > 0, positions % jnp.maximum(period, 1), positions))


def _at_home(homes: Array | None, position: tuple[Array, ...]) -> tuple[Array, ...]:
    return position if homes is None else (*position[:-1], homes.ravel())


def _vectors(x: Array, real: Array) -> Array:
    """Returns `x` as `[tokens, heads, dim]`, widened so that gradients are summed in float32.

    Padding becomes zeros, since a weight of 0 would not hide a NaN.
    """
    x = x.reshape(-1, *x.shape[-2:]).astype(sum_dtype(x.dtype))
    return jnp.where(real[:, None, None], x, 0)


def _keys_and_values(keys: Array, values: Array, real: Array) -> tuple[Array, Array, Array]:
    return screen(_vectors(keys, real), _vectors(values, real))


def _codes(data: LocalData, side: int, position: tuple[Array | int, ...]) -> Array | None:
    if data.dropout_seeds is None:
        return None
    return dropout.token_codes(data.dropout_seeds[:, side], position)


def _additional_keys(vectors: Array, values: Array, data: LocalData) -> Keys:
    real = jnp.ones(len(vectors), bool) if data.additional_mask is None else data.additional_mask
    codes = _codes(data, 1, (dropout.ADDITIONAL_PLANE, 0, jnp.arange(len(vectors))))
    return Keys(*_keys_and_values(vectors, values, real), real, None, None, codes, None)


def _shown_by(mask: Array, block: MaskBlock, queries: int, keys: int) -> Array:
    """Returns, for each query, the range from the first key that any head sees to the last."""
    shown = mask.any(0)
    count = shown.shape[1]
    first, from_end = (jax.lax.argmax(x, 1, jnp.int32) for x in (shown, shown[:, ::-1]))
    ends = jnp.stack([first, jnp.where(shown.any(1), count - from_end, 0)], -1)
    ends *= keys if count == 1 else block.keys
    return take(ends, jnp.arange(queries, dtype=jnp.int32) // block.queries)


def _shared(ranges: Sequence[Array], keys: int) -> Array | None:
    if not ranges:
        return None
    start = functools.reduce(jnp.maximum, (each[:, 0] for each in ranges))
    stop = functools.reduce(jnp.minimum, (each[:, 1] for each in ranges))
    return jnp.stack([start, stop], -1).clip(0, keys)


def _in_windows(reach: Array | None, own: Array, spec: LocalSpec, keys: int) -> Array | None:
    """Intersects each query's `reach` with the window around its place, `own`."""
    if reach is None:
        return None
    rule, step = spec.axes[-1], max(head[-1] for head in spec.dilations)
    before, after = (min(n * step, UNBOUNDED) for n in (rule.before, rule.span - 1 - rule.before))
    return _shared([reach, jnp.stack([own - before, own + after + 1], -1)], keys)


def _attend_example(inputs: LocalInputs, data: LocalData, spec: LocalSpec) -> _Seen:
    query_grid, key_grid = inputs.query.shape[:AXES], inputs.key.shape[:AXES]
    ids = None if data.segment_ids is None else data.segment_ids.ravel()
    needs_key = ids is not None or data.global_mask is not None
    anchors, query_at, key_at, real, real_keys, own_key = locate(
        query_grid, key_grid, data.anchors, data.token_mask, needs_key
    )
    query_origin, key_origin, _, period = anchors.T
    dense = Dense(data.dense_mask, inputs.dense_bias, spec.mask_block)
    dense = jax.tree.map(lambda x: x[:, 0, 0, :, 0, 0], dense)
    ranges = None if data.key_ranges is None else data.key_ranges[0, 0] - key_origin[-1]
    has_dense = dense.mask is not None or dense.bias is not None
    keys = Keys(
        *_keys_and_values(inputs.key, inputs.value, real_keys),
        real_keys,
        key_at[-1] if spec.axes[-1].causal else None,
        ids,
        _codes(data, 1, _at_home(data.key_homes, _tokens_at(key_at, period))),
        key_at[-1] - key_origin[-1] if has_dense or ranges is not None else None,
    )

    queries = Queries(
        _vectors(inputs.query, real),
        query_at[-1],
        take(ids, own_key),
        _codes(data, 0, _at_home(data.query_homes, _tokens_at(query_at, period))),
        query_at[-1] - query_origin[-1] if has_dense else None,
        ranges,
    )

    window_keys = keys._replace(positions=None)
    if data.global_mask is not None:
        is_global_key = real_keys & data.global_mask.ravel()
        window_keys = window_keys._replace(real=real_keys & ~is_global_key)
    limits = [] if ranges is None else [ranges]
    if ids is not None and segments.may_save_work(spec, len(ids), data.global_mask is not None):
        limits.append(take(segments.bounds(ids, real_keys), own_key))
    if dense.mask is not None:
        limits.append(_shown_by(dense.mask, dense.mask_block, len(real), key_grid[-1]))
    reach = _shared(limits, key_grid[-1])
    reach = None if reach is None else jnp.broadcast_to(reach, (len(real), 2))
    reach_in_window = _in_windows(reach, query_at[-1] - key_origin[-1], spec, key_grid[-1])
    window_queries = queries._replace(ranges=reach_in_window)
    windows = Windows(window_queries, window_keys, inputs.bias, dense, anchors, data.dilations)
    partial = attend_in_windows(windows, spec, query_grid, key_grid)

    if data.global_mask is not None:
        is_global = real & take(is_global_key, own_key)
        their_keys = keys
        if inputs.global_query is not None:
            assert inputs.global_key is not None
            assert inputs.global_value is not None
            theirs = _vectors(inputs.global_query, is_global)
            queries = queries._replace(
                vectors=jnp.where(is_global[:, None, None], theirs, queries.vectors)
            )
            k, v, is_bad = _keys_and_values(inputs.global_key, inputs.global_value, real_keys)
            their_keys = keys._replace(vectors=k, values=v, is_bad=is_bad)
        tokens = GlobalTokens(queries, is_global, keys, is_global_key, their_keys, reach, dense)
        partial = add_global_tokens(partial, tokens, spec.scoring)
    return queries, real, partial


def _attend_to_cache(inputs: Any, data: Any, spec: LocalSpec) -> _Seen:
    """Attends to a cache. The queries are few, so each is tested against every slot's position."""
    (query_origin, key_origin, extent, _), rule = data.anchors[-1], spec.axes[-1]
    at = query_origin + jnp.arange(inputs.query.shape[AXES - 1], dtype=jnp.int32)
    real = at < extent
    queries = Queries(
        _vectors(inputs.query, real), at, None, _codes(data, 0, (0, 0, at)), None, None
    )
    steps = jnp.int32(spec.dilations) if data.dilations is None else data.dilations

    def attend_at(key_at: Array, keys: Array, values: Array) -> Partial:
        real_keys, is_global = (key_at >= 0) & (key_at < extent), (key_at < spec.prefix)[None, None]
        ranks, groups = jnp.divmod(key_at[None, None], steps[:, -1:, None])
        own_ranks, own_groups = jnp.divmod(at[None, :, None], steps[:, -1:, None])
        begin, end = key_ranks(rule, own_ranks, jnp.int32(UNBOUNDED))
        sees = is_global | ((groups == own_groups) & (begin <= ranks) & (ranks < end))
        if data.key_ranges is not None:
            start, stop = (data.key_ranges[0, :, :, i, None] for i in (0, 1))
            sees &= (start <= key_at[None, None]) & (key_at[None, None] < stop)
        bias = None
        if inputs.bias is not None:
            entries = (ranks - own_ranks + rule.bias_center).clip(0, inputs.bias.shape[-1] - 1)
            bias = jnp.where(is_global, 0, jnp.take_along_axis(inputs.bias[:, 0], entries, -1))
        own = Keys(
            *_keys_and_values(keys, values, real_keys),
            real_keys,
            key_at if rule.causal else None,
            None,
            _codes(data, 1, (0, 0, key_at)),
            None,
        )
        return attend(queries, own, spec.scoring, Dense(sees, bias))

    held = cache.positions_held(key_origin, len(inputs.cached_key), spec.prefix)

    def attend_to_first(slots: int) -> Partial:
        cached = (
            x[:slots].astype(inputs.query.dtype) for x in (inputs.cached_key, inputs.cached_value)
        )
        return attend_at(held[:slots], *cached)

    # A cache for a whole sequence fills from its first slot, and is mostly empty for long.
    least = _LEAST_SLOTS if rule.before >= len(held) else len(held)
    past = with_least_capacity(attend_to_first, lambda _: key_origin, least, len(held))
    new = key_origin + jnp.arange(inputs.key.shape[AXES - 1], dtype=jnp.int32)
    return queries, real, merge(past, attend_at(new, inputs.key, inputs.value))


def _attend_with(
    to_sequence: Callable[..., _Seen], inputs: LocalInputs, data: LocalData, spec: LocalSpec
) -> tuple[Array, Array]:
    queries, real, partial = to_sequence(inputs, data, spec)
    if inputs.additional_keys is not None and len(inputs.additional_keys) > 0:
        assert inputs.additional_values is not None
        additional = _additional_keys(inputs.additional_keys, inputs.additional_values, data)
        partial = merge(partial, attend_to_all(queries, additional, spec.scoring, Dense()))
    if inputs.sinks is not None:
        partial = add_sinks(partial, inputs.sinks)
    return normalize(partial, real)
