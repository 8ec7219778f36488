"""The product in every linear layer of ours, which Flax takes as `dot_general`."""

import math
from typing import Any

import jax
from jax import Array

from jax_attn._core.sharding import kept_sharding


def _is_on_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def linear_product(x: Array, kernel: Array, dimensions: Any, **options: Any) -> Array:
    """`lax.dot_general` of the last axes of `x` with the first ones of `kernel`."""
    (contracted, _), _ = dimensions
    if options.get("out_sharding") is None:
        options["out_sharding"] = kept_sharding(x, contracted)
    is_known = all(isinstance(size, int) for size in x.shape)
    is_typed = jax.typeof(x).sharding.mesh.explicit_axes
    if is_typed or not (is_known and isinstance(x, jax.core.Tracer) and _is_on_one_cpu()):
        return jax.lax.dot_general(x, kernel, dimensions, **options)
    # For the kernel's gradient, XLA for a CPU copies a transpose of any cotangent that is not a
    # matrix. Several devices may split the axes that this merges.
    tokens, outputs = x.shape[: -len(contracted)], kernel.shape[len(contracted) :]
    inputs = math.prod(kernel.shape[: len(contracted)])
    matrices = x.reshape(math.prod(tokens), inputs), kernel.reshape(inputs, math.prod(outputs))
    return jax.lax.dot_general(*matrices, (((1,), (0,)), ((), ())), **options).reshape(
        *tokens, *outputs
    )
