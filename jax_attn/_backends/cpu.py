"""The `"cpu"` back end: descriptors and custom calls for the handlers in `cpu/handlers.cc`."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_attn._backends import custom_call, extension, results
from jax_attn._backends.custom_call import (
    Handler,
    call,
    local_descriptors,
    local_operands,
    local_residuals,
    types_like,
)
from jax_attn._backends.operands import (
    AXES,
    Cotangents,
    LocalData,
    LocalInputs,
    LocalSpec,
    RecurrenceData,
    RecurrenceInputs,
    RecurrenceSpec,
)
from jax_attn._backends.partitioning import Partition

# Places among the operands. Gradients have those of their inputs.
_WITHOUT_GRID = frozenset(
    (LocalInputs._fields + LocalData._fields + ("segment_bounds",)).index(name)
    for name in (
        *("additional_keys", "additional_values", "additional_mask"),
        *("bias", "frames", "dropout_seeds", "dilations", "segment_bounds"),
    )
)


def _local_call(
    handler: Handler,
    partition: Partition,
    inputs: LocalInputs,
    data: LocalData,
    spec: LocalSpec,
    from_forward: Sequence[Array | None],
    result_types: Sequence[ShapeDtypeStruct | None],
) -> list[Array]:
    """Leaves out the axes that made a grid of a sequence or image.

    The reshapes then cancel. Otherwise XLA would copy every bfloat16 operand to add those axes.
    """
    rank, query, key = len(partition.batch), inputs.query.shape, inputs.key.shape
    last = rank + AXES - 1
    kept = next((a for a in range(rank, last) if not query[a] == key[a] == 1), last)

    def shorten(place: int, x: Any) -> Any:
        if x is None or place in _WITHOUT_GRID:
            return x
        shape = x.shape[:rank] + x.shape[kept:]
        return x.update(shape=shape) if isinstance(x, ShapeDtypeStruct) else x.reshape(shape)

    operands = [*local_operands(inputs, data, spec), *from_forward]
    outputs = call(
        "cpu",
        handler,
        partition,
        list(starmap(shorten, enumerate(operands))),
        list(starmap(shorten, enumerate(result_types))),
        local_descriptors(extension.cpu(), spec),
    )
    shapes = [t.shape for t in result_types if t is not None]
    return [x.reshape(shape) for x, shape in zip(outputs, shapes, strict=True)]


def local_forward(
    partition: Partition, inputs: LocalInputs, data: LocalData, *, spec: LocalSpec, traced: bool
) -> list[Array]:
    types = results.local_attention(inputs, spec, traced)
    return _local_call(custom_call.LOCAL_FORWARD, partition, inputs, data, spec, [], types)


def local_backward(
    partition: Partition,
    inputs: LocalInputs,
    data: LocalData,
    saved: Sequence[Array],
    cotangents: Cotangents,
    *,
    spec: LocalSpec,
) -> list[Array]:
    dtypes = [x.dtype for x in jax.tree.leaves(inputs)]
    from_forward: list[Any] = [*local_residuals(saved), *cotangents]
    if inputs.key.shape[-2] % (partition.groups or 1):
        # Key heads are repeated, and their copies' gradients must be summed before any rounding.
        inputs, from_forward = jax.tree.map(jnp.float32, (inputs, from_forward))
        out, normalizers, remainder, *others = from_forward
        from_forward = [out if remainder is None else out + remainder, normalizers, None, *others]
    gradients = _local_call(
        custom_call.LOCAL_BACKWARD, partition, inputs, data, spec, from_forward, types_like(inputs)
    )
    return [x.astype(dtype) for x, dtype in zip(gradients, dtypes, strict=True)]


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
        results.self_referential_attention(inputs, spec, traced),
        _recurrence_descriptors(spec, traced),
    )


def self_referential_backward(
    partition: Partition,
    inputs: RecurrenceInputs,
    data: RecurrenceData,
    saved: Sequence[Array],
    cotangents: Cotangents,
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
