"""What the native back ends share: a handler's buffers and descriptors."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_attn import _dropout
from jax_attn._backends import partitioning
from jax_attn._backends.operands import (
    AXES,
    LOCAL_HEADS,
    NO_HEADS,
    RECURRENCE_HEADS,
    HeadAxes,
    LocalData,
    LocalInputs,
    LocalSpec,
)
from jax_attn._backends.partitioning import Partition


class Handler(NamedTuple):
    """Each native back end has all four. The numbers are the head axes of its buffers."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]

    def target(self, backend: str) -> str:
        return f"jax_attn_{self.name}" if backend == "cpu" else f"jax_attn_{backend}_{self.name}"


def _handlers(kernel: str, axes: HeadAxes) -> tuple[Handler, Handler]:
    """A backward pass also takes the last two results, and the cotangents of the first two."""
    operands = axes.inputs + axes.data
    return (
        Handler(f"{kernel}_forward", operands, axes.results),
        Handler(f"{kernel}_backward", operands + axes.results[-2:] + axes.results[:2], axes.inputs),
    )


LOCAL_FORWARD, LOCAL_BACKWARD = _handlers("local", LOCAL_HEADS)
RECURRENCE_FORWARD, RECURRENCE_BACKWARD = _handlers("self_referential", RECURRENCE_HEADS)
HANDLERS = (LOCAL_FORWARD, LOCAL_BACKWARD, RECURRENCE_FORWARD, RECURRENCE_BACKWARD)


def call(
    backend: str,
    handler: Handler,
    partition: Partition,
    operands: Sequence[Array | None],
    result_types: Sequence[ShapeDtypeStruct | None],
    descriptors: dict[str, Any],
    workspace_words: int | None = None,
) -> list[Array]:
    """A handler has a fixed list of buffers, in which an empty one stands for None.

    A workspace, of so many words for each example and group of heads, is its first result.
    """
    absent = jnp.zeros((*partition.batch, 0), jnp.float32)
    buffers: list[Any] = [absent if x is None else x for x in (*operands, *result_types)]
    head_axes = [
        NO_HEADS if x is absent else axis
        for x, axis in zip(buffers, handler.operands + handler.results, strict=True)
    ]
    attributes = {name: descriptor.attributes() for name, descriptor in descriptors.items()}
    attributes["head_axes"] = np.array([] if partition.groups is None else head_axes, np.int32)

    count = len(operands)
    if workspace_words is not None:
        buffers.insert(count, ShapeDtypeStruct((*partition.batch, workspace_words), jnp.uint32))
        head_axes.insert(count, NO_HEADS)
    target, arrays, types = handler.target(backend), buffers[:count], types_like(buffers[count:])
    if partition.groups is None:
        outputs = jax.ffi.ffi_call(target, types)(*arrays, **attributes)
    else:
        outputs = partitioning.call(target, partition, arrays, types, head_axes, attributes)
    outputs = outputs[-len(result_types) :]
    return [out for out, t in zip(outputs, result_types, strict=True) if t is not None]


def types_like(arrays: Sequence[Any]) -> list[Any]:
    return [None if x is None else ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def local_descriptors(module: ModuleType, spec: LocalSpec) -> dict[str, Any]:
    scoring = spec.scoring
    axes = {
        f"axis{a}": module.AxisRule(
            **dataclasses.asdict(spec.axes[a]), dilation=max(head[a] for head in spec.dilations)
        )
        for a in range(AXES)
    }
    score = module.ScoreRule(
        scale=scoring.scale,
        softcap=scoring.softcap or 0.0,
        dropout_threshold=_dropout.threshold(scoring.dropout_rate),
        dropout_gain=1 / (1 - scoring.dropout_rate),
    )
    return {**axes, "score": score}


def local_operands(inputs: LocalInputs, data: LocalData) -> list[Array | None]:
    ids = data.segment_ids
    if ids is not None and ids.dtype != jnp.int32:
        # A cast could make two ids equal, and their ranks cannot be.
        ranks = jnp.vectorize(jnp.searchsorted, signature="(n),(n)->(n)")(jnp.sort(ids), ids)
        data = data._replace(segment_ids=ranks.astype(jnp.int32))
    return [*inputs, *data]
