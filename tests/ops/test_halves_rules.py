"""What the halves of an attention promise, apart from agreeing with their reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import reference
from tests.support import accuracy, cases, halves
from tests.support.errors import assert_raises_when_run
from tests.support.layers import normal

WHOLE = {
    "window": lambda: cases.windowed(
        37, (5, 2), heads=4, kv_heads=2, dilation=(1, 2, 3, 1), token_mask=0.8, segments=0.1
    ),
    "image": lambda: cases.neighborhood(
        (9, 8), (4, 3), stride=(2, 1), is_causal=(True, False), sizes=[[9, 8], [5, 2]], bias=True
    ),
    "sphere": lambda: cases.neighborhood(
        (5, 8), (3, 4), wrap=(False, True), dilation=(1, 2), finer=(1, 2), bias=True, scale=0.1
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_softmax_between_them_makes_the_whole(name):
    case = WHOLE[name]()
    family = case.operation.removesuffix("_attention")
    qk, av = (getattr(jax_attn, f"{family}_{half}") for half in ("qk", "av"))

    def attention(query, key, value, return_lse, **options):
        scores = qk(query, key, **options)
        shared = {n: x for n, x in options.items() if n not in ("relative_bias", "scale")}
        return av(jax.nn.softmax(scores), value, **shared), jax.nn.logsumexp(scores, -1)

    accuracy.assert_follows_rule(case, jax.device_get(case.program(attention)(*case.arguments)))


@pytest.mark.parametrize("library", [jax_attn, reference], ids=["kernels", "reference"])
def test_which_key_each_slot_holds(library):
    def keys_by_slot(qk, *grid, **options):
        key = jnp.arange(float(np.prod(grid))).reshape(*grid, 1, 1)
        return qk(jnp.ones_like(key), key, fill=-1, **options)[..., 0, :].tolist()

    window = keys_by_slot(library.windowed_qk, 5, window=(1, 2), dilation=2)
    assert window[:3] == [[-1, 0, 2, 4], [-1, 1, 3, -1], [0, 2, 4, -1]]
    image = keys_by_slot(library.neighborhood_qk, 3, 4, kernel_size=(2, 3))
    assert (image[0][0], image[2][3]) == ([0, 1, 2, 4, 5, 6], [5, 6, 7, 9, 10, 11])
    causal = keys_by_slot(library.neighborhood_qk, 4, kernel_size=(3,), is_causal=True)
    assert causal == [[0, -1, -1], [0, 1, -1], [0, 1, 2], [1, 2, 3]]
    periodic = keys_by_slot(library.neighborhood_qk, 4, kernel_size=(3,), wrap=True)
    assert (periodic[0], periodic[3]) == ([3, 0, 1], [2, 3, 0])


@pytest.mark.parametrize("fill", [0.0, -2.5, np.inf, np.nan])
def test_fill_is_neither_scaled_nor_biased_and_has_no_tangent(fill):
    x, table = normal(2, 1, 3), normal(1, 5)

    def scores(x, table):
        return jax_attn.neighborhood_qk(x, x, (3,), relative_bias=table, scale=3, fill=fill)

    got, tangent = jax.jvp(scores, [x, table], [x, table])
    np.testing.assert_array_equal(got[..., 2], np.full((2, 1), fill, np.float32))
    assert np.isfinite(got[..., :2]).all()
    assert tangent[..., :2].all()
    assert not tangent[..., 2].any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_token_reaches_only_those_that_it_meets(bad, backend):
    case = halves.of(cases.windowed(70, 3, batch=(), heads=1))
    arguments = jax.tree.map(np.copy, case.arguments)
    for x in (*(arguments[0][name] for name in ("query", "key", "value")), arguments[2][0]):
        x[20, 0, 1] = bad
    arguments[0]["weights"][50, 0, 3] = arguments[2][1][50, 0, 3] = bad
    got = jax.device_get(accuracy.program(case, backend)(*arguments))

    is_near = (abs(np.arange(70) - 20) <= 3) | (np.arange(70) == 50)
    for name, clean in accuracy.run(case, backend).items():
        np.testing.assert_allclose(got[name][~is_near], clean[~is_near], 2e-3, 2e-3, False, name)
        assert not np.isfinite(got[name][20]).all(), name


def test_dtypes():
    x = normal(5, 1, 4).astype("bfloat16")
    scores = jax_attn.windowed_qk(x, x, 1, fill=0.0)
    assert scores.dtype == np.float32
    assert jax_attn.windowed_av(scores, x, 1).dtype == x.dtype
    gradient = jax.grad(lambda w: jax_attn.windowed_av(w, x, 1).sum())(scores.astype("float16"))
    assert gradient.dtype == np.float16
    with jax.enable_x64():
        case = halves.of(cases.windowed(9, 2, dtype="float64"))
        accuracy.check(case, None)


X, W = np.zeros((2, 6, 4, 5), np.float32), np.zeros((2, 6, 4, 3), np.float32)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("windowed_qk", (X, X, None), {}, ValueError, r"both bounds.*\(left, 0\)"),
        ("windowed_av", (W, X, (2, None)), {}, ValueError, "both bounds"),
        ("windowed_av", (W, X, 2), {}, ValueError, r"left \+ right \+ 1 = 5 slots.*4, 3\)"),
        ("windowed_qk", (X, X, 2**29), {}, ValueError, "fewer than .* slots"),
        ("windowed_qk", (X, W, 1), {}, ValueError, "same head_dim"),
        ("windowed_qk", (X, X[:, :4], 1), {}, ValueError, "more queries than keys"),
        ("windowed_qk", (X, X[:1], 1), {}, ValueError, "same batch"),
        ("windowed_qk", (X, X[:, :, :3], 1), {}, ValueError, "multiple of those of key"),
        ("windowed_qk", (X, X.astype("float16"), 1), {}, TypeError, "key"),
        ("windowed_qk", (X, X, 1), {"fill": "0"}, TypeError, "fill"),
        ("windowed_qk", (X, X, 1), {"padding": 0}, TypeError, "Use fill"),
        ("windowed_qk", (X, X, 1), {"is_causal": True}, TypeError, r"window=\(w, 0\)"),
        ("windowed_av", (W, X, 1), {"token_mask": np.ones((2, 6), int)}, TypeError, "bool"),
        ("windowed_av", (W.astype(int), X, 1), {}, TypeError, "weights"),
        ("windowed_av", (W, X, 1), {"backend": "tpu"}, ValueError, "backend must be"),
        ("neighborhood_av", (W, X, (5,)), {}, ValueError, r"prod\(kernel_size\) = 5 slots"),
        ("neighborhood_qk", (X, X, (3, 3, 3)), {}, ValueError, "3 token axes"),
        ("neighborhood_qk", (X, X[:, :4], (3,)), {}, ValueError, "whole multiple"),
        ("neighborhood_qk", (X, X, (7,)), {"wrap": True}, ValueError, "wrap needs a fixed length"),
        ("neighborhood_qk", (X, X, (3,)), {"relative_bias": W[0, 0]}, ValueError, r"\(4, 5\)"),
        ("neighborhood_qk", (X, X, (3,)), {"rpb": W[0, 0]}, TypeError, "Use relative_bias"),
    ],
)
def test_errors(name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        getattr(jax_attn, name)(*arguments, **options)


@pytest.mark.parametrize("name", ["neighborhood_qk", "neighborhood_av"])
def test_sizes_beyond_the_grid_are_an_error_under_jit(name):
    half = jax.jit(lambda sizes: getattr(jax_attn, name)(W, W, (3,), sizes=sizes))
    assert_raises_when_run("sizes", half, np.array([[6], [7]]))
