"""Each rule against a loop over examples of random sizes, in values and gradients.

`pytest --hypothesis-profile=thorough` tries more sizes, and new ones each time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_attn
from jax_attn import batched
from tests.support.layers import normal
from tests.support.ragged import assert_equals_loop, examples

W = 0.5 * normal(4, 4)


def convolve(w, x, size, stride=1, padding="SAME", **options):
    axes = x.ndim - 1
    kernel = jnp.stack([w * (i - 1.3) for i in range(size**axes)]).reshape(*[size] * axes, 4, 4)
    names = {1: ("NWC", "WIO", "NWC"), 2: ("NHWC", "HWIO", "NHWC")}[axes]
    return lax.conv_general_dilated(
        x[None], kernel, (stride,) * axes, padding, dimension_numbers=names, **options
    )[0]


def cell(w, h, x):
    """Its derivative is NaN at zeros."""
    h = jnp.tanh(h @ w + x / jnp.linalg.norm(x))
    return h, h * 2


@jax.custom_jvp
def round_through(x):
    return jnp.round(x)


round_through.defjvp(lambda x, t: (jnp.round(x[0]), t[0] + t[0].mean(0)[None]))


@jax.custom_vjp
def reverse_gradient(x, count):
    return x, count + 1


reverse_gradient.defvjp(
    lambda x, count: ((x, count + 1), x), lambda x, g: (-g[0][::-1] * x.max(0)[None], None)
)


def ids(x, count):
    return (jnp.abs(x[:, 0]) * 5).astype(int) % count


def heads(x):
    return x.reshape(*x.shape[:-1], 2, 2)


def attention(w, x, backend):
    q, k = heads(x @ w), heads(x)
    options = {"backend": backend, "dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}
    extra = {"additional_keys": k[1:], "additional_values": q[1:], "relative_bias": w[:2, :3]}
    return (
        jax_attn.windowed_attention(q, k, k, 1, global_mask=x[:, 0] > 1, **extra, **options),
        jax_attn.windowed_attention(q[:-1], k, k, 2, query_offset=jnp.array(0), **options),
        jax_attn.windowed_attention(q, k, k, 1, return_lse=True, **options)[1] * q[..., 0],
    )


def recurrence(w, x, backend):
    weights = jnp.tile(w, 2).reshape(2, 2, 8)
    weights = jnp.concatenate([weights, weights[..., :2]], -1)
    return jax_attn.self_referential_attention(
        heads(jnp.tanh(x)), weights, reset=~(x[:, 0] < 1), return_state=True, backend=backend
    )


KEY = jax.random.key(3)

# Of weights [4, 4] and a sequence [n, 4].
SEQUENCES = {
    "elementwise": lambda w, x: (
        jnp.log(jnp.abs(x)) * w[0] + w[1, 1] / jnp.sqrt(x**2 + 1),
        jnp.where(x > 0, x, w[2]).clip(w[3, 0], 2),
        nnx.gelu(x) + jax.nn.softplus(x * w[0]),
        x.shape[0] * w[0, 0],
    ),
    "singular where the padding is zero": lambda w, x: (
        jnp.linalg.norm(x @ w, axis=1),
        jnp.linalg.norm(jnp.diff(x, axis=0) @ w, axis=1),
        jnp.log(jnp.abs(x @ w)) @ w + (x @ w) ** -1 / 100 * w[0],
        jnp.exp(jnp.where(x != 0, x, -jnp.inf) * (x @ w)),
        jnp.exp(jnp.where(x == 0, 200.0, 0) + x @ w) * (x @ w),
    ),
    "along fixed axes": lambda w, x: (
        jnp.sort(x @ w, 1).T,
        lax.top_k(x, 2),
        jnp.cumsum(x, 1)[:, ::-1],
        jnp.split(jnp.tile(x, (1, 2)), 2, 1),
        jnp.stack([x, x * w[0]], 1),
        jnp.fft.rfft(x).real,
    ),
    "reductions": lambda w, x: [
        reduce(x * w[0], 0)
        for reduce in (jnp.sum, jnp.mean, jnp.var, jnp.prod, jnp.max, jnp.min, jax.nn.logsumexp)
    ],
    "discrete reductions": lambda w, x: (
        (x.argmax(0), x.argmin(0), (x > -1).all(0), (x > 1).any(0), (-ids(x, 7) - 1).max()),
        (ids(x, 7).min(), jnp.bitwise_and.reduce(ids(x, 7) | 4), (x < -1).max(), x.sum()),
    ),
    "softmax and matmul": lambda w, x: (
        jnp.tril(jax.nn.softmax(x @ w @ x.T)) @ x,
        jax.nn.log_softmax(x, 0),
        (x.T @ x, jnp.diagonal(x @ w @ x.T), jnp.tile(w[0], (x.shape[0], 2))),
        jax.nn.dot_product_attention(*[heads(x @ w)] * 3, is_causal=True),
    ),
    "cumulative": lambda w, x: [
        scan(x * w[0], reverse=reverse)
        for scan in (lax.cumsum, lax.cumlogsumexp, lax.cummax)
        for reverse in (False, True)
    ],
    "flips and slices": lambda w, x: (
        ((x @ w)[::-1], x[-1], x[0], x[1:], x[:-1], x[:3], x[-2:], x[::2], x[1::3, 1:3]),
        (jnp.roll(x, 1, 0), jnp.diff(x, axis=0), x[jnp.asarray(x.shape[0] // 2)]),
    ),
    "joins and padding": lambda w, x: (
        jnp.concatenate([w[:1], x, w, x[::2] * 2]),
        jnp.pad(x, ((2, 1), (1, 0)), constant_values=w[0, 0]),
        lax.pad(x, w[1, 1], [(1, -1, 2), (0, 0, 0)]),
        jnp.pad(x, ((0, 12 - x.shape[0]), (0, 0))),
        jnp.pad(x, ((-x.shape[0] % 4, 0), (0, 0))),
    ),
    "reshapes": lambda w, x: ((x @ w).ravel(), x.T.ravel(), x.reshape(2, -1), x.reshape(-1, 2)),
    "look-ups": lambda w, x: (
        w[ids(x, 6)],
        x.at[ids(x, 12)].get(mode="clip"),
        x + jnp.tile(w, (3, 1))[: x.shape[0]],
        x.at[ids(x, 12)].get(mode="fill", fill_value=3),
        jnp.take_along_axis(x, ids(x, 4)[:, None], 1),
        jax.nn.one_hot(ids(x, 4), 4) @ w,
        lax.dynamic_slice_in_dim(x, ids(x, 12)[0], 1),
    ),
    "updates": lambda w, x: (
        x.at[-1].set(w[0]).at[:, 1].add(x[:, 2]),
        x.at[ids(x, 12)].add(x * w[1]),
        (x.at[1:].set(x[:-1] @ w), x.at[:-1].add(x[1:]), x.at[1:].multiply(x[1:] * w[0])),
        jax.ops.segment_sum(x, ids(x, 3), 3),
        lax.dynamic_update_slice(x, w[:1], (5, 0)),
        lax.dynamic_update_slice(jnp.tile(w, (3, 1)), x, (4, 0)),
    ),
    "convolution": lambda w, x: (
        [convolve(w, x, size, stride) for size, stride in [(3, 1), (3, 2), (1, 2), (2, 3), (4, 3)]],
        convolve(w, x, 3, 1, "VALID"),
        convolve(w, x, 2, 2, "VALID"),
        convolve(w, x, 3, 1, [(4, 0)], rhs_dilation=(2,)),
        convolve(w, x, 3, 1, [(2, 1)], lhs_dilation=(2,)),
    ),
    "pooling": lambda w, x: (
        nnx.max_pool(x @ w, (3,), (2,), "SAME"),
        nnx.min_pool(x, (2,), (2,)),
        nnx.avg_pool(x, (4,), (3,), "SAME", count_include_pad=False),
        nnx.max_pool(x, (x.shape[0],)),
    ),
    "scan": lambda w, x: [
        lax.scan(functools.partial(cell, w), w[0], x, reverse=reverse) for reverse in (False, True)
    ],
    "scans within scans": lambda w, x: (
        lax.scan(lambda h, y: (h + jax.nn.softmax(x @ (y + h)) @ x, x @ h), w[0], x),
        lax.scan(lambda y, row: (y * row + y.mean(0), y.max()), x, w),
        lax.scan(lambda h, _: (jnp.tanh(h @ w), h), w[0], jnp.arange(x.shape[0])),
    ),
    "cond": lambda w, x: (
        lax.cond(x[0, 0] > 0, lambda: jnp.log(x[0, 0]) * x, lambda: (x @ w)[::-1]),
        lax.switch(x.shape[0] % 3, [jnp.sum, jnp.mean, jnp.max], x),
    ),
    "while": lambda w, x: (
        lax.while_loop(lambda y: (y**2).sum() > 1, lambda y: y / 2, lax.stop_gradient(x)),
        lax.fori_loop(0, x.shape[0], lambda i, n: n + ids(x, 9)[i], 0),
    ),
    "custom derivatives": lambda w, x: (
        round_through(x @ w),
        reverse_gradient(x * w[0], ids(x, 3)),
        jax.checkpoint(lambda x: jnp.tanh(x @ w).mean(0))(x),
    ),
    "a gradient within": lambda w, x: jax.grad(
        lambda w, x: jnp.sin(jnp.concatenate([w, x @ w]).cumsum(0)).mean() * x[1:].sum() * x[-1, 0],
        (0, 1),
    )(w, x),
    "random numbers": lambda w, x: (
        x * jax.random.normal(KEY, x.shape),
        jax.random.bernoulli(KEY, 0.5, x[None].shape),
        jax.random.uniform(KEY, (2, x.shape[0], x.shape[0])),
    ),
    **{
        f"{function.__name__} on {backend}": functools.partial(function, backend=backend)
        for function in (attention, recurrence)
        for backend in ("cpu", "xla")
    },
}

# Of an image [h, w, 4].
IMAGES = {
    "reductions and reshapes": lambda w, x: (
        (x.mean((0, 1)), (x @ w).max(1), x.reshape(-1, 4), x.swapaxes(0, 1)[::-1, 1:]),
        x.reshape(x.shape[1], x.shape[0], 2, 2),
        x + x.sum(0) * x.sum(1, keepdims=True),
    ),
    "convolution and pooling": lambda w, x: (
        convolve(w, x, 3, 2),
        nnx.max_pool(x, (2, 3), (2, 2), "SAME"),
    ),
    "neighborhoods": lambda w, x: (
        jax_attn.neighborhood_attention(heads(x @ w), heads(x), heads(x), (3, 2), stride=(2, 1)),
        jax_attn.neighborhood_attention(*[heads(x)] * 3, (2,), relative_bias=w[:2, :3]),
    ),
}

# Each size compiles the loop anew, so each batch has few.
seeded = settings(max_examples=max(settings().max_examples // 12, 1))
generators = st.randoms(use_true_random=True)


def check(function, shapes, seed, **padding):
    function = jax.numpy_rank_promotion("allow")(function)  # and not the rules
    lifted = batched(function, in_axes=(None, 0))
    assert_equals_loop(lifted, function, W, [examples(shapes, seed)], **padding)


@pytest.mark.parametrize("name", SEQUENCES)
@seeded
@given(generators)
def test_on_sequences(name, random):
    offset = list(SEQUENCES).index(name)  # one seed serves every name
    lengths = [1 + (random.randrange(2) + offset) % 2, 3 + (random.randrange(8) + offset) % 8]
    shapes = [(n, 4) for n in (*lengths, lengths[1])]
    check(SEQUENCES[name], shapes, random.randrange(2**16), pad_to=10)


@pytest.mark.parametrize("name", IMAGES)
@seeded
@given(generators)
def test_on_images(name, random):
    shapes = [(random.randint(1, 6), random.randint(1, 7), 4) for _ in range(2)]
    check(IMAGES[name], shapes, random.randrange(2**16), ragged_axes=(0, 1), pad_to=(6, 7))


def test_strided_same_padding_at_every_size():
    def function(x):
        return [convolve(W, x, size, stride) for size, stride in [(1, 3), (2, 2), (5, 3)]]

    xs = examples([(n, 4) for n in range(1, 8)])
    got = batched(function)(jax_attn.MaskedBatch.from_list(xs))
    for x, *results in zip(xs, *(y.to_list() for y in got), strict=True):
        for a, b in zip(results, jax.jit(function)(x), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5, strict=True)
