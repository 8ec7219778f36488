"""What a careful user would write in plain JAX."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

TILES = {1: 128, 2: 8, 3: 4}


def tiles(grid: tuple[int, ...], kernel: int, shifts: bool) -> tuple[np.ndarray, ...]:
    """Each tile's queries, the keys of its halo, and which of their pairs attend."""
    tile = TILES[len(grid)]
    halo = tile + kernel - 1
    query_index: np.ndarray = np.zeros((1, 1), np.int32)
    key_index = query_index
    mask = np.ones((1, 1, 1), bool)
    for length in grid:
        i = np.arange(length, dtype=np.int32).reshape(-1, tile)
        first = np.clip(i - kernel // 2, 0, length - kernel) if shifts else i - kernel // 2
        j = np.clip(first[:, :1], 0, length - halo) + np.arange(halo, dtype=np.int32)
        mask = np.kron(
            mask, (j[:, None] >= first[..., None]) & (j[:, None] < first[..., None] + kernel)
        )
        query_index, key_index = (
            np.kron(old * length, np.ones_like(new)) + np.kron(np.ones_like(old), new)
            for old, new in [(query_index, i), (key_index, j)]
        )
    return query_index, key_index, mask


def gathered_tiles(grid: tuple[int, ...], kernel: int, shifts: bool) -> Callable[..., Array]:
    """Dense attention between each tile of queries and a gathered copy of its halo."""
    query_index, key_index, mask = tiles(grid, kernel, shifts)

    def attention(query: Array, key: Array, value: Array) -> Array:
        q, k, v = (x.reshape(len(x), -1, *x.shape[-2:]) for x in (query, key, value))
        scores = jnp.einsum("btqhd,btkhd->bthqk", q[:, query_index], k[:, key_index])
        weights = jax.nn.softmax(jnp.where(mask[:, None], scores * q.shape[-1] ** -0.5, -jnp.inf))
        out = jnp.einsum("bthqk,btkhd->btqhd", weights, v[:, key_index])
        return out.reshape(v.shape)[:, np.argsort(query_index.ravel())].reshape(value.shape)

    return attention


def checkpointed_scan(x: Array, weights: Array) -> Array:
    """The self-referential recurrence, for a length that is a multiple of its chunk."""
    batch, length, heads, dim = x.shape
    read = functools.partial(jnp.einsum, "bhd,bhdc->bhc")

    def step(w: Array, x: Array) -> tuple[Array, Array]:
        y, q, k, b = jnp.split(read(x, w), [dim, 2 * dim, 3 * dim], axis=-1)
        q, k = jax.nn.softmax(q), jax.nn.softmax(k)
        rates = jax.nn.sigmoid(b)[..., np.repeat(np.arange(4), [dim, dim, dim, 4])]
        return w + k[..., None] * (rates * read(q - k, w))[..., None, :], y

    chunks = x.swapaxes(0, 1).reshape(-1, math.gcd(length, 32), batch, heads, dim)
    first = jnp.broadcast_to(weights, (batch, *weights.shape))
    _, y = jax.lax.scan(jax.checkpoint(functools.partial(jax.lax.scan, step)), first, chunks)
    return y.reshape(length, batch, heads, dim).swapaxes(0, 1)
