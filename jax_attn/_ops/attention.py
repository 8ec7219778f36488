"""The arguments that all attentions share, and `attend`, their one way to the kernel.

An operation, a layer or a cache puts its arguments into groups: a pattern, a `Scoring`, `Extras`
and, on a sequence, `SequenceOptions`. Whatever lies between there and `attend` passes groups on.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._core import checks, dropout
from jax_attn._core.checks import UNBOUNDED, Shape
from jax_attn._core.dtypes import sum_dtype
from jax_attn._dispatch import selection
from jax_attn._dispatch.calls import STATIC
from jax_attn._dispatch.differentiation import make_call, run_kernel
from jax_attn._kernels import LOCAL
from jax_attn._kernels.local.operands import (
    PAIR,
    Anchor,
    LocalData,
    LocalInputs,
    LocalSpec,
    MaskBlock,
)
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._ops.grid import Grid
from jax_attn._ops.patterns import NeighborhoodPattern, WindowPattern

# The output, or with `return_lse` that and the log-sum-exp.
Results = Array | tuple[Array, Array]

_TOKEN_MASK_REMEDY = (
    "Pass `token_mask=mask != 0` for 0/1 flags, or `mask == 0` for an additive mask. For "
    "Longformer's 0/1/2, also pass `global_mask=mask == 2` to windowed_attention."
)


class Extras(NamedTuple):
    """The arrays that any attention may take beside queries, keys and values, not yet checked."""

    token_mask: ArrayLike | None = None
    relative_bias: ArrayLike | None = None
    sinks: ArrayLike | None = None
    additional_keys: ArrayLike | None = None
    additional_values: ArrayLike | None = None
    additional_mask: ArrayLike | None = None
    dropout_rng: Array | None = None


class ByHead(NamedTuple):
    """The parameters that all examples share. Each starts with an axis of heads."""

    relative_bias: Array | None = None
    sinks: Array | None = None


class Additional(NamedTuple):
    """The additional keys, which every real query sees, with their values and mask."""

    keys: Array | None = None
    values: Array | None = None
    mask: Array | None = None

    @property
    def flags(self) -> Array:
        """The mask, or one that shows every key."""
        assert self.keys is not None
        return jnp.ones(self.keys.shape[:-2], bool) if self.mask is None else self.mask


class SequenceOperands(NamedTuple):
    """The arrays of `SequenceOptions`, checked. Ranges, mask and bias have their full rank."""

    segment_ids: Array | None = None
    global_mask: Array | None = None
    global_qkv: tuple[Array, ...] | None = None
    key_range: Array | None = None  # `[*batch, queries, 2]`
    mask: Array | None = None
    mask_block: MaskBlock = PAIR
    bias: Array | None = None


class Homes(NamedTuple):
    """The positions of tokens that have been moved, from which dropout draws their bits."""

    queries: Array | None = None
    keys: Array | None = None


class Past(NamedTuple):
    """The cached keys and values of the tokens before a decoding step."""

    keys: Array | None = None
    values: Array | None = None
    prefix: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    """The checked arguments that all attentions share, still in the caller's shapes."""

    query: Array
    key: Array
    value: Array
    token_mask: Array | None
    by_head: ByHead
    additional: Additional
    dropout_seeds: Array | None
    token_axes: int = dataclasses.field(metadata=STATIC)
    scoring: Scoring = dataclasses.field(metadata=STATIC)
    return_lse: bool = dataclasses.field(metadata=STATIC)
    backend: str | None = dataclasses.field(metadata=STATIC)

    replace = dataclasses.replace

    @property
    def batch(self) -> Shape:
        return self.query.shape[: -2 - self.token_axes]

    @property
    def queries(self) -> Shape:
        return self.query.shape[-2 - self.token_axes : -2]

    @property
    def keys(self) -> Shape:
        return self.key.shape[-2 - self.token_axes : -2]

    @property
    def heads(self) -> int:
        return self.query.shape[-2]

    def parted(self) -> tuple[dict[str, Any], "Attention"]:
        """Returns the arrays that have token axes, by name, and the call without them."""
        by_token = {name: getattr(self, name) for name in ("query", "key", "value", "token_mask")}
        absent: Any = dict.fromkeys(by_token)
        return by_token, self.replace(**absent)


def _check_qkv(qkv: Sequence[ArrayLike], token_axes: int) -> tuple[Array, Array, Array]:
    query = checks.floats("query", qkv[0])
    key = checks.floats_like("key", qkv[1], query)
    value = checks.floats_like("value", qkv[2], query)
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    rank = token_axes + 2
    if query.ndim < rank or not query.ndim == key.ndim == value.ndim:
        raise ValueError(
            "query, key and value must each be [*batch, *tokens, heads, head_dim] with "
            f"{token_axes} token {'axis' if token_axes == 1 else 'axes'}, got {shapes}."
        )
    if query.shape[:-rank] != key.shape[:-rank]:
        raise ValueError(f"query and key must have the same batch axes, got {shapes}.")
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(f"key and value may differ only in head_dim, got {shapes}.")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"query and key must have the same head_dim, got {shapes}.")
    if 0 in (*query.shape[-2:], *value.shape[-2:]):
        raise ValueError(f"heads and head_dim must be at least 1, got {shapes}.")
    if query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(
            f"query's heads must be a multiple of key's, got {shapes}. "
            "Arrays are [*batch, *tokens, heads, head_dim], with heads after tokens."
        )
    tokens = (*query.shape[-rank:-2], *key.shape[-rank:-2])
    if any(isinstance(size, int) and size >= UNBOUNDED for size in tokens):
        raise ValueError(f"each token axis must be shorter than {UNBOUNDED}, got {shapes}.")
    return query, key, value


def _check_additional(given: Extras, key: Array, value: Array, batch: Shape) -> Additional:
    keys, values, mask = given.additional_keys, given.additional_values, given.additional_mask
    if keys is None and values is None:
        if mask is not None:
            raise ValueError("additional_mask needs additional_keys and additional_values.")
        return Additional()
    if keys is None or values is None:
        raise ValueError("additional_keys and additional_values must be given together.")
    keys = checks.floats_like("additional_keys", keys, key)
    values = checks.floats_like("additional_values", values, key)
    tokens = (*batch, keys.shape[-3] if keys.ndim >= 3 else 1)
    axes_text = "[*batch, m, kv_heads, head_dim]"
    return Additional(
        checks.shaped("additional_keys", keys, (*tokens, *key.shape[-2:]), axes_text),
        checks.shaped("additional_values", values, (*tokens, *value.shape[-2:]), axes_text),
        checks.mask("additional_mask", mask, tokens, "[*batch, m]"),
    )


def check_rng(rng: Any, rate: float) -> Array | None:
    if rng is None:
        if rate > 0:
            raise ValueError(
                f"dropout_rate={rate} needs dropout_rng. Pass a jax.random.key, or "
                "dropout_rate=0.0 to turn dropout off."
            )
        return None
    rng = checks.key("dropout_rng", rng)
    return rng if rate > 0 else None


def check_attention(
    qkv: Sequence[ArrayLike],
    token_axes: int,
    extras: Extras,
    scoring: Scoring,
    backend: str | None,
    return_lse: bool = False,
) -> Attention:
    """Checks the shared arguments. Each operation checks its query count and bias table's shape."""
    selection.check_name(backend)
    query, key, value = _check_qkv(qkv, token_axes)
    scoring = scoring.checked(query.shape[-1])
    batch, heads = query.shape[: -2 - token_axes], query.shape[-2]
    bias, sinks = extras.relative_bias, extras.sinks
    if sinks is not None:
        sinks = checks.shaped("sinks", checks.floats("sinks", sinks), (heads,), "[heads]")
    rng = check_rng(extras.dropout_rng, scoring.dropout_rate)
    return Attention(
        query,
        key,
        value,
        check_token_mask(extras.token_mask, key.shape[:-2]),
        ByHead(None if bias is None else checks.floats("relative_bias", bias), sinks),
        _check_additional(extras, key, value, batch),
        None if rng is None else dropout.head_seeds(rng, batch, heads),
        token_axes,
        scoring,
        checks.flag("return_lse", return_lse),
        backend,
    )


def check_token_mask(token_mask: Any, shape: Shape) -> Array | None:
    return checks.mask("token_mask", token_mask, shape, "[*batch, *tokens]", _TOKEN_MASK_REMEDY)


def attend(
    operation: str,
    call: Attention,
    pattern: WindowPattern | NeighborhoodPattern,
    anchors: Sequence[Anchor],
    sequence: SequenceOperands = SequenceOperands(),  # noqa: B008
    past: Past = Past(),  # noqa: B008
    *,
    homes: Homes = Homes(),  # noqa: B008
) -> Results:
    """Puts a call on a grid of three axes, and runs the kernel.

    `anchors` has one entry for each token axis, whose fields are scalars or `[*batch]`.
    """
    grid = Grid(len(call.batch), call.queries, call.keys)

    def widened(x: Any) -> Any:
        return None if x is None else x.astype(sum_dtype(call.query.dtype))

    homes = Homes() if call.dropout_seeds is None else homes
    global_query, global_key, global_value = sequence.global_qkv or (None, None, None)
    inputs = LocalInputs(
        query=grid.widen(call.query),
        key=grid.widen(call.key),
        value=grid.widen(call.value),
        global_query=grid.widen(global_query),
        global_key=grid.widen(global_key),
        global_value=grid.widen(global_value),
        additional_keys=call.additional.keys,
        additional_values=call.additional.values,
        bias=grid.over_batch(grid.widen(widened(call.by_head.relative_bias), at=1), 4),
        sinks=grid.over_batch(widened(call.by_head.sinks), 1),
        dense_bias=grid.widen_pairs(widened(sequence.bias)),
        cached_key=past.keys,
        cached_value=past.values,
    )
    geometry, dilations = grid.geometry(pattern, call.heads)
    spec = LocalSpec(
        geometry.axes, geometry.dilations, call.scoring, past.prefix, sequence.mask_block
    )
    data = LocalData(
        anchors=grid.anchors(anchors),
        token_mask=grid.widen(call.token_mask),
        segment_ids=grid.widen(sequence.segment_ids),
        global_mask=grid.widen(sequence.global_mask),
        additional_mask=call.additional.mask,
        dropout_seeds=call.dropout_seeds,
        dilations=dilations,
        dense_mask=grid.widen_pairs(sequence.mask),
        key_ranges=grid.widen(sequence.key_range),
        query_homes=grid.widen(homes.queries),
        key_homes=grid.widen(homes.keys),
    )
    results = run_kernel(make_call(LOCAL, inputs, data, spec, operation, call.backend))
    out, lse = map(grid.narrow, results)
    return (out, lse) if call.return_lse else out
