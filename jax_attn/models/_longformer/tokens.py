"""Checks of what a tokenizer gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn.models._longformer.config import LongformerConfig

_AXES = "input_ids.shape"


class Tokens(NamedTuple):
    ids: Array  # padding has the pad token's
    type_ids: Array | None
    is_real: Array | None
    is_global: Array | None
    rules: Preconditions  # with which the model guards its result

    def first(self) -> Array:
        """True for each example's first real token."""
        is_real = jnp.ones_like(self.ids, bool) if self.is_real is None else self.is_real
        return is_real & (jnp.cumsum(is_real, -1, jnp.int32) == 1)


def _indices(
    rules: Preconditions, name: str, ids: Any, count: int, is_real: Any, padding: int
) -> Array:
    ids = checks.widened(ids)
    xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in (ids, is_real)) else np
    is_valid = (ids >= 0) & (ids < count)
    holds = is_valid if is_real is None else is_valid | ~is_real
    rules.require(holds, f"{name} must be 0 to {count - 1}, got {{}}.", ids)
    is_used = is_valid if is_real is None else is_valid & is_real
    return jnp.asarray(xp.where(is_used, ids.astype(np.int32), padding), jnp.int32)


def _flags(rules: Preconditions, name: str, value: Any, shape: Shape) -> Any:
    if value is None:
        return None
    flags = checks.shaped(name, checks.as_array(name, value), shape, _AXES)
    if flags.dtype == bool:
        return flags
    field = "{:g}" if jnp.issubdtype(flags.dtype, jnp.floating) else "{}"
    rule = f"{name} must hold 0 and 1, got {field}. Global tokens are global_attention_mask's 1s."
    rules.require((flags == 0) | (flags == 1), rule, flags)
    return flags != 0


def _check_length(rules: Preconditions, ids: Any, most: int) -> None:
    length = ids.shape[-1]
    if not isinstance(length, int):  # within `batched`, or in an export
        length = jnp.full(ids.shape[:-1], jnp.asarray(length))
    rule = (
        f"input_ids has {{}} tokens, and the model has position embeddings for max_length={most} "
        "(max_position_embeddings less the reserved ones). Truncate the text, or make a longer "
        "model with from_roberta."
    )
    rules.require(length <= most, rule, length)


def check_tokens(
    config: LongformerConfig,
    input_ids: Any,
    attention_mask: Any,
    global_attention_mask: Any,
    token_type_ids: Any,
) -> Tokens:
    ids = checks.integers("input_ids", input_ids)
    if ids.ndim == 0:
        raise ValueError("input_ids must be [*batch, length], got a scalar.")
    rules = Preconditions(ids.ndim - 1)
    _check_length(rules, ids, config.max_length)
    is_real = _flags(rules, "attention_mask", attention_mask, ids.shape)
    is_global = _flags(rules, "global_attention_mask", global_attention_mask, ids.shape)
    types = None
    if token_type_ids is not None:
        name = "token_type_ids"
        types = checks.shaped(name, checks.integers(name, token_type_ids), ids.shape, _AXES)
        types = _indices(rules, name, types, config.type_vocab_size, is_real, 0)
    ids = _indices(rules, "input_ids", ids, config.vocab_size, is_real, config.pad_token_id)
    is_real, is_global = jax.tree.map(jnp.asarray, (is_real, is_global))
    return Tokens(ids, types, is_real, is_global, rules)
