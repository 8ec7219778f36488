"""The shapes and dtypes that each kernel gives, on every back end."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_attn._backends.operands import (
    RATES,
    LocalInputs,
    LocalSpec,
    RecurrenceInputs,
    RecurrenceSpec,
    sum_dtype,
)
from jax_attn._backends.sharding import stack


def local_attention(inputs: LocalInputs, spec: LocalSpec, traced: bool) -> list[ShapeDtypeStruct]:
    """`LocalResults` of `common/local_attention.h`. Only a backward pass in 16 bits needs all."""
    query = inputs.query
    out = ShapeDtypeStruct((*query.shape[:-1], inputs.value.shape[-1]), query.dtype)
    normalizers = ShapeDtypeStruct((*query.shape[:-1], 2), sum_dtype(query.dtype))
    return [out, normalizers, *([out] if traced and query.dtype.itemsize == 2 else [])]


def log_sum_exp(normalizers: Array) -> Array:
    top, total = normalizers[..., 0], normalizers[..., 1]
    return jnp.where(total == 0, -jnp.inf, top + jnp.log(jnp.where(total == 0, 1, total)))


def normalizers_from(lse: Array) -> Array:
    """The top takes the whole derivative, which then suits any kernel's choice of it."""
    sees = lse != -jnp.inf
    return stack([jnp.where(sees, lse, 0), sees.astype(lse.dtype)], -1)


def self_referential_attention(
    inputs: RecurrenceInputs, spec: RecurrenceSpec, traced: bool
) -> list[ShapeDtypeStruct]:
    """`y`, the last matrix and, if `traced`, the trace of `common/self_referential.h`."""
    *batch, length, heads, dim = inputs.x.shape
    weights = inputs.weights
    trace = (*batch, heads, length, 2 * dim + weights.shape[-1] + RATES)
    return [
        ShapeDtypeStruct((*batch, length, heads, spec.output_dim), inputs.x.dtype),
        ShapeDtypeStruct(weights.shape, weights.dtype),
        *([ShapeDtypeStruct(trace, weights.dtype)] if traced else []),
    ]


def gradients(inputs: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(inputs)]
