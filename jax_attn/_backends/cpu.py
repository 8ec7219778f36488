"""The `"cpu"` back end: descriptors and custom calls for the handlers in `cpu/handlers.cc`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends import custom_call, extension, results
from jax_attn._backends.custom_call import call, local_descriptors, local_operands, types_like
from jax_attn._backends.operands import (
    LocalData,
    LocalInputs,
    LocalSpec,
    RecurrenceData,
    RecurrenceInputs,
    RecurrenceSpec,
)
from jax_attn._backends.partitioning import Partition


def local_forward(
    partition: Partition, inputs: LocalInputs, data: LocalData, *, spec: LocalSpec, traced: bool
) -> list[Array]:
    return call(
        "cpu",
        custom_call.LOCAL_FORWARD,
        partition,
        local_operands(inputs, data),
        results.local_attention(inputs, spec, traced),
        local_descriptors(extension.cpu(), spec),
    )


def local_backward(
    partition: Partition,
    inputs: LocalInputs,
    data: LocalData,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    *,
    spec: LocalSpec,
) -> list[Array]:
    # The kernel adds to its results as it goes, so they are float32 until it is done.
    sums = call(
        "cpu",
        custom_call.LOCAL_BACKWARD,
        partition,
        [*local_operands(inputs, data), *saved, *cotangents],
        types_like(inputs, jnp.float32),
        local_descriptors(extension.cpu(), spec),
    )
    return [total.astype(x.dtype) for total, x in zip(sums, jax.tree.leaves(inputs), strict=True)]


def _recurrence_descriptors(spec: RecurrenceSpec, traced: bool) -> dict[str, Any]:
    return {"rule": extension.cpu().RecurrenceRule(output_dim=spec.output_dim, traced=traced)}


def self_referential_forward(
    partition: Partition,
    inputs: RecurrenceInputs,
    data: RecurrenceData,
    *,
    spec: RecurrenceSpec,
    traced: bool,
) -> list[Array]:
    return call(
        "cpu",
        custom_call.RECURRENCE_FORWARD,
        partition,
        [*inputs, *data],
        [*results.self_referential_attention(inputs, spec, traced), *([] if traced else [None])],
        _recurrence_descriptors(spec, traced),
    )


def self_referential_backward(
    partition: Partition,
    inputs: RecurrenceInputs,
    data: RecurrenceData,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    *,
    spec: RecurrenceSpec,
) -> list[Array]:
    _, final_state, trace = saved
    return call(
        "cpu",
        custom_call.RECURRENCE_BACKWARD,
        partition,
        [*inputs, *data, final_state, trace, *cotangents],
        types_like(inputs),
        _recurrence_descriptors(spec, traced=True),
    )
