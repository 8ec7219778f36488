"""Checks of what every layer is built with and called on."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_attn._core import checks
from jax_attn._core.sharding import split_like
from jax_attn._layers.masked import data_of


def head_width(name: str, features: Any, num_heads: Any) -> int:
    features, num_heads = checks.positive(name, features), checks.positive("num_heads", num_heads)
    if features % num_heads != 0:
        raise ValueError(f"{name} must be a multiple of num_heads={num_heads}, got {features}.")
    return features // num_heads


def check_input(x: Any, token_axes: int) -> Array:
    x = checks.floats("x", data_of(x))
    if x.ndim <= token_axes:
        raise ValueError(
            f"x must have an axis of features and {token_axes} of tokens, got shape {x.shape}."
        )
    return x


def check_sequence(x: Any, in_features: int) -> Array:
    x = check_input(x, token_axes=1)
    if x.shape[-1] != in_features:
        raise ValueError(
            f"x must be [*batch, length, in_features={in_features}], got shape {x.shape}."
        )
    return x


def without_padding(x: Array, real: Array | None) -> Array:
    """Zeroes the padding of `x`, where a NaN would otherwise reach a projection's gradient."""
    return x if real is None else jnp.where(real[..., None], x, 0)


def real_or_all(x: Array, real: Array | None) -> Array:
    """Returns a flag for each token of `x`, split between devices as those are."""
    return split_like(jnp.ones(x.shape[:-1], bool) if real is None else real, x, x.ndim - 1)


def check_rngs(rngs: object) -> nnx.Rngs:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be such as nnx.Rngs(0), got {type(rngs).__name__}.")
    return rngs
