"""The self-referential recurrence as a scan, checkpointed in chunks of steps."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import results
from jax_attn._backends.operands import RATES, RecurrenceData, RecurrenceInputs, RecurrenceSpec
from jax_attn._backends.xla.loops import join, over_examples, require_known_sizes, split


def self_referential_attention(
    inputs: RecurrenceInputs, data: RecurrenceData, spec: RecurrenceSpec
) -> tuple[Array, Array]:
    require_known_sizes(inputs)
    if inputs.x.size == 0:
        y, _ = results.self_referential_attention(inputs, spec, traced=False)
        return jnp.zeros_like(y), inputs.weights if inputs.state is None else inputs.state
    one_example = functools.partial(_run_example, spec=spec)
    return over_examples(one_example, inputs.x.ndim - 3)(inputs, data)


def _run_example(
    inputs: RecurrenceInputs, data: RecurrenceData, spec: RecurrenceSpec
) -> tuple[Array, Array]:
    x, weights, state = inputs
    length, _, dim = x.shape
    widths = np.array([spec.output_dim, dim, dim, RATES])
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
