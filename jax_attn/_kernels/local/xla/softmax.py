"""Attention to one set of keys, in a form that merges with attention to another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, UInt32

from jax_attn._core import dropout
from jax_attn._core.loops import map_chunks
from jax_attn._kernels.local.operands import PAIR, MaskBlock
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._kernels.local.xla import isolation


class Queries(NamedTuple):
    vectors: Float[Array, "queries heads head_dim"]
    positions: Int32[Array, " queries"]  # along the last axis
    segments: Int32[Array, " queries"] | None
    codes: UInt32[Array, "queries heads"] | None
    places: Int32[Array, " queries"] | None  # in their array, where there is a dense operand
    ranges: Int32[Array, "queries 2"] | None  # of the keys' places


class Keys(NamedTuple):
    vectors: Float[Array, "keys kv_heads head_dim"]
    values: Float[Array, "keys kv_heads value_dim"]
    is_bad: Bool[Array, "keys kv_heads"]  # held a NaN or an infinity
    real: Bool[Array, " keys"]
    positions: Int32[Array, " keys"] | None  # where causality is not left to a window
    segments: Int32[Array, " keys"] | None
    codes: UInt32[Array, "keys heads"] | None
    places: Int32[Array, " keys"] | None  # in their array, where ranges or dense operands apply


class Dense(NamedTuple):
    mask: Bool[Array, "#heads #query_blocks #key_blocks"] | None = None
    bias: Float[Array, "#heads #queries #keys"] | None = None
    mask_block: MaskBlock = PAIR

    def of(self, queries: Queries, keys: Keys) -> "Dense":
        """Gathers the mask and bias at these tokens' places. Keys without places need no gather."""
        if keys.places is None:
            return self

        def gather(x: Array | None, block: MaskBlock) -> Array | None:
            if x is None:
                return None
            places: Any = ((queries.places, block.queries), (keys.places, block.keys))
            rows, columns = (
                jax.lax.div(at, jnp.int32(size)) if count > 1 else jnp.zeros(1, jnp.int32)
                for (at, size), count in zip(places, x.shape[1:], strict=True)
            )
            return x.at[:, rows[:, None], columns[None]].get(mode="clip")

        return Dense(gather(self.mask, self.mask_block), gather(self.bias, PAIR))

    @property
    def bias_size(self) -> int:
        return 0 if self.bias is None else self.bias.size


class Partial(NamedTuple):
    """Sums of weights and of weighted values, where a weight is `exp(logit - row_max)`.

    `row_max` cancels out of every result, so it carries no gradient. It is marked for a query that
    has met a NaN, whose sums are then finite and mean nothing.
    """

    sums: Float[Array, "queries heads value_dim"]
    total: Float[Array, "queries heads"]
    row_max: Float[Array, "queries heads"]


def take(tokens: Any, indices: Array) -> Any:
    """Gathers tokens. An index out of range gives some other token, which the caller must hide."""
    return jax.tree.map(lambda x: jnp.take(x, indices, axis=0, mode="clip"), tokens)


def _finite(row_max: Array) -> Array:
    """Turns a maximum of -inf into 0, or a query that sees nothing would compute -inf - -inf."""
    return jnp.where(row_max == -jnp.inf, 0, row_max)


def _weights(logits: Array, row_max: Array) -> Array:
    return jnp.exp(logits - _finite(row_max))


def _capped(scores: Array, cap: float) -> Array:
    is_nan = jnp.isnan(scores)
    capped = cap * jnp.tanh(isolation.replace(scores, is_nan, 0.0) / cap)
    return isolation.replace(capped, is_nan, jnp.inf)


def attend(
    queries: Queries,
    keys: Keys,
    scoring: Scoring,
    dense: Dense,
    in_window: Bool[Array, "queries keys"] | bool = True,
    bias: Float[Array, "heads queries keys"] | None = None,
) -> Partial:
    count, heads, _ = queries.vectors.shape
    kv_heads = keys.vectors.shape[1]
    grouped = (queries.vectors * scoring.scale).swapaxes(0, 1)
    grouped = grouped.reshape(kv_heads, -1, grouped.shape[-1])
    logits = isolation.dot_products(grouped, keys.vectors.swapaxes(0, 1), keys.is_bad.T)
    logits = logits.reshape(heads, count, -1)
    if scoring.softcap is not None:
        logits = _capped(logits, scoring.softcap)
    dense = dense.of(queries, keys)
    for term in (bias, dense.bias):
        if term is not None:
            logits += term

    visible = in_window & keys.real[None]
    if keys.places is not None and queries.ranges is not None:
        start, stop = queries.ranges[:, :1], queries.ranges[:, 1:]
        visible &= (start <= keys.places[None]) & (keys.places[None] < stop)
    if keys.positions is not None:
        visible &= keys.positions[None] <= queries.positions[:, None]
    if keys.segments is not None and queries.segments is not None:
        visible &= keys.segments[None] == queries.segments[:, None]
    if dense.mask is not None:
        visible = visible[None] & dense.mask
    logits = jnp.where(visible, isolation.mark(logits), -jnp.inf)

    row_max = jax.lax.stop_gradient(logits).max(-1)
    weights = _weights(logits, row_max[..., None])
    total = weights.sum(-1)
    if keys.codes is not None and queries.codes is not None:
        rate = scoring.dropout_rate
        kept = dropout.is_kept(queries.codes.T[:, :, None], keys.codes.T[:, None, :], rate)
        weights = jnp.where(kept, weights / (1 - rate), 0)
    sums = weights.reshape(kv_heads, -1, weights.shape[-1]) @ keys.values.swapaxes(0, 1)
    return Partial(sums.reshape(heads, count, -1).swapaxes(0, 1), total.T, row_max.T)


def attend_to_all(queries: Queries, keys: Keys, scoring: Scoring, dense: Dense) -> Partial:
    return map_chunks(
        lambda chunk: attend(chunk, keys, scoring, dense),
        queries,
        scores_per_item=queries.vectors.shape[1] * len(keys.vectors),
        shared=keys.vectors.size + keys.values.size + dense.bias_size,
    )


def add_sinks(partial: Partial, sinks: Float[Array, " heads"]) -> Partial:
    logits = isolation.mark(sinks)[None]
    row_max = jax.lax.stop_gradient(logits)
    nothing = jnp.zeros((1, 1, 1), logits.dtype)
    return merge(partial, Partial(nothing, _weights(logits, row_max), row_max))


def merge(a: Partial, b: Partial) -> Partial:
    row_max = jnp.maximum(a.row_max, b.row_max)
    of_a, of_b = _weights(a.row_max, row_max), _weights(b.row_max, row_max)
    return Partial(
        a.sums * of_a[..., None] + b.sums * of_b[..., None],
        a.total * of_a + b.total * of_b,
        row_max,
    )


def merge_into_rows(parts: Partial, rows: Int32[Array, " parts"], count: int) -> Partial:
    """Merges each part into the row that `rows` names, and drops those for rows from `count` on."""

    def by_row(x: Array, empty: float) -> Any:
        return jnp.full_like(x, empty, shape=(count, *x.shape[1:])).at[rows]

    own_max = jnp.where((rows < count)[:, None], parts.row_max, -jnp.inf)
    row_max = by_row(own_max, -jnp.inf).max(own_max, mode="drop")
    weights = _weights(own_max, take(row_max, rows))
    terms = parts.sums * weights[..., None], parts.total * weights
    sums, total = (by_row(x, 0).add(x, mode="drop") for x in terms)
    return Partial(sums, total, row_max)


def normalize(partial: Partial, real: Bool[Array, " queries"]) -> tuple[Array, Array]:
    """Returns the output and its log-sum-exp, which are 0 and -inf where a query sees nothing."""
    sees = real[:, None] & (partial.total != 0)
    total = jnp.where(sees, partial.total, 1)
    is_spoiled = isolation.is_marked(partial.row_max)
    out = isolation.with_finite_gradient(partial.sums) / total[..., None]
    lse = partial.row_max + jnp.log(total)
    return (
        jnp.where(sees[..., None], isolation.spoil(out, is_spoiled[..., None]), 0),
        jnp.where(sees, isolation.spoil(lse, is_spoiled), -jnp.inf),
    )
