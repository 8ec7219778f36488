"""Runs local attention on the native kernels in `cuda/local/`."""

import math
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core.loops import over_examples
from jax_attn._dispatch.backends import SYMBOLIC_WORKSPACE, Native
from jax_attn._dispatch.calls import Call
from jax_attn._dispatch.operands import AXES, Operand, map_group
from jax_attn._kernels.local import native, ranges
from jax_attn._kernels.local.operands import Anchor

# The values of `jax.default_matmul_precision` that ask for no more than TF32 gives.
_TF32_SUFFICES = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")

# A step may split its keys into parts, while there are too few blocks to fill any GPU. Its float32
# kernel has smaller blocks than those on tensor cores, and needs more.
_LEAST_PART, _MOST_PARTS, _ENOUGH_BLOCKS, _ENOUGH_FLOAT32_BLOCKS = 64, 128, 512, 4096

# A row's partial result is as large as one key and value in 16 bits. With so many keys for each
# row in a part, the workspace stays at about an eighth of the cache.
_KEYS_FOR_EACH_ROW = 8

_WORKSPACE_SIZES = (
    *("queries", "keys", "bias_shape", "additional"),
    *("heads", "kv_heads", "head_dim", "value_dim"),
)


def _sizes(call: Call) -> dict[str, Any]:
    sizes = {name.lstrip("*"): size for name, size in call.extents.items()}
    return {"bias_shape": (0,) * AXES, "additional": 0, "value_dim": sizes["head_dim"]} | sizes


def broken_limit(backend: Native, call: Call) -> str | None:
    """Returns a limit of the tiled kernels that an attention, or a half of one, exceeds."""
    module, sizes = backend.module, _sizes(call)
    if call.dtype != jnp.float16 and any(a < 80 for a in backend.architectures()):
        return (
            "attention kernels built for sm_75 take float16 alone; use that, or on a newer GPU "
            "reinstall jax_attn with its architecture in JAX_ATTN_CUDA_ARCHS"
        )
    if not call.has_known_sizes:
        return SYMBOLIC_WORKSPACE
    if max(sizes["head_dim"], sizes["value_dim"]) > module.max_dim:
        return f"its kernels take a head_dim up to {module.max_dim}"
    queries = [*sizes["queries"], sizes["heads"] // sizes["kv_heads"]]
    grids = (queries, sizes["keys"], sizes["bias_shape"], [sizes["additional"]])
    if any(math.prod(max(size, 1) for size in grid) > module.max_tokens for grid in grids):
        return f"its kernels take up to {module.max_tokens:,} tokens for one key head"
    return None


def obstacle(backend: Native, call: Call) -> str | None:
    if limit := broken_limit(backend, call):
        return limit
    cached = call.inputs.cached_key
    is_wide = cached is not None and cached.dtype == jnp.float32 and cached.shape[-1] > 224
    if is_wide and any(a < 80 for a in backend.architectures()):
        return "an sm_75 has too little shared memory for a float32 cache of this head_dim"
    return native.obstacle(backend, call)


def launch_rule(module: Any, call: Call) -> Any:
    return module.LaunchRule(exact_float32=call.precision not in _TF32_SUFFICES, trains=call.trains)


def widened(call: Call, step: int) -> Call:
    """Pads each vector with zeros to a multiple of `step`, as asynchronous copies need."""

    def widen(operand: Operand, x: Array) -> Array:
        missing = -x.shape[-1] % step if operand.axes.endswith("_dim") else 0
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x

    groups = {name: getattr(call, name) for name in ("inputs", "saved", "cotangents", "tangents")}
    return call.replace(**{name: map_group(widen, g) for name, g in groups.items() if g})


def narrowed(results: Any, types: Any) -> Any:
    """Takes what `widened` added off the results."""
    return jax.tree.map(lambda x, t: x[..., : t.shape[-1]], results, types)


def _with_query_bounds(call: Call) -> Call:
    data, queries, keys = call.data, call.extents["*queries"][-1], call.extents["*keys"][-1]
    if not call.is_backward or data.key_ranges is None or 0 in (queries, keys):
        return call

    def bounds(key_ranges: Array, anchors: Array | None) -> Array:
        anchor = Anchor.whole(queries, keys) if anchors is None else Anchor(*anchors[-1])
        return ranges.query_bounds(key_ranges[0, 0], anchor, keys)[None, None]

    found = over_examples(bounds, len(call.batch))(data.key_ranges, data.anchors)
    return call.replace(data=data._replace(query_bounds=found))


def _result_types(call: Call) -> Any:
    """Returns the result types, with extra copies of a shared dense bias's gradient.

    Heads and examples that share a copy add to it in turns, with a launch for each. The copies take
    no more memory than the other gradients and the output.
    """
    types, batch, sizes = native.result_types(call), call.batch, _sizes(call)
    if not call.is_backward or types.dense_bias is None or not isinstance(math.prod(batch), int):
        return types
    shape, whole = list(types.dense_bias.shape), (*batch, sizes["heads"])
    room = 4 * sizes["head_dim"] * math.prod(whole) // max(shape[-1], 1)
    for axis in (len(batch), *range(len(batch))):
        if shape[axis] != 1:
            continue
        most = min(room // max(math.prod(shape[: len(whole)]), 1), whole[axis])
        if most == whole[axis]:
            shape[axis] = most
        elif axis < len(batch):  # heads are shared by all or by none
            shape[axis] = next((n for n in range(most, 0, -1) if whole[axis] % n == 0), 1)
            break
    return types._replace(dense_bias=types.dense_bias.update(shape=tuple(shape)))


def _load_kernels(backend: Native, call: Call, is_exact: bool) -> None:
    module, dim = backend.module, max(call.extents["head_dim"], call.extents["value_dim"])
    element = getattr(module.Element, call.dtype.name)
    if (wgmma := os.environ.get("JAX_ATTN_WGMMA") or "on") not in ("on", "off"):
        raise ValueError(f"JAX_ATTN_WGMMA must be on, off or unset, and is {wgmma!r}.")
    for gpu in backend.gpus():
        if wgmma == "on" and (fault := module.prove_wgmma_kernels(gpu, element, dim)):
            warnings.warn(
                f"jax_attn's wgmma kernels failed their check on this GPU: {fault}. Its slower "
                "mma.sync kernels take their place. If CUDA fails from here on, restart with "
                "JAX_ATTN_WGMMA=off.",
                RuntimeWarning,
                stacklevel=1,
            )
        module.load_local_kernels(gpu, element, is_exact, call.is_tangent)


def _on_one_gpu(call: Call) -> tuple[dict[str, Any], int | None]:
    """Returns the sizes of a group of heads, and how many such examples a GPU gets, if known."""
    partition, sizes = call.partition, _sizes(call)
    sizes |= {name: partition.heads_in_group(sizes[name]) for name in ("heads", "kv_heads")}
    examples: Any = math.prod(call.batch) * (partition.groups or 1)
    return sizes, -(-examples // partition.devices) if isinstance(examples, int) else None


def tiled_words(module: Any, call: Call, *, has_globals: bool, is_backward: bool) -> int:
    """Returns the size of the tiled kernels' workspace, for each example and group of heads."""
    sizes, examples = _on_one_gpu(call)
    return module.local_workspace_words(
        rules=list(native.axis_rules(module, call.spec).values()),
        has_globals=has_globals,
        is_backward=is_backward,
        examples=examples,
        **{name: sizes[name] for name in _WORKSPACE_SIZES},
    )


def _step_words(module: Any, call: Call) -> int:
    sizes, examples = _on_one_gpu(call)
    rule, queries = call.spec.axes[-1], sizes["queries"][-1]
    reach = rule.span * max(head[-1] for head in call.spec.dilations) + queries
    keys = min(sizes["keys"][-1] + sizes.get("slots", 0), reach) + sizes["additional"]
    least = max(_LEAST_PART, _KEYS_FOR_EACH_ROW * queries * sizes["heads"] // sizes["kv_heads"])
    cached = call.inputs.cached_key
    is_in_16_bits = call.dtype.itemsize == 2 and (cached is None or cached.dtype == call.dtype)
    blocks = _ENOUGH_BLOCKS if is_in_16_bits else _ENOUGH_FLOAT32_BLOCKS
    parts = min(keys // least, blocks // (examples or 1) // sizes["kv_heads"])
    partial = queries * sizes["heads"] * module.step_partial_words(sizes["value_dim"])
    return min(max(parts, 1), _MOST_PARTS) * partial


def run(backend: Native, call: Call) -> Any:
    module, types = backend.module, call.result_types()
    call = widened(native.with_segments(module, call), module.dim_step)
    launch, descriptors = launch_rule(module, call), native.descriptors(module, call)
    _load_kernels(backend, call, launch.exact_float32)
    if native.is_step(module, call):
        words = _step_words(module, call)
        results = backend.custom_call(call, descriptors, words, handler=native.STEP)
    else:
        call = _with_query_bounds(call)
        has_globals = call.data.global_mask is not None
        words = tiled_words(module, call, has_globals=has_globals, is_backward=call.is_backward)
        descriptors["launch"] = launch
        results = backend.custom_call(call, descriptors, words, _result_types(call))
    return narrowed(results, types)
