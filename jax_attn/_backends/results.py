"""The shapes and dtypes that each kernel gives, on every back end."""

from typing import Any

import jax
from jax import ShapeDtypeStruct

from jax_attn._backends.operands import (
    RATES,
    LocalInputs,
    LocalSpec,
    RecurrenceInputs,
    RecurrenceSpec,
    sum_dtype,
)


def local_attention(inputs: LocalInputs, spec: LocalSpec, traced: bool) -> list[ShapeDtypeStruct]:
    """The output and its log-sum-exp, which are all that the backward pass needs."""
    query = inputs.query
    return [
        ShapeDtypeStruct((*query.shape[:-1], inputs.value.shape[-1]), query.dtype),
        ShapeDtypeStruct(query.shape[:-1], sum_dtype(query.dtype)),
    ]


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
