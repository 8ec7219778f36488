"""Helpers for comparing two float32 layers."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def randomize(layer):
    """Zero biases would hide whether they are used."""
    leaves, tree = jax.tree.flatten(nnx.state(layer, nnx.Param))
    leaves = [jnp.asarray(0.3 * normal(*x.shape, seed=i)) for i, x in enumerate(leaves)]
    nnx.update(layer, tree.unflatten(leaves))
    return layer


def assert_close(got, want):
    """To float32 rounding, at the scale of the largest leaf."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    scale = max(np.abs(x).max() for x in want)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * scale, equal_nan=False, strict=True)


def rotary(query, key, positions):
    """A `qk_transform` in which every axis of `positions` matters."""
    half = query.shape[-1] // 2
    with jax.numpy_rank_promotion("allow"):
        mixed = (positions * jnp.arange(1, positions.shape[-1] + 1, dtype=jnp.int32)).sum(-1)
        angles = mixed[..., None, None].astype(jnp.float32) * np.float32(0.5 ** np.arange(half))

    def rotate(x):
        (a, b), cos, sin = jnp.split(jnp.float32(x), 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)

    return rotate(query), rotate(key)
