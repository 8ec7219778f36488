"""The `"cuda"` back end: descriptors and custom calls for the handlers in `cuda/handlers.cc`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_attn._backends import custom_call, extension, results
from jax_attn._backends.custom_call import (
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
    matmul_precision,
)
from jax_attn._backends.partitioning import Partition

# The values of `jax.default_matmul_precision` that ask for no more than TF32 gives.
_TF32_SUFFICES = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")

_SYMBOLIC = "its workspace depends on the sizes within an example, and those are symbolic"


def obstacle(dtype: DTypeLike, inputs: LocalInputs | RecurrenceInputs | None) -> str | None:
    """Why the kernels cannot run on one of this process's GPUs, or on `inputs` where given."""
    try:
        architectures = list(map(extension.cuda().code_architecture, extension.gpu_ordinals()))
    except RuntimeError as error:
        return str(error)
    if inputs is None:
        return None
    if isinstance(inputs, RecurrenceInputs):
        return None if _are_known(inputs.weights.shape[-3:]) else _SYMBOLIC
    if jnp.dtype(dtype) != jnp.float16 and any(a < 80 for a in architectures):
        return (
            "attention kernels built for sm_75 take float16 alone; use that, or on a newer GPU "
            "reinstall jax_attn with its architecture in JAX_ATTN_CUDA_ARCHS"
        )
    return _local_shape_obstacle(_example_shapes(inputs))


def _are_known(sizes: Any) -> bool:
    return all(isinstance(size, int) for size in jax.tree.leaves(sizes))


def _local_shape_obstacle(shapes: dict[str, Any]) -> str | None:
    module = extension.cuda()
    if not _are_known(shapes):
        return _SYMBOLIC
    if max(shapes["head_dim"], shapes["value_dim"]) > module.max_dim:
        return f"its kernels take a head_dim up to {module.max_dim}"
    queries = [*shapes["queries"], shapes["heads"] // shapes["kv_heads"]]
    grids = (queries, shapes["keys"], shapes["bias_shape"], [shapes["additional"]])
    if any(math.prod(max(size, 1) for size in grid) > module.max_tokens for grid in grids):
        return f"its kernels take up to {module.max_tokens:,} tokens for one key head"
    return None


def _example_shapes(inputs: LocalInputs) -> dict[str, Any]:
    *queries, heads, head_dim = inputs.query.shape[-AXES - 2 :]
    *keys, kv_heads, value_dim = inputs.value.shape[-AXES - 2 :]
    return {
        "queries": queries,
        "keys": keys,
        "bias_shape": (0,) * AXES if inputs.bias is None else inputs.bias.shape[-AXES:],
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "additional": 0 if inputs.additional_keys is None else inputs.additional_keys.shape[-3],
    }


def _widen(vectors: Array) -> Array:
    """Pads with zeros, so that every vector starts where an asynchronous copy can."""
    missing = -vectors.shape[-1] % extension.cuda().dim_step
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, missing)]) if missing else vectors


def _widen_inputs(inputs: LocalInputs) -> LocalInputs:
    return jax.tree.map(_widen, inputs._replace(bias=None))._replace(bias=inputs.bias)


def _local_call(
    partition: Partition,
    inputs: LocalInputs,
    data: LocalData,
    spec: LocalSpec,
    from_forward: Sequence[Array | None],
    result_types: Sequence[ShapeDtypeStruct | None],
    trains: bool = True,
) -> list[Array]:
    module, is_backward = extension.cuda(), bool(from_forward)
    is_exact = matmul_precision() not in _TF32_SUFFICES
    for gpu in extension.gpu_ordinals():
        module.load_local_kernels(gpu, getattr(module.Element, inputs.query.dtype.name), is_exact)
    descriptors = local_descriptors(module, spec)
    descriptors["launch"] = module.LaunchRule(exact_float32=is_exact, trains=trains)
    examples = math.prod(partition.batch) * (partition.groups or 1)
    shapes = _example_shapes(inputs)
    words = module.local_workspace_words(
        rules=[descriptors[f"axis{a}"] for a in range(AXES)],
        has_globals=data.global_mask is not None,
        is_backward=is_backward,
        examples=-(-examples // partition.devices) if isinstance(examples, int) else None,
        **shapes | {name: partition.heads_in_group(shapes[name]) for name in ("heads", "kv_heads")},
    )
    return call(
        "cuda",
        custom_call.LOCAL_BACKWARD if is_backward else custom_call.LOCAL_FORWARD,
        partition,
        [*local_operands(inputs, data, spec), *from_forward],
        result_types,
        descriptors,
        workspace_words=words,
    )


def local_forward(
    partition: Partition, inputs: LocalInputs, data: LocalData, *, spec: LocalSpec, traced: bool
) -> list[Array]:
    wide = _widen_inputs(inputs)
    out, normalizers, *remainder = _local_call(
        partition, wide, data, spec, [], results.local_attention(wide, spec, traced), traced
    )
    dim = inputs.value.shape[-1]
    return [out[..., :dim], normalizers, *(x[..., :dim] for x in remainder)]


def local_backward(
    partition: Partition,
    inputs: LocalInputs,
    data: LocalData,
    saved: Sequence[Array],
    cotangents: Cotangents,
    *,
    spec: LocalSpec,
) -> list[Array]:
    wide = _widen_inputs(inputs)
    out, normalizers, remainder = local_residuals(saved)
    out, remainder, d_out = jax.tree.map(_widen, (out, remainder, cotangents[0]))
    from_forward = [out, normalizers, remainder, d_out, cotangents[1]]
    gradients = _local_call(partition, wide, data, spec, from_forward, types_like(wide))
    return [g[..., : x.shape[-1]] for g, x in zip(gradients, jax.tree.leaves(inputs), strict=True)]


def _recurrence_call(
    partition: Partition,
    inputs: RecurrenceInputs,
    data: RecurrenceData,
    spec: RecurrenceSpec,
    traced: bool,
    from_forward: Sequence[Array | None],
    result_types: Sequence[ShapeDtypeStruct | None],
) -> list[Array]:
    module, is_backward = extension.cuda(), bool(from_forward)
    for gpu in extension.gpu_ordinals():
        module.load_recurrence_kernels(gpu)
    heads, dim, _ = inputs.weights.shape[-3:]
    words = module.recurrence_workspace_words(
        heads=partition.heads_in_group(heads),
        dim=dim,
        output_dim=spec.output_dim,
        is_backward=is_backward,
    )
    return call(
        "cuda",
        custom_call.RECURRENCE_BACKWARD if is_backward else custom_call.RECURRENCE_FORWARD,
        partition,
        [*inputs, *data, *from_forward],
        result_types,
        {"rule": module.RecurrenceRule(output_dim=spec.output_dim, traced=traced)},
        workspace_words=words,
    )


def self_referential_forward(
    partition: Partition,
    inputs: RecurrenceInputs,
    data: RecurrenceData,
    *,
    spec: RecurrenceSpec,
    traced: bool,
) -> list[Array]:
    types = results.self_referential_attention(inputs, spec, traced)
    return _recurrence_call(partition, inputs, data, spec, traced, [], types)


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
    from_forward = [final_state, trace, *cotangents]
    return _recurrence_call(partition, inputs, data, spec, True, from_forward, types_like(inputs))
