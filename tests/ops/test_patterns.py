"""Sinks, ranges of keys, clipped tables, dense masks and biases, and finer queries."""

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._kernels.local.operands import Anchor
from jax_attn._kernels.local.ranges import query_bounds
from tests.ops.test_windowed import EVERYTHING, TINY
from tests.support import accuracy
from tests.support.cases import neighborhood, windowed
from tests.support.layers import normal

LEAST, MOST = -(2**31), 2**31 - 1


def blocks(length, size):
    start = np.arange(length) // size * size
    return start, start + size


def anywhere(*shape, keys):
    return np.random.default_rng(0).choice([LEAST, MOST, *range(-3, keys + 3)], (2, *shape))


def all_of_them(dtype, **others):
    return windowed(
        127,
        (33, None),
        dtype=dtype,
        sinks=True,
        max_distance=9,
        key_range=blocks(127, 50),
        mask=(2, 1, 127, 127),
        dense_bias=(6, 127, 127),
        **EVERYTHING | others,
    )


CASES = {
    "sinks": windowed(83, 9, sinks=True, dtype="bfloat16"),
    "sinks beside nothing": windowed(41, 3, sinks=True, key_range=(9, 20), token_mask=0.8),
    "sinks of one query on many keys": windowed(700, None, queries=1, sinks=True, **TINY),
    "sinks on an image": neighborhood((9, 11), (3, 5), sinks=True, sizes=[[9, 11], [4, 7]]),
    "prefix": windowed(101, None, key_range=(None, np.maximum(np.arange(101) + 1, [[40], [7]]))),
    "chunks": windowed(1100, None, key_range=blocks(1100, 90), is_causal=True, **TINY),
    "ranges in no order": windowed(
        397, None, key_range=anywhere(2, 397, keys=397), dilation=(1, 3), global_mask=0.05, dim=3
    ),
    "ranges of the last queries": windowed(90, 20, queries=33, key_range=anywhere(33, keys=90)),
    "global queries with empty ranges": windowed(
        9, 2, global_mask=0.4, key_range=(5, 5), sinks=True
    ),
    "clipped table": windowed(150, None, bias=True, max_distance=20),
    "table of one entry": windowed(45, 9, bias=True, max_distance=0, dilation=2, is_causal=True),
    "table beyond the window": windowed(45, (3, 40), bias=True, max_distance=12),
    "mask": windowed(75, None, mask=(2, 2, 75, 75), additional=3),
    "mask of keys": windowed(75, 30, mask=(2, 1, 1, 75), global_mask=0.1, dilation=(2, 1)),
    "mask of queries": windowed(37, 5, mask=(37, 1)),
    "mask of blocks": windowed(
        700, None, mask=np.equal.outer(*[np.arange(700) // 100] * 2), dense_bias=(700,), **TINY
    ),
    "bias": windowed(75, None, dense_bias=(2, 2, 75, 75), softcap=1.0, dtype="float16"),
    "bias that all share": windowed(75, 40, batch=(6,), dense_bias=(75, 75), kv_heads=1, dim=7),
    "bias of keys": windowed(37, 9, dense_bias=(2, 1, 37), global_mask=0.2, global_qkv=True),
    "bias of queries": windowed(37, 9, dense_bias=(2, 1, 37, 1), sinks=True),
    "bias of nothing": windowed(37, 9, dense_bias=(), additional=2),
    "a gap in the batch": windowed(
        9, 4, batch=(2, 3, 2), mask=(2, 1, 2, 1, 9, 9), dense_bias=(3, 1, 2, 9, 9)
    ),
    "dense, with fewer queries": windowed(
        60, 25, queries=7, query_offset=[0, 50], mask=(7, 60), dense_bias=(2, 7, 60), dilation=2
    ),
    "dense, with no examples": windowed(
        7, 2, batch=(0,), mask=(7, 7), dense_bias=(7, 7), sinks=True
    ),
    "dense, with no queries": windowed(
        7, 2, queries=0, query_offset=0, mask=(7,), dense_bias=(7,), key_range=(1, 3), sinks=True
    ),
    "finer line": neighborhood((23,), (5,), finer=(3,), stride=2, is_causal=True),
    "finer image": neighborhood(
        (6, 7),
        (3, 3),
        finer=(2, 3),
        heads=4,
        kv_heads=2,
        wrap=(False, True),
        sizes=[[6, 7], [4, 7]],
        token_mask=0.8,
        bias=True,
        sinks=True,
        dropout_rate=0.3,
        additional=2,
    ),
    "all of them": all_of_them("float32"),
    "all of them in 16 bits": all_of_them("bfloat16", dilation=1),
}


@pytest.mark.parametrize("name", CASES)
def test_feature(name, backend):
    accuracy.check(CASES[name], backend)


# The cpu kernel takes 1,024 keys at a time where there is a dense bias.
PANELS = windowed(
    1100, None, queries=40, query_offset=3, dense_bias=(40, 1100), mask=(1100,), sinks=True, dim=3
)


@pytest.mark.sampled
def test_a_dense_bias_over_several_panels(backend):
    accuracy.check(PANELS, backend)


def _with_hidden_nans():
    case = windowed(37, 6, mask=(37, 37), dense_bias=(2, 37, 37), sinks=True)
    apart = np.abs(np.subtract.outer(*[np.arange(37)] * 2))
    case.inputs["bias"][:, ~case.data["mask"] | (apart > 6)] = np.nan
    case.inputs["bias"][0, 5] = case.inputs["sinks"][0] = -np.inf
    return case


HIDDEN_NANS = _with_hidden_nans()


def test_a_hidden_pairs_bias_may_be_anything_and_a_sink_may_be_off(backend):
    accuracy.check(HIDDEN_NANS, backend)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_keys_bounds_hold_every_query_whose_range_has_it(is_ordered):
    ranges = np.sort(np.random.default_rng(0).integers(0, 40, (20, 2), np.int32), axis=1)
    ranges = np.sort(ranges, axis=0) if is_ordered else ranges
    queries, keys = np.arange(9, 29), np.arange(5, 35)[:, None]
    bounds = np.asarray(jax.jit(lambda x: query_bounds(x, Anchor(9, 5, 40), 30))(ranges))
    held = (bounds[:, :1] <= queries) & (queries < bounds[:, 1:])
    sees = (ranges[:, 0] <= keys) & (keys < ranges[:, 1])
    assert (held == sees).all() if is_ordered else held[sees].all()


FLAT, VALUES = np.zeros((4, 1, 1), np.float32), np.float32([1, 2, 4, 8]).reshape(4, 1, 1)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"sinks": np.log([6.0]), "scale": 5.0, "softcap": 0.1}, [1.5] * 4),
        ({"key_range": ([0, 1, 3, 2], [2, 9, 3, 3])}, [1.5, 14 / 3, 0, 4]),
        ({"relative_bias": np.log([[1.0, 2, 3]]), "max_distance": 1}, [4, 41 / 9, 5, 23 / 5]),
        ({"mask": np.array([True, False, False, True])}, [4.5] * 4),
        ({"bias": np.log([4.0, 2, 1, 1]), "softcap": 0.1}, [2.5] * 4),
    ],
)
@pytest.mark.parametrize("module", [jax_attn, jax_attn.reference])
def test_known_values(options, want, module):
    got = module.windowed_attention(FLAT, FLAT, VALUES, None, **options)
    np.testing.assert_allclose(got.ravel(), want, rtol=1e-6)


def test_finer_queries_are_coarse_ones_taken_apart():
    query, key, value = normal(6, 8, 2, 4), normal(3, 8, 2, 4), normal(3, 8, 2, 4, seed=1)
    got = jax_attn.neighborhood_attention(query, key, value, (2, 3))
    for row in range(2):
        want = jax_attn.neighborhood_attention(query[row::2], key, value, (2, 3))
        np.testing.assert_allclose(got[row::2], want, atol=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_constant_mask_or_bias_is_never_expanded(backend, is_mapped):
    def loss(x, mask, bias):
        def attend(x):
            return jax_attn.windowed_attention(x, x, x, 8, mask=mask, bias=bias, backend=backend)

        return (jax.vmap(attend) if is_mapped else attend)(x).sum()

    pairs = (4096, 4096)
    shapes = map(jax.ShapeDtypeStruct, [(8, 4096, 4, 1), pairs, pairs], ["f4", bool, "f4"])
    memory = jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < (1 if backend == "cpu" else 4) * np.prod(pairs)


X = np.zeros((2, 6, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sinks": np.zeros(2)}, r"sinks must have shape \[heads\] = \(3,\), got \(2,\)"),
        ({"key_range": np.zeros((2, 6), int)}, r"key_range must be a tuple \(start, stop\)"),
        ({"key_range": (0.5, None)}, r"key_range\[0\] must hold integers"),
        ({"key_range": (None, [1, 2])}, r"\[1\] must broadcast to .* = \(2, 6\), got shape \(2,\)"),
        ({"mask": np.ones((6, 6))}, "mask must be bool, got float64"),
        ({"mask": np.ones((2, 6, 6), bool)}, r"= \(2, 3, 6, 6\), got shape \(2, 6, 6\)"),
        ({"bias": np.ones((1, 2, 3, 6, 6))}, "bias must broadcast"),
        ({"bias": np.ones(6, bool)}, "bias must be float32"),
        ({"query": X[:, :2], "bias": np.ones(6)}, "needs query_offset .* got 2 and 6"),
        ({"max_distance": 2}, "max_distance needs relative_bias"),
        ({"max_distance": -1, "relative_bias": np.ones((3, 1))}, "must be at least 0"),
        ({"max_distance": 2, "relative_bias": np.ones((3, 3))}, r"2 . max_distance . 1. = \(3, 5"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_attn.windowed_attention(**{"query": X, "key": X, "value": X, "window": 1} | options)


@pytest.mark.parametrize("keys", [0, 4, 12])
def test_queries_must_be_a_multiple_of_the_keys(keys):
    key = np.zeros((2, keys, 3, 4), np.float32)
    with pytest.raises(ValueError, match=rf"whole multiple .* \(6,\) and \({keys},\)"):
        jax_attn.neighborhood_attention(X, key, key, (3,))
