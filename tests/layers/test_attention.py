"""The windowed and the neighborhood layer, in NNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_attn
from jax_attn import NeighborhoodAttention, WindowedAttention, reference
from tests.support.layers import assert_close, normal, randomize

WINDOWED = functools.partial(WindowedAttention, window=3)
NEIGHBORHOOD = functools.partial(NeighborhoodAttention, kernel_size=(5,))
each_layer = pytest.mark.parametrize("make", [WINDOWED, NEIGHBORHOOD], ids=["windowed", "nat"])
X = normal(2, 13, 12)


@pytest.mark.parametrize(
    "make",
    [functools.partial(WINDOWED, window=None), functools.partial(NEIGHBORHOOD, kernel_size=(13,))],
)
@pytest.mark.parametrize(
    "options", [{}, {"qkv_features": 20, "num_kv_heads": 2, "use_bias": False}]
)
def test_with_flaxs_weights_a_full_window_is_flaxs_attention(make, options, backend_name):
    dense = randomize(nnx.MultiHeadAttention(4, 12, **options, decode=False, rngs=nnx.Rngs(0)))
    layer = make(4, 12, **options, backend=backend_name, rngs=nnx.Rngs(1))
    assert jax.tree.map(np.shape, nnx.to_pure_dict(nnx.state(layer))) == jax.tree.map(
        np.shape, nnx.to_pure_dict(nnx.state(dense))
    )
    nnx.update(layer, nnx.state(dense))
    assert_close(layer(X), dense(X))


def test_windowed_passes_on_every_option():
    pattern = {"window": (4, 2), "dilation": (1, 2), "is_causal": True, "scale": 0.3, "softcap": 2}
    layer = WindowedAttention(
        2, 12, **pattern, global_projections=True, use_relative_bias=True, rngs=nnx.Rngs(0)
    )
    randomize(layer)
    masks = {
        "token_mask": normal(2, 13, seed=1) > -1,
        "global_mask": normal(2, 13, seed=2) > 1,
        "segment_ids": np.tile(np.arange(13) // 8, (2, 1)),
    }
    context, context_mask = normal(2, 5, 12), normal(2, 5) > 0
    heads = reference.windowed_attention(
        layer.query(X),
        layer.key(X),
        layer.value(X),
        **pattern,
        **masks,
        global_qkv=(layer.global_query(X), layer.global_key(X), layer.global_value(X)),
        relative_bias=layer.relative_bias[...],
        additional_keys=layer.key(context),
        additional_values=layer.value(context),
        additional_mask=context_mask,
    )
    want = np.where(masks["token_mask"][..., None], layer.out(heads), 0)
    assert_close(layer(X, **masks, context=context, context_mask=context_mask), want)


@pytest.mark.parametrize("channels_first", [False, True])
def test_neighborhood_passes_on_every_option(channels_first):
    pattern = {
        "kernel_size": (3, 4),
        "stride": (1, 2),
        "dilation": (2, 1),
        "is_causal": (True, False),
    }
    layer = NeighborhoodAttention(
        2, 12, **pattern, channels_first=channels_first, use_relative_bias=True, rngs=nnx.Rngs(0)
    )
    randomize(layer)
    x, context = normal(3, 7, 11, 12), normal(3, 5, 12)
    masks = {"token_mask": normal(3, 7, 11) > -1, "sizes": [[7, 11], [5, 6], [0, 0]]}
    heads, lse = reference.neighborhood_attention(
        layer.query(x),
        layer.key(x),
        layer.value(x),
        **pattern,
        **masks,
        relative_bias=layer.relative_bias[...],
        additional_keys=layer.key(context),
        additional_values=layer.value(context),
        return_lse=True,
    )
    want = np.where(np.isfinite(lse[..., :1]), layer.out(heads), 0)
    if channels_first:
        x, want = np.moveaxis(x, -1, 1), np.moveaxis(want, -1, 1)
    assert_close(layer(x, **masks, context=context), want)


@pytest.mark.parametrize(
    ("make", "padding"),
    [
        (WINDOWED, {"token_mask": np.tile(np.arange(13) < 8, (2, 1))}),
        (NEIGHBORHOOD, {"sizes": [[8], [8]]}),
    ],
)
def test_nan_in_the_padding_reaches_no_parameter(make, padding):
    layer = randomize(make(2, 12, rngs=nnx.Rngs(0)))
    x, context = X.copy(), normal(2, 3, 12)
    x[:, 8:] = context[:, 2:] = np.nan

    @nnx.jit
    def gradients(layer):
        def padded(layer):
            context_mask = np.tile(np.arange(3) < 2, (2, 1))
            return jnp.sum(layer(x, **padding, context=context, context_mask=context_mask) ** 2)

        def cropped(layer):
            return jnp.sum(layer(x[:, :8], context=context[:, :2]) ** 2)

        return nnx.grad(padded)(layer), nnx.grad(cropped)(layer)

    assert_close(*gradients(layer))


@each_layer
def test_dropout_follows_the_mode(make):
    plain = make(2, 12, rngs=nnx.Rngs(0))(X)
    layer = make(2, 12, dropout_rate=0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"needs deterministic.*\.train\(\) or \.eval\(\)"):
        layer(X)

    layer.train()
    call = nnx.jit(lambda layer: layer(X))
    assert not np.allclose(call(layer), call(layer))
    assert_close(layer(X, deterministic=True), plain)
    assert_close(nnx.view(layer, deterministic=True)(X), plain)
    assert_close(layer(X, rngs=nnx.Rngs(dropout=5)), layer(X, rngs=nnx.Rngs(dropout=5).dropout))

    layer.eval()
    assert_close(call(layer), plain)
    assert not np.allclose(layer(X, deterministic=False), plain)


@each_layer
def test_dtypes_and_initialiser(make):
    layer = make(
        2,
        12,
        use_relative_bias=True,
        dtype=jnp.bfloat16,
        param_dtype=jnp.float16,
        kernel_init=nnx.initializers.ones,
        rngs=nnx.Rngs(0),
    )
    assert {x.dtype for x in jax.tree.leaves(nnx.state(layer))} == {np.dtype("float16")}
    assert np.all(layer.query.kernel[...] == 1)
    assert np.all(layer.out.kernel[...] == 1)
    assert layer(X, context=X).dtype == jnp.bfloat16


@each_layer
def test_the_back_end_is_passed_on(make):
    def program(backend):
        return jax.jit(make(2, 12, backend=backend, rngs=nnx.Rngs(0)).__call__).lower(X).as_text()

    assert "@jax_attn_local_forward" in program(None)
    assert "@jax_attn" not in program("xla")


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (WINDOWED, {"num_heads": 5}, "in_features must be a multiple of num_heads=5, got 12"),
        (WINDOWED, {"qkv_features": 6}, "qkv_features must be a multiple of num_heads=4, got 6"),
        (WINDOWED, {"num_kv_heads": 3}, "num_kv_heads must divide num_heads=4, got 3"),
        (WINDOWED, {"window": -1}, "window must be at least 0"),
        (WINDOWED, {"window": None, "use_relative_bias": True}, "bounded on both sides"),
        (WINDOWED, {"dropout_rate": 1.5}, "dropout_rate"),
        (NEIGHBORHOOD, {"kernel_size": 7}, "kernel_size must be a tuple"),
        (NEIGHBORHOOD, {"backend": "fast"}, "backend must be"),
    ],
)
def test_bad_options_are_refused_at_once(make, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**{"num_heads": 4, "in_features": 12, **options}, rngs=nnx.Rngs(0))


@each_layer
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[..., :11]}, r"in_features=12\], got shape \(2, 13, 11\)"),
        ({"x": X[0, 0]}, r"an axis of features and 1 of tokens, got shape \(12,\)"),
        ({"token_mask": np.ones((2, 13), int)}, "token_mask must be bool"),
        ({"context": X[:1]}, r"context must have shape.*\(2, 13, 12\), got \(1, 13, 12\)"),
        ({"context_mask": np.ones((2, 13), bool)}, "context_mask needs context"),
    ],
)
def test_bad_calls(make, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(2, 12, rngs=nnx.Rngs(0))(**{"x": X, **arguments})


@pytest.mark.parametrize(
    ("channels_first", "shape", "message"),
    [
        (False, (1, 256, 14, 14), "looks channels-first.*channels_first=True"),
        (True, (1, 14, 14, 256), "looks channels-last.*channels_first=False"),
    ],
)
def test_the_other_channel_order_is_recognised(channels_first, shape, message):
    layer = NeighborhoodAttention(
        8, 256, kernel_size=(7, 7), channels_first=channels_first, rngs=nnx.Rngs(0)
    )
    with pytest.raises(ValueError, match=message):
        layer(normal(*shape))


@pytest.mark.parametrize(
    "use",
    [
        lambda rngs: jax_attn.WindowedAttention(2, 8, window=1, rngs=rngs),
        lambda rngs: jax_attn.SelfReferentialAttention(2, 8, rngs=rngs),
        lambda rngs: jax_attn.models.NAT(jax_attn.models.NATConfig(), rngs=rngs),
        lambda rngs: jax_attn.WindowedAttention(2, 8, window=1, dropout_rate=0.5, rngs=nnx.Rngs(0))(
            np.ones((3, 8), np.float32), deterministic=False, rngs=rngs
        ),
    ],
)
def test_a_seed_or_key_in_place_of_rngs(use):
    for rngs in (0, jax.random.key(0)):
        with pytest.raises(TypeError, match=r"rngs must be such as nnx.Rngs\(0\)"):
            use(rngs)
