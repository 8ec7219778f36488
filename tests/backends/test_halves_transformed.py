"""The halves of an attention under JAX's transformations, and under ours."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn import reference
from tests.support import accuracy, cases, halves
from tests.support.layers import assert_close, normal
from tests.support.meshes import argument_specs, collectives, make_mesh, place
from tests.support.ragged import assert_equals_loop, examples

PRODUCTS = {f"jax_attn_{name}_product" for name in ("qk", "av", "avt")}
X = normal(2, 9, 2, 3)


def on_a_line(x, library=jax_attn, **backend):
    options = {"window": (2, 1), "dilation": (1, 2), **backend}
    scores = library.windowed_qk(x, jnp.sin(x[..., :1, :]), **options)
    return library.windowed_av(jax.nn.softmax(scores), jnp.cos(x), **options)


def on_an_image(table, x, **backend):
    scores = jax_attn.neighborhood_qk(x, jnp.sin(x), (3, 2), relative_bias=table, **backend)
    return jax_attn.neighborhood_av(jax.nn.softmax(scores), jnp.cos(x), (3, 2), **backend)


def targets(compiled):
    return re.findall(r'custom_call_target="(jax_attn\w+)"', compiled.as_text())


def _backwards(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def _forwards(function):
    return lambda x: jax.jvp(function, [x], [jnp.cos(x)])[1]


DERIVATIVES = {
    "forwards over backwards": lambda f: _forwards(_backwards(f)),
    "backwards over forwards": lambda f: _backwards(_forwards(f)),
    "backwards three times": lambda f: _backwards(_backwards(_backwards(f))),
    "hessian": lambda f: jax.hessian(lambda x: jnp.sin(f(x)).sum()),
    "checkpoint": lambda f: _backwards(jax.checkpoint(f)),
    "linearize": lambda f: lambda x: jax.linear_transpose(jax.linearize(f, x)[1], x)(x)[0],
    "vmap": lambda f: jax.vmap(_backwards(f), in_axes=3, out_axes=3),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_every_derivative_runs_on_the_kernels(name):
    x = normal(9, 2, 3, 2) if name == "vmap" else X[0] / 2
    compiled = jax.jit(DERIVATIVES[name](on_a_line)).lower(x).compile()
    assert set(targets(compiled)) == PRODUCTS
    assert " dot(" not in compiled.as_text()
    want = jax.jit(DERIVATIVES[name](functools.partial(on_a_line, library=reference)))(x)
    np.testing.assert_allclose(compiled(x), want, atol=1e-4 * abs(want).max(), equal_nan=False)


def test_a_second_derivative_on_xla():
    second = DERIVATIVES["forwards over backwards"]
    compiled = jax.jit(second(functools.partial(on_a_line, backend="xla"))).lower(X).compile()
    assert targets(compiled) == []
    np.testing.assert_allclose(compiled(X), jax.jit(second(on_a_line))(X), atol=1e-4)


def test_a_constant_input_costs_no_product():
    step = jax.grad(lambda q: jax_attn.windowed_qk(q, X, 2, fill=0.0).sum())
    assert targets(jax.jit(step).lower(X).compile()) == ["jax_attn_av_product"]


def test_vmap_over_one_input_or_a_mask():
    masks = np.arange(9) < np.array([[9], [4]])
    for in_axes in [(0, None, None), (None, 0, None), (None, None, 0)]:
        arrays = [x if axis == 0 else x[1] for x, axis in zip((X, X, masks), in_axes, strict=True)]
        got, want = (
            jax.vmap(lambda q, k, real, qk=qk: qk(q, k, 2, token_mask=real, fill=7), in_axes)
            for qk in (jax_attn.windowed_qk, reference.windowed_qk)
        )
        assert_close(jax.jit(got)(*arrays), jax.jit(want)(*arrays))


def test_a_policy_saves_a_half_by_its_name():
    def products(policy):
        step = jax.value_and_grad(lambda x: jax.checkpoint(on_a_line, policy=policy)(x).sum())
        return jax.jit(step).lower(X).as_text().count("@jax_attn_qk_product")

    saving = jax.checkpoint_policies.save_only_these_names("windowed_qk")
    assert products(saving) == products(None) - 1


def test_training_keeps_nothing_larger_than_the_scores(backend_name):
    def loss(q, k, v):
        scores = jax_attn.windowed_qk(q, k, 32, backend=backend_name)
        return (jax_attn.windowed_av(scores, v, 32, backend=backend_name) ** 2).sum()

    x = jax.ShapeDtypeStruct((2**17, 2, 64), jnp.float32)
    memory = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile().memory_analysis()
    scores = 4 * 2**17 * 2 * 65  # gathered windows would take 64 times that
    assert 0 < memory.temp_size_in_bytes < {"cpu": 3.1, "xla": 12}[backend_name] * scores


@pytest.mark.parametrize("shape", ["b, 9, 2, 3", "2, n, 2, 3"])
def test_export(shape):
    function = jax.jit(_backwards(functools.partial(on_a_line, backend="cpu")))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "f4")
    exported = jax.export.export(function, disabled_checks=jax_attn.export_checks())(symbolic)
    assert_close(exported.call(X), function(X))


SHARDED = {
    "windowed": lambda: cases.windowed(
        20, 3, batch=(4,), dilation=(1, 2, 3, 1), heads=4, kv_heads=2, segments=0.1, token_mask=0.9
    ),
    "neighborhood": lambda: cases.neighborhood(
        (6, 7), (3, 3), wrap=(False, True), sizes=[[6, 7], [2, 7]], heads=8, kv_heads=2, bias=True
    ),
}


@pytest.mark.parametrize(
    ("name", "kind", "kv_heads", "backend"),
    [
        ("windowed", "Auto", "model", "cpu"),
        ("windowed", "Explicit", None, "cpu"),
        ("windowed", "Explicit", "model", "xla"),
        ("neighborhood", "Auto", "model", "cpu"),
        ("neighborhood", "Explicit", "model", "cpu"),
    ],
)
def test_sharded_batch_and_heads_stay_where_they_are(name, kind, kv_heads, backend):
    case, mesh = halves.of(SHARDED[name]()), make_mesh(kind, data=2, model=2)
    inputs, data, cotangents = argument_specs(case, "data", heads="model", kv_heads=kv_heads)
    arguments = place(
        case.arguments, mesh, (inputs | {"weights": inputs["query"]}, data, cotangents)
    )
    compiled = accuracy.program(case, backend).lower(*arguments).compile()
    accuracy.assert_follows_rule(case, jax.device_get(compiled(*arguments)))
    # Keys that every device holds need their whole gradient there.
    gradients = [] if kv_heads else [case.inputs[name].size // 2 for name in ("key", "value")]
    moved = [each.size for each in collectives(compiled) if each.kind != "all-reduce"]
    assert moved == gradients


def test_a_shard_map_with_keys_that_every_device_has(backend_name):
    def scores(q, k):
        return jax_attn.windowed_qk(q, k, 2, fill=0.0, backend=backend_name)

    def gradients(function):
        return jax.jit(jax.grad(lambda q, k: jnp.sin(function(q, k)).sum(), (0, 1)))

    mesh, specs = make_mesh(model=2), (P(None, None, "model"), P())
    arrays = (X, X[:, ::-1, :1])
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(scores, in_specs=specs, out_specs=specs[0])
        got = jax.device_get(gradients(mapped)(*place(arrays, mesh, specs)))
    assert_close(got, gradients(scores)(*arrays))


def test_batched_sequences(backend_name):
    def one(scale, x):
        return on_a_line(scale * x, backend=backend_name)

    draws = [examples([(7, 2, 3), (2, 2, 3), (0, 2, 3)])]
    assert_equals_loop(
        lambda scale, x: jax_attn.batched(lambda x: one(scale, x))(x), one, 0.5, draws
    )


def test_batched_images():
    def lifted(table, x):
        return jax_attn.batched(functools.partial(on_an_image, table))(x)

    draws = [examples([(4, 7, 2, 3), (6, 1, 2, 3)])]
    assert_equals_loop(lifted, on_an_image, normal(2, 5, 3), draws, ragged_axes=(0, 1))
