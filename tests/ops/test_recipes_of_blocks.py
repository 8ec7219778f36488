"""The recipes of docs/blocks.md as the page has them. Their dense forms choose in plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import pages
from tests.support.recipes import assert_same_with_gradients, dense_attention

LENGTH, SIZE, HEADS = 40, 4, 4
AT = np.arange(LENGTH)
BLOCK, IS_CAUSAL = AT // SIZE, AT[:, None] >= AT
Q, K, V = np.random.default_rng(0).standard_normal((3, 2, LENGTH, HEADS, 8), np.float32)


@pytest.fixture(scope="module")
def page():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield pages.run("blocks.md")


def means(x):
    return jnp.stack([x[:, block == BLOCK].mean(1) for block in range(LENGTH // SIZE)], 1)


def highest(score_of, candidates, count):
    return sorted(candidates, key=lambda block: -score_of[block])[:count]


def test_big_bird(page):
    def recipe(*qkv):
        return page.big_bird(*qkv, jax.random.key(0), SIZE, random_blocks=2)

    one_hot = np.broadcast_to(np.eye(LENGTH, dtype=np.float32)[:, None], (2, LENGTH, HEADS, LENGTH))
    sees = np.asarray(jax.jit(recipe)(Q, K, one_hot))[0].swapaxes(0, 1) > 0
    blocks = sees[:, ::SIZE, ::SIZE]
    np.testing.assert_array_equal(sees, blocks[:, BLOCK][..., BLOCK])
    assert blocks[:, [0, -1]].all()
    for i in range(1, 9):
        fixed = sorted({0, i - 1, i, i + 1, 9})
        assert blocks[:, i, fixed].all()
        assert (blocks[:, i].sum(-1) == len(fixed) + 2).all()
    assert (blocks[0] != blocks[1]).any()
    assert_same_with_gradients(recipe, lambda *qkv: dense_attention(*qkv, sees), Q, K, V)


def test_best_cubes(page):
    grid = (2, 4, 6)
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 48, 3, 8), np.float32)
    cube = np.ravel_multi_index(np.indices(grid).reshape(3, -1) // 2, (1, 2, 3))
    sees = np.zeros((2, 3, 48, 48), bool)
    for b, h, i in np.ndindex(2, 3, 48):
        scores = [q[b, cube == cube[i], h].mean(0) @ k[b, cube == c, h].mean(0) for c in range(6)]
        sees[b, h, i] = np.isin(cube, highest(scores, range(6), 2))

    def recipe(*qkv):
        videos = (x.reshape(2, *grid, 3, -1) for x in qkv)
        return page.best_cubes(*videos, count=2, side=2).reshape(2, 48, 3, -1)

    assert_same_with_gradients(recipe, lambda *qkv: dense_attention(*qkv, sees), q, k, v[..., :5])


def test_moba(page):
    sees, summaries = np.zeros((2, HEADS, LENGTH, LENGTH), bool), np.asarray(means(K))
    for b, h, i in np.ndindex(2, HEADS, LENGTH):
        earlier = highest(summaries[b, :, h] @ Q[b, i, h], range(BLOCK[i]), 2)
        sees[b, h, i] = np.isin(BLOCK, [*earlier, BLOCK[i]]) & IS_CAUSAL[i]
    assert_same_with_gradients(
        lambda *qkv: page.moba(*qkv, SIZE, 3), lambda *qkv: dense_attention(*qkv, sees), Q, K, V
    )


def test_nsa(page):
    k, v = K[:, :, :2], V[:, :, :2]
    is_finished = AT[SIZE - 1 :: SIZE] <= AT[:, None]
    sees, summaries = np.zeros((2, HEADS, LENGTH, LENGTH), bool), np.asarray(means(k))
    for b, h, i in np.ndindex(2, 2, LENGTH):
        weights = np.exp(Q[b, i, 2 * h : 2 * h + 2] @ summaries[b, is_finished[i], h].T / 8**0.5)
        weights = (weights / weights.sum(-1, keepdims=True)).sum(0)
        blocks = [0, BLOCK[i], *highest(weights, range(1, BLOCK[i]), 2)]
        sees[b, 2 * h : 2 * h + 2, i] = np.isin(BLOCK, blocks) & IS_CAUSAL[i]

    def dense(q, k, v, gates):
        branches = (
            dense_attention(q, means(k), means(v), is_finished),
            dense_attention(q, k, v, sees),
            dense_attention(q, k, v, IS_CAUSAL & (AT[:, None] - 5 <= AT)),
        )
        return sum(gates[..., n, None] * out for n, out in enumerate(branches))

    gates = np.random.default_rng(1).random((2, LENGTH, HEADS, 3), np.float32)
    assert_same_with_gradients(lambda *x: page.nsa(*x, SIZE, 4, 5), dense, Q, k, v, gates)


def test_cross_attention_between_packed_sequences():
    query_ids = np.array([[0] * 9 + [1] * 1 + [2] * 20 + [4] * 10, [7] * 40])
    key_ids = np.array([[0] * 3 + [2] * 11 + [3] * 2 + [4] * 7, [5] * 4 + [7] * 19])
    sees = query_ids[:, None, :, None] == key_ids[:, None, None]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        recipe = pages.run("recipes.md").packed_cross_attention
    assert_same_with_gradients(
        lambda *qkv: recipe(*qkv, query_ids, key_ids),
        lambda *qkv: dense_attention(*qkv, sees),
        *(Q, K[:, :23], V[:, :23]),
    )
