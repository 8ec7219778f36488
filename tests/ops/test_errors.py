"""Bad arguments are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_attn
from jax_attn import neighborhood_attention, self_referential_attention, windowed_attention
from tests.support.errors import assert_raises_when_run

pytestmark = pytest.mark.quick


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


X = zeros(2, 11, 6, 5)
FLAGS, INTS = zeros(2, 11, dtype=bool), zeros(2, 11, dtype=np.int32)
EXTRA = {"additional_keys": zeros(2, 3, 6, 5), "additional_values": zeros(2, 3, 6, 5)}

SHARED = [
    ({"query": X.astype(np.int32)}, TypeError, "query must be float32.*got int32.*astype"),
    ({"query": None}, TypeError, "query must be an array"),
    ({"key": X.astype(np.float16)}, TypeError, "key must have query's dtype, float32, got float16"),
    ({"query": zeros(6, 5)}, ValueError, r"1 token axis, got query \(6, 5\)"),
    ({"query": zeros(3, 11, 6, 5)}, ValueError, r"same batch axes.*\(3, 11, 6, 5\)"),
    ({"value": zeros(2, 10, 6, 5)}, ValueError, r"only in head_dim.*\(2, 10, 6, 5\)"),
    ({"query": zeros(2, 11, 6, 7)}, ValueError, r"same head_dim.*\(2, 11, 6, 7\)"),
    ({"query": zeros(2, 11, 7, 5)}, ValueError, "heads must be a multiple of key's"),
    ({"value": zeros(2, 11, 6, 0)}, ValueError, "head_dim must be at least 1"),
    ({"token_mask": INTS}, TypeError, "token_mask must be bool, got int32.*!= 0.*global_mask"),
    ({"token_mask": zeros(2, 11)}, TypeError, "token_mask must be bool, got float32.*== 0"),
    ({"token_mask": FLAGS.T}, ValueError, r"token_mask.*\(2, 11\), got \(11, 2\)"),
    ({"relative_bias": zeros(6, 4)}, ValueError, r"relative_bias.*\(6, 5\), got \(6, 4\)"),
    ({"scale": float("nan")}, ValueError, "scale must be finite.*nan"),
    ({"scale": 1e300}, ValueError, "scale must be finite in float32"),
    ({"scale": "1"}, TypeError, "scale must be a real number, got '1'"),
    ({"softcap": 0.0}, ValueError, "softcap must be positive, or None"),
    ({"additional_keys": X}, ValueError, "must be given together"),
    ({"additional_mask": FLAGS}, ValueError, "additional_mask needs additional_keys"),
    ({**EXTRA, "additional_keys": zeros(3, 6, 5)}, ValueError, r"additional_keys.*\(2, 3, 6, 5\)"),
    ({**EXTRA, "additional_values": X}, ValueError, r"additional_values.*got \(2, 11, 6, 5\)"),
    ({**EXTRA, "additional_mask": INTS[:, :3]}, TypeError, "additional_mask must be bool"),
    ({"dropout_rate": 1.0}, ValueError, "dropout_rate.*below 1, got 1.0"),
    ({"dropout_rate": 0.1}, ValueError, "needs dropout_rng"),
    ({"dropout_rate": 0.1, "dropout_rng": 7}, TypeError, "dropout_rng must be a key"),
    ({"dropout_rng": zeros(3, 2, dtype=np.uint32)}, TypeError, "dropout_rng must be one key"),
    ({"dropout_rng": zeros(3, dtype=np.uint32)}, TypeError, "dropout_rng must be one key"),
    ({"dilation": 0}, ValueError, "dilation must be at least 1, got 0"),
    ({"dilation": (1, 2)}, ValueError, r"dilation must be one value or one for each.*\(1, 2\)"),
    ({"is_causal": 1}, TypeError, "is_causal must be True or False, got 1"),
    ({"return_lse": "yes"}, TypeError, "return_lse must be True or False"),
    ({"axis_name": "x"}, ValueError, "axis_name='x' is not an axis of an enclosing jax.shard_map"),
    ({"backend": "gpu"}, ValueError, "backend must be 'cpu', 'cuda', 'xla' or None, got 'gpu'"),
]

WINDOWED = [
    ({"window": (-3, 0)}, ValueError, "window must be at least 0, got -3"),
    ({"window": 2.5}, TypeError, "window must be an integer, got 2.5"),
    ({"window": True}, TypeError, "window must be an integer, got True"),
    ({"window": (1, 2, 3)}, ValueError, "window must be one value or one for each side"),
    ({"window": (None, 0), "relative_bias": zeros(6, 5)}, ValueError, "bounded on both sides"),
    ({"query": zeros(2, 12, 6, 5)}, ValueError, "more queries than keys.*additional_keys"),
    ({"segment_ids": zeros(2, 11)}, TypeError, "segment_ids must hold integers, got float32"),
    ({"segment_ids": INTS[0]}, ValueError, r"segment_ids.*\(2, 11\), got \(11,\)"),
    ({"global_mask": INTS}, TypeError, "global_mask must be bool.*== 2"),
    ({"global_qkv": (X, X, X)}, ValueError, "global_qkv needs global_mask"),
    ({"global_mask": FLAGS, "global_qkv": (X, X)}, TypeError, "global_qkv must be a tuple"),
    ({"global_mask": FLAGS, "global_qkv": (X, X[:1], X)}, ValueError, r"global_qkv\[1\]"),
    ({"query_offset": 0.0}, TypeError, "query_offset must hold integers"),
    ({"query_offset": [0, 0, 0]}, ValueError, r"query_offset.*\(2,\), got \(3,\)"),
    ({"query": X[:, :4], "query_offset": 8}, ValueError, "query_offset.*= 7, got 8"),
]

HUNDRED = zeros(2, 100, 6, 5)
NEIGHBORHOOD = [
    ({"kernel_size": 3}, TypeError, r"kernel_size must be a tuple.*got 3.*\(7, 7\)"),
    ({"kernel_size": ()}, ValueError, "kernel_size must have 1 to 3 entries"),
    ({"kernel_size": (3, 3, 3, 3)}, ValueError, "kernel_size must have 1 to 3 entries"),
    ({"kernel_size": (0,)}, ValueError, "kernel_size must be at least 1, got 0"),
    ({"kernel_size": (3, 3, 3)}, ValueError, "3 token axes"),
    ({"stride": 4}, ValueError, r"stride must not exceed kernel_size.*stride=4.*\(3,\)"),
    ({"wrap": True, "stride": 2}, ValueError, "wrap needs stride 1.*stride=2"),
    ({"wrap": True, "is_causal": True}, ValueError, "wrap needs.*no causality.*is_causal=True"),
    ({"wrap": True, "dilation": 4}, ValueError, "wrap needs.*dilation = 12 .*axis 0 has 11"),
    ({"wrap": 1}, TypeError, "wrap must be True or False, got 1"),
    ({"sizes": [5, 5]}, ValueError, r"sizes.*\(2, 1\), got \(2,\)"),
    ({"sizes": zeros(2, 1)}, TypeError, "sizes must hold integers"),
    (
        {"query": zeros(2, 64, 6, 5), "key": HUNDRED, "value": HUNDRED},
        ValueError,
        r"whole multiple.*\(64,\) and \(100,\).*additional_keys",
    ),
]

SELF_REFERENTIAL = [
    ({"x": INTS}, TypeError, "x must be float32"),
    ({"x": zeros(11, 5)}, ValueError, r"x must be \[\*batch, length, heads, dim\].*\(11, 5\)"),
    ({"weights": zeros(6, 5, 14)}, ValueError, r"weights.*\(6, 5, 19\).*got \(6, 5, 14\)"),
    ({"weights": zeros(6, 19, 5)}, ValueError, r"weights.*got \(6, 19, 5\)"),
    ({"state": zeros(6, 5, 19)}, ValueError, r"state.*\(2, 6, 5, 19\), got \(6, 5, 19\)"),
    ({"token_mask": INTS}, TypeError, "token_mask must be bool.*!= 0"),
    ({"reset": INTS}, TypeError, "reset must be bool.*!= 0"),
    ({"reset": FLAGS[:, 1:]}, ValueError, r"reset.*\(2, 11\), got \(2, 10\)"),
    ({"return_state": None}, TypeError, "return_state must be True or False"),
    ({"backend": "tpu"}, ValueError, "backend must be"),
]


@pytest.mark.parametrize(("changes", "error", "message"), SHARED + WINDOWED)
def test_windowed(changes, error, message):
    with pytest.raises(error, match=message):
        windowed_attention(**{"query": X, "key": X, "value": X, "window": 2, **changes})


@pytest.mark.parametrize(("changes", "error", "message"), SHARED + NEIGHBORHOOD)
def test_neighborhood(changes, error, message):
    with pytest.raises(error, match=message):
        neighborhood_attention(**{"query": X, "key": X, "value": X, "kernel_size": (3,), **changes})


@pytest.mark.parametrize(("changes", "error", "message"), SELF_REFERENTIAL)
def test_self_referential(changes, error, message):
    with pytest.raises(error, match=message):
        self_referential_attention(**{"x": X, "weights": zeros(6, 5, 19), **changes})


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("window", 2, "static_argnames"),
        ("is_causal", True, "static_argnames"),
        ("scale", 0.5, "multiply query"),
    ],
)
def test_static_options_cannot_be_traced(name, value, remedy):
    with pytest.raises(TypeError, match=f"{name} must be known while tracing.*{remedy}"):
        jax.jit(lambda x: windowed_attention(X, X, X, **{"window": 2, name: x}))(value)


def test_a_token_axis_has_a_limit():
    x = jax.ShapeDtypeStruct((2**30, 1, 1), jnp.float32)
    with pytest.raises(ValueError, match="token axis must be shorter"):
        jax.eval_shape(lambda x: windowed_attention(x, x, x, 1), x)


def test_options_may_be_numpy_values():
    x = np.random.default_rng(0).standard_normal(X.shape, np.float32)
    want = windowed_attention(x, x, x, (3, 1), dilation=(1, 2) * 3, is_causal=True, scale=0.5)
    got = windowed_attention(
        x,
        x,
        x,
        [np.int64(3), 1],
        dilation=np.array([1, 2] * 3),
        is_causal=np.True_,
        scale=jnp.float32(0.5),
    )
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("offset", [-1, 8, [0, 2**31 - 1]])
def test_a_traced_offset_outside_the_keys(offset):
    def attend(offset):
        return windowed_attention(X[:, :4], X, X, 2, query_offset=offset)

    for function in (attend, jax.jit(attend)):
        message = f"from 0 to keys - queries = 7, got {np.max(offset)}"
        assert_raises_when_run(message, function, jnp.asarray(offset))


@pytest.mark.parametrize(
    "options",
    [
        {"token_mask": np.arange(16) < 12},
        {"segment_ids": np.arange(16) // 8},
        {"global_mask": np.arange(16) < 1},
        {"relative_bias": np.zeros((1, 3), np.float32), "max_distance": 1},
        {"dilation": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_nothing_guesses_where_queries_lie(options):
    x = np.ones((16, 1, 4), np.float32)
    for attend in (jax_attn.windowed_attention, jax_attn.reference.windowed_attention):
        with pytest.raises(ValueError, match=r"needs query_offset.*dot_product_attention"):
            attend(x[:4], x, x, None, **options)
    assert attend(x[:4], x, x, None, query_offset=0, **options).all()


@pytest.mark.parametrize(
    ("sizes", "wrap", "message"),
    [
        ([24, 32], False, "from 0 to the padded 6 along token axis 0, got 24"),
        ([6, -1], False, "from 0 to the padded 8 along token axis 1, got -1"),
        ([5, 7], (False, True), "the length of periodic axis 1, 8, got 7"),
    ],
)
def test_sizes_beyond_the_grid_are_refused(sizes, wrap, message):
    x, options = np.ones((1, 6, 8, 1, 4), np.float32), {"kernel_size": (3, 3), "wrap": wrap}
    layer = jax_attn.NeighborhoodAttention(1, 4, **options, rngs=nnx.Rngs(0))
    for function in (
        lambda sizes: jax_attn.neighborhood_attention(x, x, x, **options, sizes=sizes),
        lambda sizes: jax_attn.reference.neighborhood_attention(x, x, x, **options, sizes=sizes),
        lambda sizes: layer(x[..., 0, :], sizes=sizes),
    ):
        for run in (function, jax.jit(function)):
            assert_raises_when_run(message, run, np.int32([sizes]))


def test_sizes_are_not_cut_to_32_bits():
    with pytest.raises(ValueError, match="padded 11 along token axis 0, got 4294967298"):
        neighborhood_attention(X, X, X, (3,), sizes=[[2**32 + 2], [3]])
