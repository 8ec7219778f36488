"""Windowed attention, as in Longformer."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._core.sharding import Names
from jax_attn._dispatch.calls import STATIC, BackendName
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._kernels.local.operands import Anchor
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._ops import slicing
from jax_attn._ops.attention import (
    Attention,
    Extras,
    Results,
    SequenceOperands,
    attend,
    check_attention,
)
from jax_attn._ops.global_exchange import attend_with_global_tokens
from jax_attn._ops.margins import Shards, check_shards
from jax_attn._ops.misuse import not_for_flax
from jax_attn._ops.patterns import Window, WindowPattern
from jax_attn._ops.sequences import (
    BlockSize,
    KeyRange,
    SequenceOptions,
    check_most_global,
    check_query_offset,
    require_few_global,
)
from jax_attn._ops.signatures import WindowedKeywords

OPERATION = "windowed_attention"


@overload
def windowed_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    window: Window,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[WindowedKeywords],
) -> Array: ...
@overload
def windowed_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    window: Window,
    *,
    return_lse: Literal[True],
    **options: Unpack[WindowedKeywords],
) -> tuple[Array, Array]: ...
@not_for_flax
@names_our_keywords
def windowed_attention(
    query: Float[ArrayLike, "*batch queries heads head_dim"],
    key: Float[ArrayLike, "*batch keys kv_heads head_dim"],
    value: Float[ArrayLike, "*batch keys kv_heads value_dim"],
    window: Window,
    *,
    dilation: int | Sequence[int] = 1,
    is_causal: bool = False,
    segment_ids: Int[ArrayLike, "*batch keys"] | None = None,
    key_range: KeyRange | None = None,
    mask: Bool[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    block_mask: Bool[ArrayLike, "*#batch #heads #query_blocks #key_blocks"] | None = None,
    block_size: BlockSize | None = None,
    global_mask: Bool[ArrayLike, "*batch keys"] | None = None,
    global_qkv: tuple[ArrayLike, ArrayLike, ArrayLike] | None = None,
    max_global_tokens: int | None = None,
    query_offset: Int[ArrayLike, "*#batch"] | None = None,
    token_mask: Bool[ArrayLike, "*batch keys"] | None = None,
    relative_bias: Float[ArrayLike, "heads span"] | None = None,
    max_distance: int | None = None,
    bias: Float[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    sinks: Float[ArrayLike, " heads"] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    additional_keys: Float[ArrayLike, "*batch m kv_heads head_dim"] | None = None,
    additional_values: Float[ArrayLike, "*batch m kv_heads value_dim"] | None = None,
    additional_mask: Bool[ArrayLike, "*batch m"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    return_lse: bool = False,
    axis_name: Hashable = None,
    backend: BackendName | None = None,
) -> Results:
    """Attention to a sliding window of a sequence, and to global tokens.

    Query `i` sees the keys `i + dilation * c` for `-left <= c <= right` that exist, as in
    Longformer (Beltagy, Peters and Cohan, 2020). Here any length works without padding, and the
    number of global tokens may change from call to call without recompiling.

        window=1        window=(2, 0)   window=1, token 0 global
        1 1 0 0 0       1 0 0 0 0       1 1 1 1 1
        1 1 1 0 0       1 1 0 0 0       1 1 1 0 0
        0 1 1 1 0       1 1 1 0 0       1 1 1 1 0
        0 0 1 1 1       0 1 1 1 0       1 0 1 1 1
        0 0 0 1 1       0 0 1 1 1       1 0 0 1 1

    A score is `scale * q @ k`, then soft-capped, then plus any bias.

    Args:
        query: The queries, of which there may be fewer than keys, but not more.
        key: The keys. Query head `h` uses key head `h // (heads // kv_heads)`.
        value: The values, which may have a `head_dim` of their own.
        window: The reach `(left, right)`, or `w` for `(w, w)`. None lifts one bound, or both.
        dilation: The step between keys, for all heads or for each.
        is_causal: Hides every key after the query, global ones included.
        segment_ids: Hides every key whose id is not the query's, global keys included.
        key_range: `(start, stop)`, each None or integers that broadcast to `[*batch, queries]`.
            Query `i` sees only the keys `start[i] <= j < stop[i]`, global ones included.
        mask: Hides each pair for which it is False, global tokens included. With fewer queries
            than keys, it needs `query_offset`, as `bias` and `block_mask` do.
        block_mask: A `mask` with one entry for each block of pairs. Time follows the blocks that
            are True. Its heads may also be the key heads.
        block_size: `(queries, keys)` in a block of `block_mask`, or `b` for `(b, b)`. Blocks start
            at the first query and the first key, and the last ones may be short.
        global_mask: True for tokens that every query sees, and that see every token.
        global_qkv: The query, key and value that global queries use instead of the first three.
        max_global_tokens: The most global tokens that an example may have. Where the sequence is
            split between devices, they then exchange only those tokens, and otherwise every key.
        query_offset: The first query's position among the keys. A query takes the masks and ids
            of its position. With a window or `is_causal`, the queries are by default the last.
        token_mask: True for real tokens. No query sees the other tokens, whatever they hold, and
            their outputs and gradients are 0.
        relative_bias: A table, `[heads, left + right + 1]`, indexed by `c + left`. Pairs with a
            global token get none.
        max_distance: With `m`, `relative_bias` is `[heads, 2 * m + 1]` for any window, and indexed
            by `clip(c, -m, m) + m`.
        bias: Added to each pair's score, global tokens included.
        sinks: One more logit in each query's softmax, with no value. It is not scaled or capped.
        scale: The factor on each dot product, by default `head_dim ** -0.5`.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        additional_keys: Further keys that every real query sees, in the same softmax, with no bias.
        additional_values: The values of the additional keys.
        additional_mask: True for the additional keys that are real.
        dropout_rate: The share of probabilities to drop.
        dropout_rng: The key for dropout. Every back end drops the same entries.
        return_lse: Also return each query's log-sum-exp, `[*batch, queries, heads]`.
        axis_name: The mesh axis over which the sequence is split, unless that is an Explicit one.
            Each device fetches only the keys that its windows need from the others. Within a
            `jax.shard_map` over the axis, each device passes its slice.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `[*batch, queries, heads, value_dim]` in `query`'s dtype, or `(out, lse)`.

    Examples:
        >>> position = jnp.arange(5.0).reshape(5, 1, 1)  # [tokens, heads, head_dim]
        >>> flat = jnp.zeros_like(position)  # equal scores give the mean of what is seen
        >>> jax_attn.windowed_attention(flat, flat, position, window=1).ravel().round(1).tolist()
        [0.5, 1.0, 2.0, 3.0, 3.5]
    """
    additional = additional_keys, additional_values, additional_mask
    extras = Extras(token_mask, relative_bias, sinks, *additional, dropout_rng)
    scoring = Scoring(scale, softcap, dropout_rate)
    options = SequenceOptions(
        segment_ids,
        key_range,
        mask,
        bias,
        global_mask,
        global_qkv,
        query_offset,
        block_mask,
        block_size,
        max_global_tokens,
    )
    attention = check_attention((query, key, value), 1, extras, scoring, backend, return_lse)
    pattern = WindowPattern.of(attention.heads, window, dilation, is_causal, max_distance)
    rules = Preconditions(len(attention.batch))
    results = run_windowed(check_windowed(attention, pattern, options, axis_name, rules))
    # A traced offset is what a decoding step has.
    return rules.guard(results, is_portable=backend == "xla", joins_graphs=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Windowed:
    """The checked arguments of one call of windowed attention."""

    attention: Attention
    sequence: SequenceOperands
    pattern: WindowPattern = dataclasses.field(metadata=STATIC)
    query_offset: Array | None = None
    shards: Shards = dataclasses.field(default=Shards(), metadata=STATIC)
    # The mesh axes over which the arrays, which are whole, are to be sliced.
    split: Names = dataclasses.field(default=(), metadata=STATIC)
    max_global_tokens: int | None = dataclasses.field(default=None, metadata=STATIC)


def check_table(call: Attention, pattern: WindowPattern) -> None:
    table = call.by_head.relative_bias
    if (shape := pattern.bias_shape(table is not None)) and table is not None:
        span = "left + right" if pattern.max_distance is None else "2 * max_distance"
        checks.shaped("relative_bias", table, shape, f"[heads, {span} + 1]")


def check_windowed(
    call: Attention,
    pattern: WindowPattern,
    options: SequenceOptions,
    axis_name: Hashable,
    rules: Preconditions,
) -> Windowed:
    """Returns the checked call, and adds to `rules`. Pass the outputs to `rules.guard`."""
    if call.queries != call.keys and call.queries[0] > call.keys[0]:
        raise ValueError(
            f"there must not be more queries than keys, got query {call.query.shape} and key "
            f"{call.key.shape}. For cross-attention use dot_product_attention, or pass the "
            "other sequence as additional_keys."
        )
    check_table(call, pattern)
    sequence, offset = options.checked(call), None
    if options.query_offset is not None:
        offset = check_query_offset(options.query_offset, call, rules)
    elif call.queries != call.keys:
        _refuse_unplaced(call, pattern, options)
    if axis_name is not None:
        _refuse_unsplittable(call, options)
    shards = check_shards(axis_name, call.key, len(call.batch))
    most = check_most_global(options.max_global_tokens)
    if most is not None and sequence.global_mask is not None:
        is_real = True if call.token_mask is None else call.token_mask
        count = (sequence.global_mask & is_real).sum(-1, jnp.int32)
        count = count if shards.axis_name is None else jax.lax.psum(count, shards.axis_name)
        require_few_global(rules, count, most)
    split = split_of(call, sequence, axis_name) if offset is None else ()
    return Windowed(call, sequence, pattern, offset, shards, split, most)


def split_of(call: Attention, sequence: SequenceOperands, axis_name: Hashable = None) -> Names:
    """Returns the mesh axes over which to slice a call that has no offset. XLA gathers the rest."""
    if sequence.mask is not None or sequence.bias is not None or call.queries != call.keys:
        return ()
    return slicing.token_axes(axis_name, len(call.batch), call.query, call.key)


def by_position(call: Attention, pattern: WindowPattern, options: SequenceOptions) -> list[str]:
    """Names the given arguments, beside window and causality, that depend on where queries lie."""
    is_given = {
        "token_mask": call.token_mask is not None,
        "segment_ids": options.segment_ids is not None,
        "global_mask": options.global_mask is not None,
        "relative_bias": call.by_head.relative_bias is not None,
        "dilation": max(pattern.dilations) > 1,
    }
    return [name for name in is_given if is_given[name]]


def _refuse_unplaced(call: Attention, pattern: WindowPattern, options: SequenceOptions) -> None:
    """Raises if fewer queries than keys cannot be taken for the last tokens, as in decoding."""
    counts = f"fewer queries than keys, got {call.queries[0]} and {call.keys[0]}"
    if names := options.given_by_pair:
        raise ValueError(
            f"{names[0]} needs query_offset where there are {counts}. Pass 0 to align the "
            "queries with the first keys, as jax.nn does, or keys - queries to align them with the "
            "last."
        )
    if not pattern.has_bounds and (names := by_position(call, pattern, options)):
        raise ValueError(
            f"{names[0]} needs query_offset where there are {counts}, and neither a window nor "
            "causality says where they lie. For queries from another sequence, use "
            "dot_product_attention, with its mask or key_value_seq_lengths."
        )


def _refuse_unsplittable(call: Attention, options: SequenceOptions) -> None:
    if names := options.given_by_pair:
        raise ValueError(
            f"{names[0]} cannot be used with axis_name, since its columns would span the "
            "devices. Use key_range, segment_ids or relative_bias."
        )
    if options.query_offset is not None or call.queries != call.keys:
        raise ValueError(
            "with axis_name, query and key must be the same slice of the sequence, with no "
            f"query_offset; got query {call.query.shape} and key {call.key.shape}."
        )


@functools.partial(jax.jit, static_argnames="operation")
def run_windowed(call: Windowed, operation: str = OPERATION) -> Results:
    attention, sequence, pattern, shards = call.attention, call.sequence, call.pattern, call.shards
    (queries,), (keys,), axis = attention.queries, attention.keys, len(attention.batch)
    if call.split:
        return _in_slices(call, operation)
    if shards.size == 1:
        offset = keys - queries if call.query_offset is None else call.query_offset
        return attend(operation, attention, pattern, [Anchor(offset, 0, keys)], sequence)

    margin, most = shards.limit(pattern.margin(), keys), call.max_global_tokens
    has_globals, origin = sequence.global_mask is not None, shards.origin(keys)
    if has_globals and most is not None and keys > 0:
        return attend_with_global_tokens(
            operation, attention, pattern, sequence, most, shards, margin
        )
    # Margins that overlap would bring some keys twice.
    gathers = has_globals or sum(margin) > (shards.size - 1) * keys

    def fetch(x: Any) -> Any:
        return shards.gather(x, axis) if gathers else shards.attach(margin, x, axis)

    key, value, real = map(fetch, (attention.key, attention.value, attention.token_mask))
    ids, is_global = map(fetch, (sequence.segment_ids, sequence.global_mask))
    theirs = sequence.global_qkv and (sequence.global_qkv[0], *fetch(sequence.global_qkv[1:]))
    attention = attention.replace(key=key, value=value, token_mask=real)
    sequence = sequence._replace(segment_ids=ids, global_mask=is_global, global_qkv=theirs)
    anchor = Anchor(origin, 0 if gathers else origin - margin.before, shards.whole(keys))
    return attend(operation, attention, pattern, [anchor], sequence)


def _in_slices(call: Windowed, operation: str) -> Results:
    def run(by_token: Any, shared: Attention, shards: Shards) -> tuple[Results, None]:
        own = shared.replace(**by_token[0]), by_token[1]
        return run_windowed(
            Windowed(*own, call.pattern, None, shards, (), call.max_global_tokens), operation
        ), None

    attention = call.attention
    by_token, shared = attention.parted()
    like, batch_rank = (attention.query,) * 2, len(attention.batch)
    return slicing.in_slices(run, call.split, (by_token, call.sequence), shared, like, batch_rank)[
        0
    ]
