"""`jax.nn.dot_product_attention`, on the fused kernels."""

import dataclasses
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_attn._core import checks
from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.keywords import names_our_keywords
from jax_attn._dispatch.calls import BackendName
from jax_attn._kernels.local.operands import Anchor
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._ops.attention import (
    Attention,
    Extras,
    Results,
    SequenceOperands,
    attend,
    check_attention,
)
from jax_attn._ops.misuse import not_for_flax
from jax_attn._ops.patterns import WindowPattern, check_reaches
from jax_attn._ops.sequences import KeyRange, SequenceOptions, check_key_range
from jax_attn._ops.windowed import Windowed, run_windowed, split_of

_OPERATION = "dot_product_attention"


class _Keywords(TypedDict, total=False):
    scale: float | Array | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    key_range: KeyRange | None
    implementation: Literal["xla", "cudnn"] | None
    backend: BackendName | None


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@not_for_flax
@names_our_keywords
def dot_product_attention(
    query: Float[ArrayLike, "*batch queries heads head_dim"],
    key: Float[ArrayLike, "*batch keys kv_heads head_dim"],
    value: Float[ArrayLike, "*batch keys kv_heads value_dim"],
    bias: Float[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    mask: Bool[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    key_value_seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    key_range: KeyRange | None = None,
    backend: BackendName | None = None,
) -> Results:
    """Full attention with the interface of `jax.nn.dot_product_attention`, in linear memory.

    It differs from JAX's function in two ways. A query that sees nothing gives 0, with a residual
    of -inf. And gradients flow through the residual, as `merge_attentions` needs.

    Args:
        query: The queries, which may be more or fewer than the keys. Query `i` lies at key `i`.
        key: The keys. Query head `h` uses key head `h // (heads // kv_heads)`.
        value: The values, which may have a `head_dim` of their own.
        bias: Added to the scaled scores.
        mask: Hides each pair for which it is False.
        scale: The factor on each dot product, by default `head_dim ** -0.5`.
        is_causal: Hides every key after the query.
        query_seq_lengths: How many queries each example has. Later queries give 0.
        key_value_seq_lengths: How many keys each example has. Later keys are hidden.
        local_window_size: `w` for `(w, w)`, or how many keys a query sees on its left and right.
        implementation: `"xla"` means `backend="xla"`. `"cudnn"` asks for a fused kernel, and gets
            ours for the device, as None does. cuDNN itself is never called.
        return_residual: Also return each query's log-sum-exp, `[*batch, queries, heads]`. As in
            `jax.nn` it has `query`'s dtype.
        key_range: `(start, stop)`, each None or integers that broadcast to `[*batch, queries]`.
            Query `i` sees only the keys `start[i] <= j < stop[i]`, and time follows their number.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `[*batch, queries, heads, value_dim]` in `query`'s dtype, or `(out, residual)`.

    Examples:
        >>> q, kv = jnp.ones((2, 100, 4, 64)), jnp.ones((2, 30, 4, 64))
        >>> jax_attn.dot_product_attention(q, kv, kv).shape
        (2, 100, 4, 64)
    """
    query = checks.floats("query", query)
    if isinstance(scale, jax.core.Tracer):
        factor = checks.shaped("scale", checks.floats("scale", scale), (), "[]")
        wide = sum_dtype(query.dtype)
        query, scale = (query.astype(wide) * factor.astype(wide)).astype(query.dtype), 1.0
    window = check_reaches("local_window_size", local_window_size)
    return_lse = checks.flag("return_residual", return_residual)
    backend = _backend_for(implementation, backend)
    call = check_attention((query, key, value), 1, Extras(), Scoring(scale), backend, return_lse)
    options = SequenceOptions(
        key_range=_up_to(_stops(query_seq_lengths, key_value_seq_lengths, call), key_range, call),
        mask=_without_batch(mask, query),
        bias=_without_batch(bias, query),
    )
    pattern = WindowPattern.of(call.heads, window, is_causal=is_causal)
    results = run_from_start(Windowed(call, options.checked(call), pattern))
    return (results[0], results[1].astype(query.dtype)) if return_lse else results


def _backend_for(implementation: object, backend: BackendName | None) -> BackendName | None:
    if implementation is None:
        return backend
    if implementation not in ("xla", "cudnn"):
        raise ValueError(
            f"implementation must be 'xla', 'cudnn' or None, as in jax.nn; got {implementation!r}. "
            "To name one of our back ends, use backend."
        )
    if backend is not None and (backend == "xla") != (implementation == "xla"):
        raise ValueError(
            f"implementation={implementation!r} and backend={backend!r} ask for different kernels. "
            "Give one of the two."
        )
    return "xla" if implementation == "xla" else backend


def _without_batch(dense: Any, query: Array) -> Any:
    """Drops a mask's or bias's batch axis of 1, which `jax.nn` allows with an unbatched query."""
    shape: Any = getattr(dense, "shape", ())
    return dense[0] if query.ndim == 3 and len(shape) == 4 and shape[0] == 1 else dense


def _stops(query_lengths: Any, key_lengths: Any, call: Attention) -> Array | None:
    """Returns the index at which each query's visible keys end, as `[*batch, queries]`."""

    def checked(name: str, lengths: Any) -> Array:
        lengths = checks.positions(name, lengths)
        lengths = lengths[0] if not call.batch and lengths.shape == (1,) else lengths
        return checks.shaped(name, lengths, call.batch, "[*batch]")[..., None]

    stops = None if key_lengths is None else checked("key_value_seq_lengths", key_lengths)
    if query_lengths is None:
        return stops
    at = jnp.expand_dims(jnp.arange(call.queries[0], dtype=jnp.int32), range(len(call.batch)))
    is_real = at < checked("query_seq_lengths", query_lengths)
    return jnp.where(is_real, checks.UNBOUNDED if stops is None else stops, 0)


def _up_to(stops: Array | None, key_range: KeyRange | None, call: Attention) -> KeyRange:
    ranges = check_key_range(key_range, call)
    if ranges is None:
        return None, stops
    return ranges[..., 0], ranges[..., 1] if stops is None else jnp.minimum(ranges[..., 1], stops)


@jax.jit
def run_from_start(given: Windowed) -> Results:
    """Attends from any number of queries, of which the first lies at the first key.

    The call must have no operand with an entry for each key, since a query may lie past the last.
    """
    call, sequence = given.attention, given.sequence
    (queries,), (keys,) = call.queries, call.keys
    if split := split_of(call, sequence):
        return run_windowed(dataclasses.replace(given, split=split), _OPERATION)
    if queries == keys or (isinstance(queries, int) and isinstance(keys, int)):
        extent = keys if queries == keys else max(queries, keys)
    else:
        # Neither symbolic size is known to be the larger, and `batched` pads the keys.
        extent, ranges = queries + keys, sequence.key_range
        if ranges is None:
            ranges = check_key_range((None, checks.UNBOUNDED), call)
        sequence = sequence._replace(key_range=jnp.minimum(ranges, jnp.asarray(keys, jnp.int32)))
    if keys == 0:  # the kernels need one, so they get one that no query sees
        one_more = [(0, 0)] * len(call.batch) + [(0, 1), (0, 0), (0, 0)]
        call = call.replace(key=jnp.pad(call.key, one_more), value=jnp.pad(call.value, one_more))
        sequence = SequenceOperands(key_range=check_key_range((0, 0), call))
    return attend(_OPERATION, call, given.pattern, [Anchor(0, 0, extent)], sequence)
