"""The `"cpu"` back end: descriptors and custom calls for the handlers in `cpu/handlers.cc`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_attn import _dropout
from jax_attn._backends import extension, results
from jax_attn._backends.operands import (
    AXES,
    LocalData,
    LocalInputs,
    LocalSpec,
    RecurrenceData,
    RecurrenceInputs,
    RecurrenceSpec,
)


def _call(
    target: str,
    operands: Sequence[Array | None],
    result_types: Sequence[ShapeDtypeStruct | None],
    descriptors: dict[str, Any],
) -> list[Array]:
    """A handler has a fixed list of buffers, in which an empty one stands for None."""
    absent = jnp.zeros(0, jnp.float32)
    call = jax.ffi.ffi_call(target, [absent if t is None else t for t in result_types])
    outputs = call(
        *(absent if operand is None else operand for operand in operands),
        **{name: descriptor.attributes() for name, descriptor in descriptors.items()},
    )
    return [out for out, t in zip(outputs, result_types, strict=True) if t is not None]


def _gradient_types(inputs: Sequence[Array | None], dtype: Any = None) -> list[Any]:
    return [None if x is None else ShapeDtypeStruct(x.shape, dtype or x.dtype) for x in inputs]


def _local_descriptors(spec: LocalSpec) -> dict[str, Any]:
    module, scoring = extension.cpu(), spec.scoring
    axes = {f"axis{a}": module.AxisRule(**dataclasses.asdict(spec.axes[a])) for a in range(AXES)}
    score = module.ScoreRule(
        scale=scoring.scale,
        softcap=scoring.softcap or 0.0,
        dropout_threshold=_dropout.threshold(scoring.dropout_rate),
        dropout_gain=1 / (1 - scoring.dropout_rate),
    )
    return {**axes, "score": score}


def _local_operands(inputs: LocalInputs, data: LocalData, spec: LocalSpec) -> list[Array | None]:
    dilations = jnp.asarray(spec.dilations, jnp.int32)
    batch = data.frames.shape[:-2]
    return [*inputs, *data, jnp.broadcast_to(dilations, (*batch, *dilations.shape))]


def local_forward(
    inputs: LocalInputs, data: LocalData, *, spec: LocalSpec, traced: bool
) -> list[Array]:
    return _call(
        "jax_attn_local_forward",
        _local_operands(inputs, data, spec),
        results.local_attention(inputs, spec, traced),
        _local_descriptors(spec),
    )


def local_backward(
    inputs: LocalInputs,
    data: LocalData,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    *,
    spec: LocalSpec,
) -> list[Array]:
    # The kernel adds to its results as it goes, so they are float32 until it is done.
    sums = _call(
        "jax_attn_local_backward",
        [*_local_operands(inputs, data, spec), *saved, *cotangents],
        _gradient_types(inputs, jnp.float32),
        _local_descriptors(spec),
    )
    return [total.astype(x.dtype) for total, x in zip(sums, jax.tree.leaves(inputs), strict=True)]


def _recurrence_descriptors(spec: RecurrenceSpec, traced: bool) -> dict[str, Any]:
    return {"rule": extension.cpu().RecurrenceRule(output_dim=spec.output_dim, traced=traced)}


def self_referential_forward(
    inputs: RecurrenceInputs, data: RecurrenceData, *, spec: RecurrenceSpec, traced: bool
) -> list[Array]:
    return _call(
        "jax_attn_self_referential_forward",
        [*inputs, *data],
        [*results.self_referential_attention(inputs, spec, traced), *([] if traced else [None])],
        _recurrence_descriptors(spec, traced),
    )


def self_referential_backward(
    inputs: RecurrenceInputs,
    data: RecurrenceData,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    *,
    spec: RecurrenceSpec,
) -> list[Array]:
    _, final_state, trace = saved
    return _call(
        "jax_attn_self_referential_backward",
        [*inputs, *data, final_state, trace, *cotangents],
        _gradient_types(inputs),
        _recurrence_descriptors(spec, traced=True),
    )
