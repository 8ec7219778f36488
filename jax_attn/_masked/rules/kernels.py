"""The fused kernels, which skip padding themselves once they are told where it is."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._dispatch import primitives
from jax_attn._dispatch.calls import Call
from jax_attn._dispatch.operands import Operand, entries, present
from jax_attn._dispatch.selection import XLA
from jax_attn._kernels import PASSES
from jax_attn._masked.interpreter import Op, rule
from jax_attn._masked.sizes import ragged_axes


def _with_padding(op: Op, types: Call, group: Any) -> Any:
    """Fills each operand's padding as its declaration asks. `types` has the symbolic sizes."""

    def pad(operand: Operand, x: Array | None) -> Array | None:
        if operand.padding == "any" or (x is None and not is_needed(operand)):
            return x
        shape = (*types.batch, *operand.shape(types.extents))
        if x is None and ragged_axes(shape):
            x = jnp.ones(op.sizes.shape(shape), bool)
        return None if x is None else op.sizes.fill(x, shape)

    def is_needed(operand: Operand) -> bool:
        return operand.padding == "mask" and {*operand.names()} <= types.extents.keys()

    return group._make(pad(*entry) for entry in entries(group))


@rule(*PASSES)
def _kernel(op: Op, *operands: Array) -> list[Array]:
    call = op.params["tree"].unflatten(operands)
    types = op.params["tree"].unflatten([v.aval for v in op.equation.invars])
    for operand, x in present(types.inputs):
        axes = enumerate(operand.names(), len(types.batch))
        op.require_fixed(x.shape, [a for a, name in axes if name not in call.kernel.token_axes])
    call = call.replace(data=_with_padding(op, types, call.data))
    is_plain_jax = call.backend == XLA.name and not call.kernel.bilinear
    results = XLA.run(call) if is_plain_jax else primitives.bind(call)
    return jax.tree.leaves(_with_padding(op, types, results))
