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
from jax_attn._backends import extension, partitioning, segments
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
    """Each native back end has them all. The numbers are the head axes of its buffers."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]

    def target(self, backend: str) -> str:
        return f"jax_attn_{self.name}" if backend == "cpu" else f"jax_attn_{backend}_{self.name}"


def _handlers(
    kernel: str, axes: HeadAxes, derived: int, first_saved: int
) -> tuple[Handler, Handler]:
    """`derived` operands without heads follow the data. A backward pass also takes some results."""
    operands = axes.inputs + axes.data + (NO_HEADS,) * derived
    saved = axes.results[first_saved:]
    return (
        Handler(f"{kernel}_forward", operands, axes.results),
        Handler(f"{kernel}_backward", operands + saved + axes.cotangents, axes.inputs),
    )


LOCAL_FORWARD, LOCAL_BACKWARD = _handlers("local", LOCAL_HEADS, derived=1, first_saved=0)
RECURRENCE_FORWARD, RECURRENCE_BACKWARD = _handlers(
    "self_referential", RECURRENCE_HEADS, derived=0, first_saved=1
)
PRECONDITIONS = Handler("preconditions", (NO_HEADS,), (NO_HEADS,))
HANDLERS = (LOCAL_FORWARD, LOCAL_BACKWARD, RECURRENCE_FORWARD, RECURRENCE_BACKWARD, PRECONDITIONS)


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
    result_types = [*result_types, *[None] * (len(handler.results) - len(result_types))]
    absent = jnp.zeros((*partition.batch, 0), jnp.float32)
    buffers: list[Any] = [absent if x is None else x for x in (*operands, *result_types)]
    head_axes = [
        NO_HEADS if x is absent else axis
        for x, axis in zip(buffers, handler.operands + handler.results, strict=True)
    ]
    attributes = {name: descriptor.attributes() for name, descriptor in descriptors.items()}
    attributes["head_axes"] = np.array([] if partition.groups is None else head_axes, np.int32)
    attributes["version"] = extension.load(backend).unwrap().version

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


def local_operands(inputs: LocalInputs, data: LocalData, spec: LocalSpec) -> list[Array | None]:
    ids, bounds = data.segment_ids, None
    if ids is not None and segments.may_save_work(spec, ids.shape[-1]):
        bounds = segments.bounds(ids, data.token_mask).reshape(*inputs.batch, ids.shape[-1], 2)
    if ids is not None and ids.dtype != jnp.int32:
        # A cast could make two ids equal, and their ranks cannot be.
        ranks = jnp.vectorize(jnp.searchsorted, signature="(n),(n)->(n)")(jnp.sort(ids), ids)
        data = data._replace(segment_ids=ranks.astype(jnp.int32))
    return [*inputs, *data, bounds]


def local_residuals(saved: Sequence[Array]) -> tuple[Array, Array, Array | None]:
    out, normalizers, *remainder = saved
    return out, normalizers, remainder[0] if remainder else None
