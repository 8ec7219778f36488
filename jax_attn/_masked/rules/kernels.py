"""The fused kernels, which skip padding themselves once they are told where it is."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn import _backends
from jax_attn._backends.primitives import KernelPrimitive
from jax_attn._masked.interpreter import Op, rule
from jax_attn._masked.sizes import Dim, ragged_axes


def _trees(op: Op, operands: Sequence[Array]) -> tuple[Any, Any]:
    """The primitive's arguments, and its inputs' symbolic types."""
    tree = op.params["tree"]
    return tree.unflatten(operands), tree.unflatten([v.aval for v in op.equation.invars])[0]


def _with_sizes(op: Op, mask: Array | None, shape: Sequence[Dim]) -> Array | None:
    if not ragged_axes(shape):
        return mask
    inside = jnp.broadcast_to(op.sizes.mask(shape), op.sizes.shape(shape))
    return inside if mask is None else inside & mask


def _call(op: Op, primitive: KernelPrimitive, *trees: Any) -> list[Array]:
    static = {name: value for name, value in op.params.items() if name != "tree"}
    return (primitive.portably if static["request"].backend == "xla" else primitive)(
        *trees, **static
    )


def _local(primitive: KernelPrimitive, op: Op, *operands: Array) -> list[Array]:
    """The frames hold the true sizes of the keys' grid already."""
    (inputs, data, *others), types = _trees(op, operands)
    for vectors in jax.tree.leaves(types._replace(bias=None)):
        op.require_fixed(vectors.shape, [vectors.ndim - 2, vectors.ndim - 1])
    if types.additional_keys is not None:
        mask = _with_sizes(op, data.additional_mask, types.additional_keys.shape[:-2])
        data = data._replace(additional_mask=mask)
    results = _call(op, primitive, inputs, data, *others)
    if others:
        return results
    # With fewer queries than keys, the backward pass may take a padded query for real. It must then
    # find that this one sees nothing.
    out, normalizers, *remainder = results
    return [out, op.sizes.fill(normalizers, op.out_shapes[1]), *remainder]


def _recurrence(primitive: KernelPrimitive, op: Op, *operands: Array) -> list[Array]:
    (inputs, data, *others), types = _trees(op, operands)
    op.require_fixed(types.x.shape, [types.x.ndim - 2, types.x.ndim - 1])
    steps = types.x.shape[:-2]
    data = data._replace(
        token_mask=_with_sizes(op, data.token_mask, steps),
        reset=None if data.reset is None else _with_sizes(op, data.reset, steps),
    )
    return _call(op, primitive, inputs, data, *others)


for _kernel, _function in [
    (_backends.local_attention, _local),
    (_backends.self_referential_attention, _recurrence),
]:
    for _primitive in (_kernel.forward, _kernel.backward):
        rule(_primitive.name)(functools.partial(_function, _primitive))
