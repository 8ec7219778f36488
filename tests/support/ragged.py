"""Compares a function of batches with a loop over the examples, with NaN in the padding."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn import MaskedBatch


def examples(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def poisoned(examples, ragged_axes=(0,), **options):
    batch = MaskedBatch.from_list(examples, ragged_axes, **options)
    real = MaskedBatch.from_list([np.ones(x.shape, bool) for x in examples], ragged_axes, **options)
    junk = np.nan if jnp.issubdtype(batch.data.dtype, jnp.floating) else 12345
    data = np.where(real.data, batch.data, np.asarray(junk, batch.data.dtype))
    return MaskedBatch(data, batch.sizes, ragged_axes)


def is_batch(x):
    return isinstance(x, MaskedBatch)


def by_example(tree):
    leaves = jax.tree.leaves(tree, is_leaf=is_batch)
    columns = [x.to_list() if is_batch(x) else list(np.asarray(x)) for x in leaves]
    return list(zip(*columns, strict=True))


def score(tree):
    """Tells every value from every other, and is the same for an example and a padded one."""
    total = 0.0
    for x in jax.tree.leaves(tree):
        if jnp.issubdtype(x.dtype, jnp.floating):
            total += jnp.sum(jnp.sin(x) + x * jnp.cos(x))
    return total


def assert_same(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = max(1, np.abs(b[np.isfinite(b)], dtype=np.float64).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * scale, equal_nan=False)


def assert_equals_loop(lifted, one, parameters, draws, **padding):
    """Both take `(parameters, x)`. Each draw is a list of examples, and all share one program."""

    def with_gradients(function):
        def loss(parameters, x):
            out = function(parameters, x)
            return score(out), out

        return jax.grad(loss, (0, 1), has_aux=True, allow_int=True)

    program, compiled = jax.jit(with_gradients(lifted)), None
    loop = jax.jit(with_gradients(one))
    for draw in draws:
        batch = poisoned(draw, **padding)
        compiled = compiled or program.lower(parameters, batch).compile()
        (d_parameters, d_batch), out = compiled(parameters, batch)
        gradients, outs = zip(*jax.device_get([loop(parameters, x) for x in draw]), strict=True)
        assert_same(by_example(out), outs)
        assert_same(d_parameters, jax.tree.map(lambda *xs: sum(xs), *(g[0] for g in gradients)))
        if d_batch.data.dtype != jax.float0:
            want = MaskedBatch.from_list([g[1] for g in gradients], **padding)
            assert_same(d_batch.data, want.data)
