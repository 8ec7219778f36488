"""JAX's own checks. The whole suite runs with strict promotion of dtypes and ranks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_attn
from jax_attn import MaskedBatch, batched, models
from tests.support.layers import assert_close, normal

X = normal(2, 9, 2, 4)
REAL = np.arange(9) < np.array([[9], [0]])
WEIGHTS = normal(2, 4, 16)


def windowed(x, **options):
    return jax_attn.windowed_attention(x, x, x, 2, **options)


def neighborhood(x, **options):
    return jax_attn.neighborhood_attention(x, x, x, (3,), **options)


def recurrence(x, **options):
    return jax_attn.self_referential_attention(x, WEIGHTS, **options)


each_operation = pytest.mark.parametrize("operation", [windowed, neighborhood, recurrence])


def gradient(function):
    return jax.grad(lambda x: function(x).astype(jnp.float32).sum())


@each_operation
def test_a_nan_is_reported(operation):
    huge = np.float32(1e30 if operation != recurrence else 3e38) * np.sign(X)
    for function in (operation, jax.jit(operation), gradient(operation)):
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
            function(huge)


@pytest.mark.parametrize("operation", [windowed, recurrence])
def test_padding_is_no_nan_or_infinity(operation, backend_name):
    function = gradient(functools.partial(operation, token_mask=REAL, backend=backend_name))
    with jax.debug_nans(True), jax.debug_infs(True):
        got = [function(X), jax.jit(function)(X)]
    assert_close(got[0], got[1])


def small_models(dtype):
    options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    text = models.LongformerConfig(vocab_size=9, num_hidden_layers=1, window=2, **sizes)
    image = models.NATConfig(embed_dim=8, depths=(1, 1), num_heads=(1, 2), kernel_size=3)
    ids = np.array([[0, 5, 2, 2, 6, 2, 1]], np.int32)
    heads = "MaskedLM", "SequenceClassification", "QuestionAnswering"
    return [
        *((getattr(models, f"LongformerFor{x}")(text, **options), ids, ids != 1) for x in heads),
        (models.NAT(image, **options), normal(1, 16, 16, 3)),
        (models.SRWM(3, 2, num_layers=1, num_heads=2, hidden_features=8, **options), X[0, ..., :3]),
    ]


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_models_train_with_no_leak_and_no_promotion(dtype):
    def loss(model, *inputs):
        return jax.tree.leaves(model(*inputs))[0].astype(jnp.float32).sum()

    def step():
        return [nnx.grad(loss)(*each) for each in small_models(dtype)]

    with jax.checking_leaks(), jax.debug_key_reuse(True), jax.enable_checks(True):
        gradients = jax.eval_shape(step)
    assert {x.dtype.name for x in jax.tree.leaves(gradients)} == {"float32"}


def test_masked_batches_leak_no_tracer(backend_name):
    def function(x):
        return windowed(x[1:], backend=backend_name).sum()

    def total(data):
        return batched(function)(MaskedBatch(data, np.array([[9], [4]]))).sum()

    with jax.checking_leaks(), jax.enable_checks(True):
        assert jax.eval_shape(jax.grad(total), X).shape == X.shape
