"""Every model trains, and is saved and restored by Orbax."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from jax_attn import models
from tests.models import test_longformer, test_nat
from tests.support.layers import normal

TEXT = dataclasses.replace(test_longformer.TINY, num_hidden_layers=1, initializer_range=0.3)
IMAGE = dataclasses.replace(
    test_nat.TINY, layer_scale_init_value=0.5, qkv_bias=False, initializer_range=0.3
)
SIZES = {"num_layers": 1, "num_heads": 2, "hidden_features": 8, "dropout_rate": 0.1}
MODELS = {
    "longformer": (
        lambda **options: models.LongformerForSequenceClassification(TEXT, **options),
        test_longformer.PAIRS,
    ),
    "nat": (lambda **options: models.NAT(IMAGE, **options), normal(2, 16, 16, 3)),
    "srwm": (lambda **options: models.SRWM(5, 3, **SIZES, **options), normal(2, 9, 5)),
}

run = nnx.jit(lambda model, x: model(x))


@pytest.mark.parametrize("name", MODELS)
def test_train_save_and_restore(name, tmp_path):
    make, x = MODELS[name]
    model = make(rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)

    def loss(model):
        return -jax.nn.log_softmax(model(x))[..., 1].mean()

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    losses = [step(model, optimizer) for _ in range(40)]
    assert np.mean(losses[-5:]) < losses[0] / 2

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
        restored = make(rngs=nnx.Rngs(1))
        nnx.update(restored, checkpointer.restore(tmp_path / "state", nnx.state(restored)))
    # Dropout is on, and goes on from where it was.
    np.testing.assert_array_equal(run(restored, x), run(model, x))


@pytest.mark.parametrize("name", MODELS)
def test_activations_have_the_models_dtype(name):
    make, x = MODELS[name]
    out = nnx.eval_shape(lambda: make(dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(x))
    assert out.dtype == jnp.bfloat16
