"""The precision of arithmetic."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type of sums, statistics and states for activations of `dtype`."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32)


def matmul_precision() -> str | None:
    """What `jax.default_matmul_precision` has set."""
    return jax.config.values["jax_default_matmul_precision"]
