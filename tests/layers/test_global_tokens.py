"""A `NeighborhoodAttention`'s class and register tokens, against one dense softmax."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn import MaskedBatch, plot, reference
from tests.support.layers import assert_close, normal, randomize, rotary
from tests.support.meshes import collectives, make_mesh, place

X, T, CONTEXT = normal(2, 8, 5, 12), normal(2, 3, 12), normal(2, 7, 6)
SIZES = np.array([[8, 5], [3, 4]])
RICH = {"kernel_size": (3, 2), "head_dim": 6, "num_kv_heads": 2, "context_features": 6}
RICH |= {"use_relative_bias": True, "use_sinks": True, "softcap": 2.0, "qk_transform": rotary}
MASKS = {"sizes": SIZES, "token_mask": normal(2, 8, 5) > -1, "context_mask": normal(2, 7) > 0}
CALL = {"context": CONTEXT, **MASKS}

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def make(**options):
    return randomize(jax_attn.NeighborhoodAttention(4, 12, **options, rngs=nnx.Rngs(0)))


def fused(layer, x, t, **call):
    return layer(x, global_tokens=t, **call)


def real_tokens(shape, sizes=None, token_mask=True):
    real = np.ones(shape, bool)
    for example, size in enumerate([] if sizes is None else sizes):
        real[example] = False
        real[example, *map(slice, size)] = True
    return real & token_mask


def dense_weights(layer, x, t, context=None, context_mask=None, positions=None, **masks):
    """Returns the weights of `[grid, t]` on `[grid, t, context]`, the values, and who is real."""
    (batch, *grid, _), m = x.shape, t.shape[1]
    n, real = math.prod(grid), real_tokens(x.shape[:-1], **masks).reshape(batch, -1)
    x = jnp.where(real[..., None], x.reshape(batch, n, -1), 0)
    tokens = jnp.concatenate([x, t], 1)
    query, key, value = layer.query(tokens), layer.key(tokens), layer.value(tokens)
    real = seen = np.pad(real, [(0, 0), (0, m)], constant_values=True)
    if context is not None:
        prefix = "context_" if layer.context_features else ""
        key = jnp.concatenate([key, getattr(layer, prefix + "key")(context)], 1)
        value = jnp.concatenate([value, getattr(layer, prefix + "value")(context)], 1)
        shown = np.ones(context.shape[:2], bool) if context_mask is None else context_mask
        seen = np.concatenate([real, shown], 1)
    others = key.shape[1] - n
    if layer.qk_transform is not None:
        if positions is None:
            positions = np.tile(np.indices(grid, np.int32).reshape(len(grid), n).T, (batch, 1, 1))
        at = jnp.pad(positions.reshape(batch, n, -1), [(0, 0), (0, others), (0, 0)])
        query, _ = layer.qk_transform(query, query, at[:, : n + m])
        _, key = layer.qk_transform(key, key, at)
    key, value = (jnp.repeat(each, 4 // each.shape[2], 2) for each in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bqhk", query, key) * (layer.scale or key.shape[-1] ** -0.5)
    if layer.softcap:
        scores = layer.softcap * jnp.tanh(scores / layer.softcap)

    # With no scores and one-hot values, the reference gives each window's exp(bias), up to its sum.
    zeros = jnp.zeros((batch, *grid, 4, 1))
    one_hot = jnp.broadcast_to(jnp.eye(n).reshape(*grid, 1, n), (batch, *grid, 4, n))
    pattern = {name: getattr(layer, name) for name in ("stride", "dilation", "is_causal", "wrap")}
    table = None if layer.relative_bias is None else layer.relative_bias[...]
    shares, lse = reference.neighborhood_attention(
        *(zeros, zeros, one_hot, layer.kernel_size),
        **pattern,
        sizes=masks.get("sizes"),
        relative_bias=table,
        return_lse=True,
    )
    factors = (shares * jnp.exp(lse)[..., None]).reshape(batch, n, 4, n)
    factors = jnp.pad(factors, [(0, 0), (0, m), (0, 0), (0, others)], constant_values=1)
    weights = jnp.where(seen[:, None, None], jnp.exp(scores) * factors, 0)
    sinks = 0 if layer.sinks is None else jnp.exp(layer.sinks[...])[None, None, :, None]
    return weights / (weights.sum(-1, keepdims=True) + sinks), value, real


def dense(layer, x, t, **call):
    weights, value, real = dense_weights(layer, x, t, **call)
    out = jnp.where(real[..., None], layer.out(jnp.einsum("bqhk,bkhd->bqhd", weights, value)), 0)
    y, new_t = jnp.split(out, [math.prod(x.shape[1:-1])], 1)
    return y.reshape(*x.shape[:-1], -1), new_t


def training(apply):
    """Returns the outputs of `apply`, and a loss's gradients for each of its arguments."""

    def loss(arguments):
        out = apply(*arguments)
        return sum(jnp.sin(x).sum() for x in out), out

    return jax.jit(lambda *arguments: jax.grad(loss, has_aux=True)(arguments)[::-1])


def assert_trains_alike(got, want):
    for mine, theirs in zip([*got[0], *got[1]], [*want[0], *want[1]], strict=True):
        assert_close(mine, theirs)


@functools.cache
def rich_in_dense():
    return training(functools.partial(dense, **CALL))(make(**RICH), X, T)


class Norm(nnx.Module):
    def __init__(self):
        self.norm = nnx.RMSNorm(3, rngs=nnx.Rngs(0))

    def __call__(self, query, key, positions):
        return self.norm(query), self.norm(key)


@pytest.mark.quick
def test_a_kernel_that_covers_the_grid_is_a_vits_attention():
    layer = make(kernel_size=(8, 9))
    vit = nnx.MultiHeadAttention(4, 12, decode=False, rngs=nnx.Rngs(0))
    nnx.update(vit, nnx.state(layer))
    y, new_t = nnx.jit(fused)(layer, X, T)
    want = nnx.jit(lambda vit: vit(jnp.concatenate([T, X.reshape(2, 40, 12)], 1)))(vit)
    assert_close((new_t, y.reshape(2, 40, 12)), jnp.split(want, [3], 1))


@pytest.mark.parametrize("name", ["cpu", slow("xla")])
def test_every_option_at_once_with_nan_in_the_padding(name):
    x = np.where(real_tokens((2, 8, 5), SIZES, MASKS["token_mask"])[..., None], X, np.nan)
    context = np.where(MASKS["context_mask"][..., None], CONTEXT, np.nan)
    step = training(functools.partial(fused, **MASKS, context=context))
    assert_trains_alike(step(make(**RICH, backend=name), x, T), rich_in_dense())


@pytest.mark.slow
def test_on_every_back_end_in_training_and_as_a_step(exact_backend):
    layer, apply = make(**RICH, backend=exact_backend), functools.partial(fused, **CALL)
    assert_trains_alike(training(apply)(layer, X, T), rich_in_dense())
    assert_close(jax.jit(apply)(layer, X, T), rich_in_dense()[0])


CASES = {
    "wrap": ({"kernel_size": (3, 3), "wrap": True, "dilation": (2, 1)}, X, T, {}),
    "causal video": (
        {"kernel_size": (2, 2, 3), "is_causal": (True, False, False), "stride": (1, 2, 1)},
        normal(2, 3, 4, 5, 12),
        T,
        {},
    ),
    "more than the grid": ({"kernel_size": (3,)}, normal(2, 5, 12), normal(2, 37, 12), {}),
    "no real token": (RICH, X, T, {"sizes": np.array([[0, 5], [1, 1]])}),
    "shared projections": ({"kernel_size": (3, 2), "scale": 0.3}, X, T, {"context": T[:, :2] ** 2}),
    "positions": (
        RICH | {"out_features": 5, "qk_transform": jax_attn.rotary()},
        X,
        T,
        {"positions": normal(2, 8, 5, 3)},
    ),
    "norm": ({"kernel_size": (3, 2), "qk_transform": Norm()}, X, T, {"sizes": SIZES}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_other_options(case, backend_name):
    options, x, t, call = CASES[case]
    layer = make(**options, backend=backend_name)
    got, want = (training(functools.partial(f, **call))(layer, x, t) for f in (fused, dense))
    assert_trains_alike(got, want)
    assert_close(jax.jit(functools.partial(fused, **call))(layer, x, t), want[0])


def test_linen_and_channels_first():
    module = jax_attn.linen.NeighborhoodAttention(4, **RICH, channels_first=True)
    variables, x = {"params": nnx.to_pure_dict(nnx.state(make(**RICH)))}, np.moveaxis(X, -1, 1)
    for call in ({}, {"global_tokens": T}):
        fresh = jax.eval_shape(module.init, jax.random.key(0), x, **call)
        assert jax.tree.map(np.shape, fresh) == jax.tree.map(np.shape, variables)
    y, new_t = jax.jit(module.apply)(variables, x, global_tokens=T, **CALL)
    assert_close((np.moveaxis(y, 1, -1), new_t), rich_in_dense()[0])


@pytest.mark.parametrize("name", ["cpu", slow("xla")])
def test_no_global_tokens_or_no_grid(name):
    layer = make(kernel_size=(3, 2), backend=name)
    y, new_t = jax.jit(fused)(layer, X, T[:, :0])
    assert new_t.shape == (2, 0, 12)
    assert_close(y, jax.jit(type(layer).__call__)(layer, X))
    y, new_t = jax.jit(fused)(layer, X[:, :0], T, token_mask=np.ones((2, 0, 5), bool))
    assert y.shape == (2, 0, 5, 12)
    assert_close(new_t, jax.jit(fused)(layer, X, T, token_mask=np.zeros((2, 8, 5), bool))[1])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["layer", "batched"])
def test_masked_batches(way, backend_name):
    layer = make(**RICH, backend=backend_name)
    sizes = {"x": [[8, 5], [3, 4]], "t": [[2], [3]], "context": [[7], [1]]}
    examples = [(X[0], T[0, :2], CONTEXT[0]), (X[1, :3, :4], T[1], CONTEXT[1, :1])]
    padded = [np.array(x) for x in (X, T, CONTEXT)]
    padded[0][1, 3:] = padded[0][1, :, 4:] = padded[1][0, 2:] = padded[2][1, 1:] = np.nan
    batches = [
        MaskedBatch(x, np.array(size), tuple(range(len(size[0]))))
        for x, size in zip(padded, sizes.values(), strict=True)
    ]

    def loss(layer):
        def apply(x, t, context):
            return layer(x, global_tokens=t, context=context)

        out = (apply if way == "layer" else jax_attn.batched(apply))(*batches)
        total = jax_attn.batched(lambda y, t: jnp.sin(y).sum() + jnp.sin(t).sum())(*out)
        return total.sum(), out

    def looped(layer):
        outs = [dense(layer, x[None], t[None], context=c[None]) for x, t, c in examples]
        return sum(jnp.sin(x).sum() for out in outs for x in out), outs

    (got, out), (want, outs) = (jax.jit(jax.grad(f, has_aux=True))(layer) for f in (loss, looped))
    assert_close(got, want)
    for i, batch in enumerate(out):
        assert_close(batch.to_list(), [each[i][0] for each in outs])


@pytest.mark.parametrize("name", ["cpu", slow("xla")])
def test_dropout_draws_other_bits_for_global_queries(name):
    """With equal scores and one-hot values, the outputs are the dropped weights."""
    layer = jax_attn.NeighborhoodAttention(
        1, 64, kernel_size=(32,), dropout_rate=0.25, backend=name, rngs=nnx.Rngs(0)
    )
    layer.query.kernel[...] = jnp.zeros((64, 1, 64))
    layer.value.kernel[...], layer.out.kernel[...] = jnp.eye(64)[:, None], jnp.eye(64)[None]
    run = nnx.jit(lambda layer: jnp.concatenate(fused(layer, *jnp.split(jnp.eye(64), 2))) * 48)
    layer.train()
    kept = np.concatenate([run(layer), run(layer)])
    assert_close(kept, np.float32(kept > 0.5))
    for block in np.split(kept, 4):
        assert [abs(half.mean() - 0.75) < 0.05 for half in np.split(block, 2, 1)] == [True] * 2
    halves = np.concatenate(np.split(kept > 0.5, 2, 1))
    assert len(np.unique(halves, axis=0)) >= len(halves) - 2  # two are equal once in 3 million


@pytest.mark.slow
def test_batched_drops_what_the_loop_drops():
    def apply(layer, x, t):
        return layer(x, global_tokens=t, deterministic=False)

    layer, twin = (make(kernel_size=(3, 2), dropout_rate=0.5) for _ in range(2))
    images = [X[0, :7], X[1, :3, :4]]
    y, new_t = jax_attn.batched(apply)(layer, MaskedBatch.from_list(images, (0, 1), (9, 6)), T)
    want = [apply(twin, x, t) for x, t in zip(images, T, strict=True)]
    assert_close([*zip(y.to_list(), new_t, strict=True)], want)


@pytest.mark.slow
def test_bfloat16_and_mixed_dtypes():
    y, new_t = jax.jit(functools.partial(fused, **CALL))(make(**RICH, dtype=jnp.bfloat16), X, T)
    for got, want in zip((y, new_t), rich_in_dense()[0], strict=True):
        assert got.dtype == jnp.bfloat16
        assert np.linalg.norm(np.float32(got) - want) < 2**-6 * np.linalg.norm(want)
    layer = jax_attn.NeighborhoodAttention(
        4, 12, kernel_size=(3, 2), param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
    )
    with jax.numpy_dtype_promotion("standard"):
        out = jax.eval_shape(fused, layer, X.astype(jnp.bfloat16), T)
    assert [x.dtype for x in out] == [jnp.bfloat16] * 2


@pytest.mark.slow
def test_vmap_remat_forward_mode_and_export(backend_name):
    layer = make(**RICH, backend=backend_name)

    def mapped(layer, x, t):
        return jax.vmap(jax.checkpoint(lambda x, t, call: fused(layer, x, t, **call)))(x, t, CALL)

    assert_trains_alike(training(mapped)(layer, X, T), rich_in_dense())

    def tangents(f):
        apply = functools.partial(f, layer, **CALL)
        return jax.jit(lambda: jax.jvp(apply, (X, T), (X[::-1], T[::-1]))[1])()

    with jax_attn.forward_mode():
        got = tangents(fused)
    assert_close(got, tangents(dense))

    apply = jax.jit(functools.partial(fused, layer, **CALL))
    exported = jax.export.export(apply, disabled_checks=jax_attn.export_checks())(X, T)
    assert_close(exported.call(X, T), rich_in_dense()[0])


def test_flattening_the_grids_keys_copies_nothing():
    """XLA repeats a cheap last step, such as adding a bias, for each of the keys' two shapes."""
    layer = make(kernel_size=(3, 3), head_dim=32, use_bias=False, backend="cpu")

    def temporary_bytes(t):
        x = jax.ShapeDtypeStruct((2, 64, 64, 12), np.float32)
        return jax.jit(fused).lower(layer, x, t).compile().memory_analysis().temp_size_in_bytes

    keys = 2 * 64 * 64 * 4 * 32 * 4
    assert temporary_bytes(T) < temporary_bytes(None) + keys / 4


@pytest.mark.parametrize("rate", [slow(0.0), 0.5])
def test_sequence_parallel(rate):
    layer, tokens = make(**RICH, dropout_rate=rate, deterministic=False), P(None, "tokens")
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)

    def apply(parameters, x, t, token_mask, axis_name=None):
        layer, call = nnx.merge(graph, parameters, rest, copy=True), {"token_mask": token_mask}
        return fused(layer, x, t, **CALL | call, axis_name=axis_name)

    def step_of(apply):
        return training(lambda *arguments: apply(*arguments, MASKS["token_mask"]))

    want = step_of(apply)(parameters, X, T) if rate else rich_in_dense()
    split = jax.shard_map(
        functools.partial(apply, axis_name="tokens"),
        in_specs=(P(), tokens, P(), tokens),
        out_specs=(tokens, P()),
    )
    with jax.set_mesh(mesh := make_mesh("Auto", tokens=4)):
        arguments = place((parameters, X, T), mesh, (P(), tokens, P()))
        compiled = step_of(split).lower(*arguments).compile()
    assert_trains_alike(compiled(*arguments), want)
    assert {c.kind for c in collectives(compiled)} == {"collective-permute", "all-reduce"}


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("devices", [1, 4])
def test_two_layers_on_split_tokens_with_positions_that_each_device_checks(
    devices, check_vma, backend_name
):
    layer, tokens = make(**RICH, backend=backend_name), P(None, "tokens")
    positions = np.uint32(normal(2, 8, 5, 2) ** 2 * 3)

    def twice(f, layer, x, t, positions, **call):
        for _ in range(2):
            x, t = f(layer, x, t, positions=positions, **call)
        return x, t

    split = jax.shard_map(
        functools.partial(twice, fused, axis_name="tokens"),
        mesh=make_mesh("Auto", tokens=devices),
        in_specs=(P(), tokens, P(), tokens),
        out_specs=(tokens, P()),
        check_vma=check_vma,
    )
    want = training(functools.partial(twice, dense, positions=np.int32(positions)))(layer, X, T)
    assert_trains_alike(training(lambda *rest: split(*rest, positions))(layer, X, T), want)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("split", ["heads", "rows", "columns"])
def test_sharded_under_jit(kind, split):
    def by_heads(path, _):
        name = jax.tree_util.keystr(path)
        if split != "heads" or ("out" in name and "bias" in name):
            return P()
        return P(None, "model") if "kernel" in name and "out" not in name else P("model")

    layer, mesh = make(**RICH), make_mesh(kind, data=2, model=2)
    x, call = (X[:, :, :4], {"context": CONTEXT}) if split != "heads" else (X, CALL)
    grid = {"heads": P("data"), "rows": P("data", "model"), "columns": P("data", None, "model")}
    # A class token is a parameter, and is whole on every device.
    specs = (jax.tree.map_with_path(by_heads, nnx.state(layer)), grid[split], P(), P("data"))
    *arguments, placed = place((nnx.state(layer), x, T, call), mesh, specs)

    @jax.jit
    def step(arguments, call):
        graph = nnx.graphdef(layer)
        return training(lambda state, x, t: fused(nnx.merge(graph, state), x, t, **call))(
            *arguments
        )

    with jax.set_mesh(mesh):
        compiled = step.lower(arguments, placed).compile()
    want = training(functools.partial(dense, **call))(layer, x, T)
    assert_trains_alike(compiled(arguments, placed), want)
    if split == "heads":  # only the small gradient of T is gathered
        assert all(c.kind == "all-reduce" or c.size <= T.size for c in collectives(compiled))


@pytest.mark.parametrize(
    ("chosen", "rows"),
    [slow({"queries": [(0, 1), (2, 3)]}, [1, 13]), ({"global_queries": [0, -1]}, [40, 42])],
)
def test_attention_weights(chosen, rows):
    layer = make(**RICH)

    @jax.jit
    def weights(x):
        call = {"global_tokens": T, **CALL, "return_context": True, "return_global": True}
        return plot.attention_weights(layer, x, **chosen, **call), dense_weights(
            layer, x, T, **CALL
        )

    (on_grid, on_context, on_global), (want, _, real) = weights(X)
    got = np.concatenate([on_grid.reshape(2, 2, 4, 40), on_global, on_context], -1)
    assert_close(got, np.where(np.asarray(real)[:, rows, None, None], np.asarray(want)[:, rows], 0))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"global_tokens": T[0]}, r"global_tokens .* \[\*batch, m, in_features\] = \(2, 3, 12\)"),
        ({"global_tokens": CONTEXT}, r"global_tokens .* = \(2, 7, 12\), got \(2, 7, 6\)"),
        ({"global_tokens": np.ones((2, 3, 12), int)}, "global_tokens must"),
        ({"global_tokens": T, "decode": True}, "they see every frame and the cache holds one"),
        ({"queries": [(0, 0)], "return_global": True}, "return_global needs a layer that is"),
        ({"global_queries": [0]}, "global_queries needs a layer that is called with global_tokens"),
        ({"global_tokens": T, "global_queries": [3]}, r"global_queries must lie within \(3,\)"),
        ({"queries": [(0, 0)], "global_queries": [0]}, "either queries or global_queries"),
    ],
)
def test_refusals(call, message):
    layer = make(kernel_size=(3, 2))
    run = functools.partial(plot.attention_weights, layer) if "quer" in str([*call]) else layer
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda x: run(x, **call), X)


@pytest.mark.slow
def test_a_broken_rule_spoils_the_examples_global_tokens_too():
    layer, sizes = make(kernel_size=(3, 2), backend="xla"), np.int32([[8, 5], [9, 5]])
    apply = jax.jit(lambda sizes: fused(layer, X, T, sizes=sizes)[1])
    new_t = jax.export.export(apply)(sizes).call(sizes)
    assert (np.isfinite(new_t[0]).all(), np.isnan(new_t[1]).all()) == (True, True)
