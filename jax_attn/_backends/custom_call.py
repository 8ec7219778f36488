"""What the native back ends share: a handler's buffers and descriptors."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_attn import _dropout
from jax_attn._backends.operands import AXES, LocalData, LocalInputs, LocalSpec


def call(
    target: str,
    operands: Sequence[Array | None],
    result_types: Sequence[ShapeDtypeStruct | None],
    descriptors: dict[str, Any],
) -> list[Array]:
    """A handler has a fixed list of buffers, in which an empty one stands for None."""
    absent = jnp.zeros(0, jnp.float32)
    handler = jax.ffi.ffi_call(target, [absent if t is None else t for t in result_types])
    outputs = handler(
        *(absent if operand is None else operand for operand in operands),
        **{name: descriptor.attributes() for name, descriptor in descriptors.items()},
    )
    return [out for out, t in zip(outputs, result_types, strict=True) if t is not None]


def types_like(arrays: Sequence[Any], dtype: Any = None) -> list[Any]:
    return [None if x is None else ShapeDtypeStruct(x.shape, dtype or x.dtype) for x in arrays]


def local_descriptors(module: ModuleType, spec: LocalSpec) -> dict[str, Any]:
    scoring = spec.scoring
    axes = {f"axis{a}": module.AxisRule(**dataclasses.asdict(spec.axes[a])) for a in range(AXES)}
    score = module.ScoreRule(
        scale=scoring.scale,
        softcap=scoring.softcap or 0.0,
        dropout_threshold=_dropout.threshold(scoring.dropout_rate),
        dropout_gain=1 / (1 - scoring.dropout_rate),
    )
    return {**axes, "score": score}


def local_operands(inputs: LocalInputs, data: LocalData, spec: LocalSpec) -> list[Array | None]:
    dilations = jnp.asarray(spec.dilations, jnp.int32)
    batch = data.frames.shape[:-2]
    return [*inputs, *data, jnp.broadcast_to(dilations, (*batch, *dilations.shape))]
