"""Attention on whole matrices, with which the manual's recipes are compared."""

import jax
import jax.numpy as jnp
import numpy as np


def dense_scores(q, k):
    k = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5


def dense_sums(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.repeat(v, weights.shape[1] // v.shape[2], 2))


def dense_attention(q, k, v, sees):
    """`sees` broadcasts to `[batch, heads, queries, keys]`."""
    sees = np.broadcast_to(sees, (len(q), q.shape[2], q.shape[1], k.shape[1]))
    return dense_sums(jax.nn.softmax(jnp.where(sees, dense_scores(q, k), -1e30)) * sees, v)


def assert_same_with_gradients(recipe, dense, *arrays):
    def results(function):
        def loss(*arrays):
            out = function(*arrays)
            return jnp.sin(out).sum(), out

        return jax.tree.leaves(jax.jit(jax.grad(loss, range(len(arrays)), has_aux=True))(*arrays))

    for got, want in zip(results(recipe), results(dense), strict=True):
        assert want.any()
        np.testing.assert_allclose(got, want, atol=2e-5, equal_nan=False)
