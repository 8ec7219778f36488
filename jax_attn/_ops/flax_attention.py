"""Windowed attention within Flax's own attention modules."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core import checks, dropout
from jax_attn._core.keywords import refuse_foreign, refuse_rest, take
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._ops.attention import Attention, Extras, check_attention, check_rng
from jax_attn._ops.dot_product import run_from_start
from jax_attn._ops.misuse import not_for_flax
from jax_attn._ops.patterns import Window, WindowPattern, check_reaches
from jax_attn._ops.sequences import SequenceOptions, check_most_global
from jax_attn._ops.windowed import (
    Windowed,
    by_position,
    check_table,
    check_windowed,
    run_windowed,
    windowed_attention,
)

_FROM_FLAX = ("mask", "dropout_rate", "dropout_rng")
_PRECISIONS = {
    jax.lax.Precision.DEFAULT: "default",
    jax.lax.Precision.HIGH: "high",
    jax.lax.Precision.HIGHEST: "highest",
}


@not_for_flax
def attention_fn(window: Window = None, **options: Any) -> Callable[..., Array]:
    """Returns an `attention_fn` that runs windowed attention in Flax's NNX and Linen modules.

    The function honours Flax's mask, dropout, dtype and precision. It refuses `sow_weights` and
    custom einsums, since the weights are never stored. With `decode=True`, the window lies around
    the newest token in Flax's cache, and it is an error for a mask to hide that token while it
    shows others. Any other call with fewer queries than keys needs `query_offset`.

    Args:
        window: As in `windowed_attention`. With None, keys may come from another sequence.
        **options: Other options of `windowed_attention`, such as `is_causal` or `backend`.

    Examples:
        >>> local = jax_attn.attention_fn(window=16)
        >>> layer = nnx.MultiHeadAttention(4, 64, attention_fn=local, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 100, 64)), decode=False).shape
        (2, 100, 64)
    """
    for name in options.keys() & {*_FROM_FLAX, "return_lse"}:
        remedy = "Give it to Flax's module." if name in _FROM_FLAX else "Flax takes one array."
        raise TypeError(f"attention_fn takes no {name}. {remedy}")
    refuse_foreign("attention_fn", options, inspect.signature(windowed_attention).parameters)
    window = check_reaches("window", window)
    backend, axis_name = options.pop("backend", None), options.pop("axis_name", None)
    extras, scoring = Extras(**take(options, Extras)), Scoring(**take(options, Scoring))
    sequence = SequenceOptions(**take(options, SequenceOptions))
    geometry = take(options, WindowPattern.of)
    refuse_rest("attention_fn", options)

    # Linen passes only what the signature names, and would drop the rest in silence.
    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        is_causal: bool = False,
        force_fp32_for_softmax: bool = False,  # the kernels always do
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> Array:
        if module is not None:
            raise ValueError(
                "sow_weights cannot be used with jax_attn.attention_fn, which never stores the "
                "weights. jax_attn.plot.attention_weights finds those of a jax_attn layer."
            )
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError(
                "qk_attn_weights_einsum and attn_weights_value_einsum cannot be used with "
                "jax_attn.attention_fn, whose products are fused."
            )
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
        if bias is not None and sequence.bias is not None:
            raise ValueError("bias was given both to attention_fn and to its function.")
        rate, rng = (0.0, None) if deterministic else (dropout_rate, dropout_rng)
        qkv = [jnp.asarray(x, dtype) for x in (query, key, value)]
        dropping = extras._replace(dropout_rng=rng), dataclasses.replace(scoring, dropout_rate=rate)
        call = check_attention(qkv, 1, *dropping, backend)
        shared = check_rng(rng, call.scoring.dropout_rate) if broadcast_dropout else None
        if shared is not None and call.dropout_seeds is not None:
            seeds = dropout.head_seeds(shared, (), 1)
            call = call.replace(dropout_seeds=jnp.broadcast_to(seeds, call.dropout_seeds.shape))
        pattern = WindowPattern.of(call.heads, window, **geometry)
        if checks.flag("is_causal", is_causal):
            pattern = dataclasses.replace(pattern, is_causal=True)
        given = sequence._replace(
            mask=None if mask is None else jnp.asarray(mask, bool),  # Flax's masks are floats
            bias=sequence.bias if bias is None else bias,
        )
        may_decode = mask is not None and jnp.result_type(mask) == jnp.float32  # as Flax's step has
        with _at_precision(precision):
            return _attend(call, pattern, given, axis_name, may_decode)

    return attend


def _at_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    both = precision if isinstance(precision, tuple) else (precision,)
    try:
        asked = set(map(jax.lax.Precision, both))
    except ValueError:
        raise ValueError(
            f"precision must be None, a jax.lax.Precision or a pair of them, got {precision!r}."
        ) from None
    return jax.default_matmul_precision([n for p, n in _PRECISIONS.items() if p in asked][-1])


def _attend(
    call: Attention,
    pattern: WindowPattern,
    options: SequenceOptions,
    axis_name: Hashable,
    may_decode: bool,
) -> Any:
    is_placed = options.query_offset is not None
    if (
        not (is_placed or pattern.has_bounds or by_position(call, pattern, options))
        and axis_name is None
    ):
        check_table(call, pattern)
        check_most_global(options.max_global_tokens)
        return run_from_start(Windowed(call, options.checked(call), pattern))
    rules = Preconditions(len(call.batch))
    if call.queries != call.keys and not is_placed:
        mask = SequenceOptions(mask=options.mask).checked(call).mask if may_decode else None
        place = _last_shown(mask, call)
        _require_newest(rules, place, mask, call)
        options = options._replace(query_offset=place)
    out = run_windowed(check_windowed(call, pattern, options, axis_name, rules))
    return rules.guard(out, is_portable=call.backend == "xla", joins_graphs=True)


def _last_shown(mask: Array | None, call: Attention) -> Array:
    if mask is None or call.queries != (1,) or mask.shape[-1:] != call.keys:
        raise ValueError(
            "a pattern such as a window needs as many queries as keys, or Flax's decode=True; got "
            f"query {call.query.shape} and key {call.key.shape}. Give attention_fn a query_offset, "
            "or for cross-attention use attention_fn() alone."
        )
    at = jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1)
    return jnp.broadcast_to(jnp.where(mask, at, 0).max((-3, -2, -1)), call.batch)


def _require_newest(rules: Preconditions, place: Array, mask: Any, call: Attention) -> None:
    """Requires zeros in the slot after `place`, since Flax does not pass its cache's index."""
    after = jnp.expand_dims(place + 1, (-3, -2, -1))
    is_empty = (
        (jnp.take_along_axis(x, after, -3, mode="fill", fill_value=0) == 0).all((-3, -2, -1))
        for x in (call.key, call.value)
    )
    rule = (
        "attention_fn cannot tell where its one query lies: the last key that the mask shows is "
        "{}, and there are more. When decoding, let the mask show the token itself. Otherwise "
        "give attention_fn a query_offset."
    )
    # A query that sees nothing gives 0 wherever it lies.
    rules.require((next(is_empty) & next(is_empty)) | ~mask.any((-3, -2, -1)), rule, place)
