"""The self-referential recurrence as a scan, checkpointed in chunks of steps."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.loops import join, over_examples, split
from jax_attn._kernels.self_referential.operands import RATES, RecurrenceData, RecurrenceInputs


def self_referential_attention(
    inputs: RecurrenceInputs, data: RecurrenceData, output_dim: int
) -> tuple[Array, Array]:
    x, weights, state = inputs
    if x.size == 0:
        return jnp.zeros((*x.shape[:-1], output_dim), x.dtype), weights if state is None else state
    one_example = functools.partial(_run_example, output_dim=output_dim)
    return over_examples(one_example, x.ndim - 3)(inputs, data)


def _run_example(
    inputs: RecurrenceInputs, data: RecurrenceData, output_dim: int
) -> tuple[Array, Array]:
    x, weights, state = inputs
    length, _, dim = x.shape
    widths = np.array([output_dim, dim, dim, RATES])
    # Rounding feeds back, so these products never take a device's low-precision default.
    read = functools.partial(jnp.einsum, "hd,hdc->hc", precision="highest")

    def step(matrix: Array, token: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        x, real, reset = token
        if reset is not None:
            matrix = jnp.where(reset, weights, matrix)
        y, q, k, b = jnp.split(read(x, matrix), np.cumsum(widths[:-1]), axis=-1)
        q, k, rates = jax.nn.softmax(q), jax.nn.softmax(k), jnp.where(real, jax.nn.sigmoid(b), 0)
        rates = jnp.concatenate([jnp.tile(rates[:, [j]], w) for j, w in enumerate(widths)], -1)
        change = rates * read(q - k, matrix)
        return matrix + k[:, :, None] * change[:, None, :], jnp.where(real, y, 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_chunk(matrix: Array, tokens: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        return jax.lax.scan(step, matrix, tokens)

    real = jnp.ones(length, bool) if data.token_mask is None else data.token_mask
    tokens = (jnp.where(real[:, None, None], x, 0).astype(weights.dtype), real, data.reset)
    # The backward pass holds a matrix for each chunk, and one for each step of a chunk.
    chunks = split(tokens, math.isqrt(length))
    matrix, y = jax.lax.scan(run_chunk, weights if state is None else state, chunks)
    return join(y, length).astype(x.dtype), matrix
