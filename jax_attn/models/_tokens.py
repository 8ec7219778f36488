"""Checks of what a tokenizer gives.

Values are checked where they are known. Under `jit` an example with a bad one gets NaN instead.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._ops import checks
from jax_attn.models._configs import LongformerConfig

_LAYOUT = "input_ids.shape"


@dataclasses.dataclass
class Tokens:
    ids: Array
    type_ids: Array | None = None
    is_real: Array | None = None
    is_global: Array | None = None
    is_faulty: Array | None = None  # for each example, with an axis of one token

    def require(self, holds: Any, rule: str, values: Any) -> None:
        """`holds` and `values` have an axis of tokens, which may have length 1."""
        if isinstance(holds, jax.core.Tracer):
            faulty = ~holds.all(-1, keepdims=True)
            self.is_faulty = faulty if self.is_faulty is None else self.is_faulty | faulty
        elif not np.all(holds):
            raise ValueError(rule.format(np.asarray(values)[~np.asarray(holds)][0]))


def _indices(tokens: Tokens, name: str, value: Any, count: int) -> Array:
    ids = checks.shaped(name, checks.integers(name, value), tokens.ids.shape, _LAYOUT)
    wide = checks.positions(name, ids) if isinstance(ids, Array) else ids
    tokens.require((wide >= 0) & (wide < count), f"{name} must be 0 to {count - 1}, got {{}}.", ids)
    return jnp.asarray(wide, jnp.int32)


def _flags(tokens: Tokens, name: str, value: Any) -> Array | None:
    if value is None:
        return None
    flags = checks.shaped(name, checks.as_array(name, value), tokens.ids.shape, _LAYOUT)
    if flags.dtype != bool:
        rule = f"{name} must hold 0 and 1, got {{}}. Global tokens are global_attention_mask's 1s."
        tokens.require((flags == 0) | (flags == 1), rule, flags)
    return jnp.asarray(flags != 0)


def check_tokens(
    config: LongformerConfig,
    input_ids: Any,
    attention_mask: Any,
    global_attention_mask: Any,
    token_type_ids: Any,
) -> Tokens:
    tokens = Tokens(checks.integers("input_ids", input_ids))
    if tokens.ids.ndim == 0:
        raise ValueError("input_ids must be [*batch, length], got a scalar.")
    length = tokens.ids.shape[-1]
    if isinstance(length, int) and length > config.max_length:
        raise ValueError(
            f"input_ids has {length} tokens, and the model has position embeddings for "
            f"max_length={config.max_length} (max_position_embeddings less the reserved ones). "
            "Truncate the text, or make a longer model with from_roberta."
        )
    tokens.ids = _indices(tokens, "input_ids", tokens.ids, config.vocab_size)
    if token_type_ids is not None:
        tokens.type_ids = _indices(tokens, "token_type_ids", token_type_ids, config.type_vocab_size)
    tokens.is_real = _flags(tokens, "attention_mask", attention_mask)
    tokens.is_global = _flags(tokens, "global_attention_mask", global_attention_mask)
    return tokens
