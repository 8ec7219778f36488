"""`dot_product_attention`, `merge_attentions` and `rotary`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, note, settings

import jax_attn
from tests.support.backends import selected
from tests.support.layers import assert_close, normal
from tests.support.random_cases import broadcasting, generators, maybe


def random_call(random):
    """The arguments with gradients, and the others."""
    rng = np.random.default_rng(random.randrange(2**16))
    batch, kv_heads, dim = (
        random.choice([(), (1,), (3,)]),
        random.randint(1, 2),
        random.randint(1, 9),
    )
    heads, queries = kv_heads * random.randint(1, 3), random.randint(1, 70)
    keys = random.choice([queries, random.randint(1, 70), random.randint(1, 70)])
    pairs = (*(batch or (1,)), heads, queries, keys)
    shapes = {"query": (*batch, queries, heads, dim), "key": (*batch, keys, kv_heads, dim)}
    shapes |= {"value": shapes["key"], "bias": maybe(random, broadcasting(random, pairs))}
    inputs = {n: rng.standard_normal(s, np.float32) for n, s in shapes.items() if s is not None}
    options = {
        "mask": maybe(random, np.asarray(rng.random(broadcasting(random, pairs)) < 0.8)),
        "is_causal": random.random() < 0.5,
        "query_seq_lengths": maybe(random, rng.integers(0, queries + 2, pairs[:1], np.int32)),
        "key_value_seq_lengths": maybe(random, rng.integers(0, keys + 2, pairs[:1], np.int32)),
        "local_window_size": maybe(random, random.choice([random.randint(0, 40), (9, 0), (0, 2)])),
    }
    if scale := maybe(random, random.uniform(-1, 1)):
        random.choice([inputs, options])["scale"] = np.float32(scale)
    note(str(jax.tree.map(lambda x: np.shape(x) or x, (inputs, options))))
    return inputs, options


def assert_equals_jax_nns(random):
    inputs, options = random_call(random)

    def step(attention, inputs, cotangent):
        attend = functools.partial(attention, **options, return_residual=True)
        (out, residual), pull_back = jax.vjp(lambda inputs: attend(**inputs), inputs)
        sees = residual > -1e30  # where nothing is seen, jax.nn averages all values
        # jax.nn stops the residual's gradient. The test of merging residuals holds ours.
        unused = jnp.zeros_like(residual)
        (gradients,) = pull_back((jnp.where(sees[..., None], cotangent, 0), unused))
        return out, residual, gradients, sees

    cotangent = normal(*inputs["query"].shape)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        out, lse, gradients, sees = jax.jit(step, static_argnums=0)(
            jax.nn.dot_product_attention, inputs, cotangent
        )
    want = np.where(np.asarray(sees)[..., None], out, 0), np.where(sees, lse, -np.inf), gradients
    for target in ("cpu", random.choice(["xla", "cuda-highest"])):
        with selected(target) as backend:
            ours = functools.partial(jax_attn.dot_product_attention, backend=backend)
            got = jax.device_get(jax.jit(step, static_argnums=0)(ours, inputs, cotangent)[:3])
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            # A scalar's gradient sums the rounding of every pair.
            tolerance = 2e-5 if np.size(b) > 1 else 1e-3
            np.testing.assert_allclose(a, b, rtol=2e-5, atol=tolerance, strict=True, err_msg=target)


@settings(max_examples=6)
@given(generators)
def test_it_equals_jax_nns_in_every_argument_and_gradient(random):
    assert_equals_jax_nns(random)


@pytest.mark.slow
@settings(max_examples=3 * settings().max_examples)
@given(generators)
def test_many_more_calls_equal_jax_nns(random):
    assert_equals_jax_nns(random)


@pytest.mark.parametrize(("queries", "keys"), [(3, 0), (0, 3)])
def test_no_keys_or_no_queries(queries, keys, backend_name):
    def attend(*qkv):
        bias = np.zeros((queries, keys), np.float32)
        return jax_attn.dot_product_attention(*qkv, bias, backend=backend_name)

    qkv = normal(2, queries, 2, 4), normal(2, keys, 1, 4), normal(2, keys, 1, 4)
    out, pull_back = jax.vjp(attend, *qkv)
    assert out.shape == qkv[0].shape
    assert not any(x.any() for x in (out, *pull_back(qkv[0])))


def test_key_range_narrows_what_the_other_arguments_show(backend_name):
    q, k = normal(2, 9, 2, 4), normal(2, 6, 1, 4)
    start, keys = np.array([0, 3, 3, 1, 9, -4, 2, 0, 5]), np.arange(6)
    attend = functools.partial(jax_attn.dot_product_attention, q, k, k, backend=backend_name)
    in_range = (start[:, None] <= keys) & (keys < start[:, None] + 3)
    for options in ({}, {"is_causal": True, "key_value_seq_lengths": np.array([6, 4])}):
        want = attend(mask=in_range, **options)
        assert_close(attend(key_range=(start, start + 3), **options), want)


def test_it_takes_every_argument_of_jax_nns():
    ours, theirs = (
        inspect.signature(f.dot_product_attention).parameters.values() for f in (jax_attn, jax.nn)
    )
    described = [[(p.name, p.kind, p.default) for p in each] for each in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]


@pytest.mark.parametrize(
    ("implementation", "is_fused"), [(None, True), ("cudnn", True), ("xla", False)]
)
def test_implementation_chooses_between_a_fused_kernel_and_xla(implementation, is_fused):
    qkv = normal(3, 2, 7, 2, 4)
    attend = functools.partial(jax_attn.dot_product_attention, implementation=implementation)
    assert ("@jax_attn" in jax.jit(attend).lower(*qkv).as_text()) == is_fused
    with jax.numpy_dtype_promotion("standard"):
        assert_close(attend(*qkv), jax.nn.dot_product_attention(*qkv))


def test_the_residual_has_the_queries_dtype():
    x = jnp.ones((3, 1, 4), jnp.bfloat16)
    out, residual = jax_attn.dot_product_attention(x, x, x, return_residual=True)
    assert (out.dtype, residual.dtype, residual.shape) == (x.dtype, x.dtype, (3, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_seq_lengths": [1]}, r"query_seq_lengths must have shape \[\*batch\] = \(2,\)"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, "key_value_seq_lengths must hold integers"),
        ({"local_window_size": -1}, "local_window_size must be at least 0"),
        ({"mask": np.ones((5, 3), bool)}, r"\(2, 1, 3, 5\), got shape \(5, 3\)"),
        ({"implementation": "cuda"}, "must be 'xla', 'cudnn' or None.* use backend"),
        ({"implementation": "cudnn", "backend": "xla"}, "ask for different kernels"),
        ({"implementation": "xla", "backend": "cpu"}, "ask for different kernels"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_attn.dot_product_attention(normal(2, 3, 1, 4), *[normal(2, 5, 1, 4)] * 2, **options)


def test_merged_parts_equal_the_whole_with_their_gradients():
    attend = functools.partial(
        jax_attn.windowed_attention, window=2, token_mask=np.arange(9) != 4, return_lse=True
    )

    def in_parts(*qkv):
        parts = [attend(*qkv, key_range=ends) for ends in [(0, 3), (3, 4), (4, None)]]
        return jax_attn.merge_attentions(*zip(*parts, strict=True))

    def step(function):
        results, pull_back = jax.vjp(function, *normal(3, 9, 2, 4))
        return results, pull_back((normal(9, 2, 4), normal(9, 2)))

    got, want = (jax.jit(step, static_argnums=0)(f) for f in (in_parts, attend))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6, equal_nan=False, strict=True)
    assert got[0][1][4].tolist() == [-np.inf] * 2


def test_residuals_merge_with_the_gradients_of_one_attention():
    def in_halves(query, key, value):
        attend = functools.partial(jax_attn.dot_product_attention, query, return_residual=True)
        parts = [attend(key[half], value[half]) for half in (slice(4), slice(4, None))]
        return jax_attn.merge_attentions(*zip(*parts, strict=True))[0]

    got, want = (
        jax.vjp(function, *normal(3, 9, 2, 4))[1](normal(9, 2, 4))
        for function in (in_halves, jax_attn.dot_product_attention)
    )
    assert_close(got, want)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("which", ["outs", "lses"])
def test_merging_keeps_a_nan_to_its_row_and_to_the_loss_that_uses_it(which, bad):
    clean = {"outs": normal(3, 4, 2), "lses": normal(3, 4)}
    spoilt = {name: x.copy() for name, x in clean.items()}
    spoilt[which][1, 2] = bad

    def merged(parts):
        return jax_attn.merge_attentions(list(parts["outs"]), list(parts["lses"]))

    def gradients(parts, rows):
        return jax.grad(lambda parts: sum(x[rows].sum() for x in merged(parts)))(parts)

    others = np.array([0, 1, 3])
    assert np.isnan(merged(spoilt)[0]).all(1).tolist() == [False, False, True, False]
    assert_close(gradients(spoilt, others), gradients(clean, others))
    assert np.isnan(gradients(spoilt, slice(None))["lses"][:, 2]).all()


@pytest.mark.parametrize("start", [2**17, 2**24, 2**31 - 9, -(2**31)])
def test_rotary_scores_are_the_same_at_any_position(start):
    def scores(positions):
        q, k = jax.jit(jax_attn.rotary())(normal(8, 1, 64), normal(8, 1, 64, seed=1), positions)
        return np.einsum("qhd,khd->qk", q, k)

    at = np.arange(8, dtype=np.int32)[:, None]
    np.testing.assert_allclose(scores(at + np.int32(start)), scores(at), atol=2e-5)
    if start == 2**17:
        np.testing.assert_allclose(scores(np.float32(at + start + 0.5)), scores(at), atol=2e-5)


def test_merging_ignores_a_part_that_saw_nothing_and_keeps_the_dtype():
    outs = list(jnp.asarray([[np.nan], [2], [4]], jnp.bfloat16))
    out, lse = jax_attn.merge_attentions(outs, [-np.inf, 1e4, 1e4])
    assert (out.dtype, out.tolist(), lse.dtype) == (jnp.bfloat16, [3], jnp.float32)
    with pytest.raises(ValueError, match="equally long"):
        jax_attn.merge_attentions(outs, [0.0])
    with pytest.raises(ValueError, match=r"lses\[1\] must have shape .* = \(\), got \(1,\)"):
        jax_attn.merge_attentions(outs, [0.0, [0.0], 0.0])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_turns_each_share_by_its_own_axis(interleaved):
    x, positions = normal(3, 5, 2, 10), 9 * normal(3, 5, 2)
    query, key = jax_attn.rotary(50.0, dims=8, interleaved=interleaved)(x, x[..., :1, :], positions)
    want = x.copy()
    for axis, pair in np.ndindex(2, 2):
        a, b = 4 * axis + np.array([2 * pair, 2 * pair + 1] if interleaved else [pair, pair + 2])
        z = (x[..., a] + 1j * x[..., b]) * np.exp(1j * positions[..., [axis]] * 50 ** (-pair / 2))
        want[..., a], want[..., b] = z.real, z.imag
    assert_close((query, key), (want, want[..., :1, :]))


def test_rotary_refuses_what_it_cannot_share_and_compares_by_value():
    x = normal(5, 2, 6)
    with pytest.raises(ValueError, match=r"multiple of 2 \* 2.*head_dim=6; got 6"):
        jax_attn.rotary()(x, x, np.zeros((5, 2)))
    with pytest.raises(ValueError, match=r"positions\[..., None\]"):
        jax_attn.rotary()(x, x, np.arange(5))
    with pytest.raises(ValueError, match=r"could be \[\*batch, \*tokens\].*positions\[..., None\]"):
        jax_attn.rotary()(*[normal(1, 8, 2, 16)] * 2, np.arange(8)[None])
    with pytest.raises(ValueError, match="must fit int32"):
        jax_attn.rotary()(x, x, np.full((5, 1), 2**31))
    assert jax_attn.rotary(100) == jax_attn.rotary(100.0) != jax_attn.rotary()
