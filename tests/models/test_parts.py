"""The ordinary layers, where they differ from Flax's for the sake of speed."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_attn
from jax_attn._core import linear
from jax_attn.models._parts import ACTIVATIONS
from tests.support.layers import assert_close, normal, randomize


@pytest.mark.parametrize("order", [0, 1, 2])
def test_gelu_and_its_derivatives(order):
    ours, exact = ACTIVATIONS["gelu"], lambda x: jax.nn.gelu(x, approximate=False)
    for _ in range(order):
        ours, exact = jax.grad(ours), jax.jacfwd(exact)
    x = jnp.linspace(-12, 12, 97)
    assert_close(jax.vmap(ours)(x), jax.vmap(exact)(x))


@pytest.mark.parametrize("batch", [(), (3, 2)])
def test_projections_on_one_cpu_are_products_of_matrices(batch, monkeypatch):
    layer = jax_attn.NeighborhoodAttention(2, 6, kernel_size=(3, 3), head_dim=4, rngs=nnx.Rngs(0))
    graph, state = nnx.split(randomize(layer))
    x = normal(*batch, 5, 7, 6)

    def step(is_alone):
        monkeypatch.setattr(linear, "_is_on_one_cpu", lambda: is_alone)
        gradient = jax.grad(lambda state, x: jnp.sin(nnx.merge(graph, state)(x)).sum(), (0, 1))
        traced = jax.jit(gradient).trace(state, x)
        ranks = {
            dims.count(",") + 1
            for dims in re.findall(r"\[([\d,]*)\] = dot_general", str(traced.jaxpr))
        }
        return ranks, traced.lower().compile()(state, x)

    (ranks, got), (other_ranks, want) = step(True), step(False)
    assert ranks == {2} != other_ranks
    assert_close(got, want)


def test_symbolic_sizes_keep_their_axes_on_one_cpu(monkeypatch):
    monkeypatch.setattr(linear, "_is_on_one_cpu", lambda: True)
    layer = randomize(jax_attn.WindowedAttention(2, 6, window=2, rngs=nnx.Rngs(0)))
    examples = [normal(n, 6) for n in (3, 8)]
    outputs = jax_attn.batched(lambda x: layer(x))(jax_attn.MaskedBatch.from_list(examples))
    for got, x in zip(outputs.to_list(), examples, strict=True):
        assert_close(got, layer(x))
