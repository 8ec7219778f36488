"""The recipes of docs/halves.md as the page has them, each beside its dense form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.support import pages
from tests.support.layers import normal
from tests.support.recipes import assert_same_with_gradients, dense_scores, dense_sums

LENGTH, HEADS, DIM, WINDOW = 29, 3, 8, 6
DISTANCE = np.arange(LENGTH) - np.arange(LENGTH)[:, None]
IN_WINDOW = abs(DISTANCE) <= WINDOW
REAL = np.array([[LENGTH], [17]]) > np.arange(LENGTH)
Q, K, V = np.random.default_rng(0).standard_normal((3, 2, LENGTH, HEADS, DIM), np.float32)


@pytest.fixture(scope="module")
def page():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield pages.run("halves.md")


def test_shaw(page):
    def dense(q, k, v, embeddings):
        bias = jnp.einsum("bqhd,qkd->bhqk", q, embeddings[DISTANCE.clip(-4, 2) + 4]) / DIM**0.5
        scores = jnp.where(IN_WINDOW & REAL[:, None, None], dense_scores(q, k) + bias, -1e30)
        return dense_sums(jax.nn.softmax(scores), v) * REAL[..., None, None]

    def recipe(*arrays):
        return page.shaw(*arrays, WINDOW, left=4, right=2, token_mask=REAL)

    assert_same_with_gradients(recipe, dense, Q, K, V, normal(7, DIM))


def test_sigmoid_attention(page):
    def dense(q, k, v):
        return dense_sums(jax.nn.sigmoid(dense_scores(q, k) - np.log(13)) * IN_WINDOW, v)

    assert_same_with_gradients(lambda *qkv: page.sigmoid_attention(*qkv, WINDOW), dense, Q, K, V)


def test_qk_clip(page):
    q = Q * np.float32([[1], [50], [200]])

    def largest(q):
        return np.where(IN_WINDOW & (DISTANCE <= 0), dense_scores(q, K), -np.inf).max((0, 2, 3))

    factors = np.asarray(page.qk_clip_factors(q, K, WINDOW))
    assert largest(q)[0] < 100 < min(largest(q)[1:])
    np.testing.assert_allclose(largest(q * factors[:, None]), np.minimum(largest(q), 100), 1e-5)


def test_every_querys_weights(page):
    weights, matrix = page.weights_and_matrix(Q, K, WINDOW)
    want = jax.nn.softmax(jnp.where(IN_WINDOW, dense_scores(Q, K), -jnp.inf)).swapaxes(1, 2)
    np.testing.assert_allclose(matrix, want, atol=1e-6)
    np.testing.assert_allclose(weights[:, 10], want[:, 10, :, 4:17], atol=1e-6)


def test_correlation(page):
    def dense(first, second):
        padded = jnp.pad(second, [(0, 0), (2, 2), (2, 2), (0, 0)])
        moved = [padded[:, y : y + 6, x : x + 9] for y in range(5) for x in range(5)]
        return jnp.stack([(first * each).mean(-1) for each in moved], -1)

    frames = np.random.default_rng(0).standard_normal((2, 2, 6, 9, 5), np.float32)
    assert_same_with_gradients(lambda *frames: page.correlation(*frames, 2), dense, *frames)


@pytest.mark.upstream
def test_shaw_is_the_attention_of_w2v_bert(page):
    import torch
    from transformers import Wav2Vec2BertConfig
    from transformers.models.wav2vec2_bert.modeling_wav2vec2_bert import Wav2Vec2BertSelfAttention

    torch.manual_seed(0)
    config = Wav2Vec2BertConfig(hidden_size=HEADS * DIM, num_attention_heads=HEADS)
    left, right = config.left_max_position_embeddings, config.right_max_position_embeddings
    layer = Wav2Vec2BertSelfAttention(config).eval().requires_grad_(False)
    x, real = 3 * torch.randn(2, 150, HEADS * DIM), torch.arange(150) < torch.tensor([[150], [90]])
    want = layer(x, torch.where(real, 0.0, -torch.inf)[:, None, None])[0]

    projections = (layer.linear_q, layer.linear_k, layer.linear_v)
    qkv = (project(x).unflatten(-1, (HEADS, DIM)).numpy() for project in projections)
    embeddings = layer.distance_embedding.weight.numpy()
    out = page.shaw(*qkv, embeddings, 149, left, right, token_mask=real.numpy())
    got = layer.linear_out(torch.from_numpy(np.array(out)).flatten(2))
    np.testing.assert_allclose(got[real], want[real], atol=1e-5)


@pytest.mark.upstream
def test_slots_are_those_of_longformers_own_products():
    import torch
    from transformers import LongformerConfig
    from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

    config = LongformerConfig(attention_window=[12], hidden_size=24, num_attention_heads=HEADS)
    layer = LongformerSelfAttention(config, layer_id=0)
    q, k, v = (torch.tensor(x[:, :24]) for x in (Q, K, V))
    scores = layer._sliding_chunks_query_key_matmul(q, k, WINDOW)
    out = layer._sliding_chunks_matmul_attn_probs_value(scores.softmax(-1), v, WINDOW)

    ours = jax_attn.windowed_qk(q.numpy(), k.numpy(), WINDOW, scale=1)
    np.testing.assert_allclose(ours, scores, atol=1e-5)
    ours = jax_attn.windowed_av(jax.nn.softmax(ours), v.numpy(), WINDOW)
    np.testing.assert_allclose(ours, out, atol=1e-5)
