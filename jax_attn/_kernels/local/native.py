"""Prepares a call of local attention for either native module."""

import dataclasses
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._dispatch.backends import Native
from jax_attn._dispatch.calls import Call
from jax_attn._dispatch.operands import AXES
from jax_attn._kernels.local import segments
from jax_attn._kernels.local.cache import MOST_STEP_QUERIES
from jax_attn._kernels.local.operands import PAIR, Geometry, LocalSpec

STEP = "local_step"


def _score_rule(spec: LocalSpec) -> dict[str, Any]:
    block = spec.mask_block
    queries, keys = (0, 0) if block == PAIR else (block.queries, block.keys)
    return spec.scoring.as_rule() | {"mask_queries": queries, "mask_keys": keys}


def _is_served(features: str, call: Call) -> bool:
    """Whether `features` lists each operand and score option in use, as in `common/features.h`."""
    operands = call.inputs._asdict() | call.data._asdict()
    used = {name for name, x in operands.items() if x is not None}
    used |= {name for name, value in _score_rule(call.spec).items() if value != 0}
    return used <= {*features.split()}


def is_step(module: ModuleType, call: Call) -> bool:
    """Whether the kernels for few queries serve the call. They have no backward pass."""
    queries = call.extents["*queries"][-1]
    return (
        not call.trains
        and not any(axis.shifts for axis in call.spec.axes)
        and isinstance(queries, int)
        and queries <= MOST_STEP_QUERIES
        and _is_served(module.step_features, call)
    )


def obstacle(backend: Native, call: Call) -> str | None:
    if call.inputs.cached_key is not None and not is_step(backend.module, call):
        return "only its kernels for steps read a cache, and they lack one of this call's options"
    return None


def axis_rules(module: ModuleType, spec: Geometry) -> dict[str, Any]:
    return {
        f"axis{a}": module.AxisRule(
            **dataclasses.asdict(spec.axes[a]), dilation=max(head[a] for head in spec.dilations)
        )
        for a in range(AXES)
    }


def descriptors(module: ModuleType, call: Call) -> dict[str, Any]:
    spec = call.spec
    step = {"step": module.StepRule(prefix=spec.prefix)} if is_step(module, call) else {}
    return {**axis_rules(module, spec), "score": module.ScoreRule(**_score_rule(spec)), **step}


def narrowed(ids: Array | None) -> Array | None:
    """Returns segment ids as int32. A cast could make two ids equal, and their ranks cannot be."""
    if ids is None or ids.dtype == jnp.int32:
        return ids
    ranks = jnp.vectorize(jnp.searchsorted, signature="(n),(n)->(n)")(jnp.sort(ids), ids)
    return ranks.astype(jnp.int32)


def with_segments(module: ModuleType, call: Call) -> Call:
    """Returns the call with int32 segment ids and, where they save work, the segments' bounds."""
    data, ids = call.data, call.data.segment_ids
    is_tiled = ids is not None and not is_step(module, call)
    if is_tiled and segments.may_save_work(call.spec, ids.shape[-1], data.global_mask is not None):
        data = data._replace(segment_bounds=segments.bounds(ids, data.token_mask))
    return call.replace(data=data._replace(segment_ids=narrowed(ids)))


def result_types(call: Call) -> Any:
    """Returns the result types. A dense bias that lacks a token axis gets an unshared gradient.

    An entry for each example, head and token takes linear memory, and keeps each of the kernels'
    sums short and to one owner.
    """
    types = call.result_types()
    if not call.is_backward or types.dense_bias is None:
        return types
    *_, queries, _, _, keys = types.dense_bias.shape
    if 1 not in (queries, keys):
        return types
    tokens = (1, 1, queries, 1, 1, call.extents["*keys"][-1] if queries == 1 else 1)
    shape = (*call.batch, call.extents["heads"], *tokens)
    return types._replace(dense_bias=types.dense_bias.update(shape=shape))
