"""Tokens that plain `jit` splits give one device's results, and no device gathers them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_attn
from tests.devices.test_sequence_parallel import CASES, EVERYTHING, GLOBAL, with_globals
from tests.support import accuracy, cases
from tests.support.errors import assert_raises_when_run, printing
from tests.support.layers import assert_close, normal, randomize
from tests.support.meshes import argument_specs, collectives, make_mesh, place

EVERY_CASE = {name: case for name, (case, _) in CASES.items()}
EVERY_CASE |= {f"global, {name}": case for name, case in GLOBAL.items() if name != "no bound"}
each_kind = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def named(kind):
    return {"axis_name": "tokens"} if kind == "Auto" else {}


def check(case, backend, mesh, specs, **options):
    """Gives the collectives and the results. No mesh is set, so the arrays' own has to serve."""
    arguments = place(case.arguments, mesh, specs)
    program = case.program(case.function(jax_attn), backend=backend, **options)
    compiled = program.lower(*arguments).compile()
    results = compiled(*arguments)
    accuracy.assert_follows_rule(case, jax.device_get(results), backend)
    accuracy.assert_padding_is_zero(case, jax.device_get(results))
    return collectives(compiled), results


def assert_no_vectors_are_gathered(traffic):
    assert "collective-permute" in {c.kind for c in traffic}
    others = [c for c in traffic if c.kind not in ("collective-permute", "all-reduce")]
    assert {c.dtype for c in others} <= {"s32"}
    assert all(c.size <= 8 for c in others)  # a count from each device, or each example's verdict


@pytest.mark.sampled
@each_kind
@pytest.mark.parametrize("name", [name for name in EVERY_CASE if name != "blocked"])
def test_results_and_traffic(name, kind, backend_name):
    case, mesh = EVERY_CASE[name], make_mesh(kind, tokens=4)
    specs = argument_specs(case, tokens="tokens")
    traffic, results = check(case, backend_name, mesh, specs, **named(kind))
    assert results["output"].sharding.spec[1] == "tokens"
    if "all of them" not in name:  # whose window is 0
        assert_no_vectors_are_gathered(traffic)


@each_kind
@pytest.mark.parametrize("other", ["batch", "heads"])
def test_beside_a_split_batch_or_split_heads(other, kind):
    case, mesh = GLOBAL["everything"], make_mesh(kind, other=2, tokens=2)
    axes = dict.fromkeys(["batch"] if other == "batch" else ["heads", "kv_heads"], "other")
    specs = argument_specs(case, tokens="tokens", **axes)
    traffic, results = check(case, "cpu", mesh, specs, **named(kind))
    assert_no_vectors_are_gathered(traffic)
    assert results["output"].sharding.is_equivalent_to(jax.NamedSharding(mesh, specs[2][0]), 4)


def test_what_the_devices_share_in_16_bits_beside_a_split_batch():
    case = with_globals(16, 2, [[0, 9], [3]], additional=3, sinks=True, dtype="bfloat16")
    check(case, "cpu", make_mesh(data=2, tokens=2), argument_specs(case, "data", "tokens"))


@pytest.mark.parametrize(
    ("tokens", "gathers"), [(("hosts", "chips"), False), (("chips", "hosts"), True)]
)
def test_over_two_mesh_axes(tokens, gathers):
    case, mesh = EVERY_CASE["image"], make_mesh(hosts=2, chips=2)
    traffic, _ = check(case, "cpu", mesh, argument_specs(case, tokens=tokens))
    assert ("all-gather" in {c.kind for c in traffic}) == gathers


UNEVEN = {
    "windowed": with_globals(45, (3, 14), [[0, 44], [20]], segments=0.05, **EVERYTHING),
    "no bound": with_globals(45, 3, [[0, 44], [20]], most=None, global_qkv=True),
    "a device with no token": cases.windowed(5, 2, dropout_rate=0.2),
    "image": cases.neighborhood((21, 4), (5, 3), dilation=(2, 1), **EVERYTHING),
    "finer, with sizes": cases.neighborhood((9,), (4,), finer=(3,), sizes=[[9], [5]]),
    "periodic": cases.neighborhood((13,), (5,), wrap=True),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_tokens_that_the_devices_do_not_divide(name):
    case = UNEVEN[name]
    traffic, _ = check(case, "cpu", make_mesh("Auto", tokens=4), P(), axis_name="tokens")
    assert bool(traffic) == (name != "periodic")


@pytest.mark.parametrize(
    "case",
    [
        GLOBAL["no bound"],
        cases.windowed(12, None),
        cases.windowed(12, 3, mask=(2, 1, 12, 12)),
        cases.windowed(12, 3, queries=4, query_offset=[1, 5]),
    ],
    ids=["global tokens with no bound", "no window", "a mask", "an offset"],
)
def test_what_cannot_be_split_gathers_and_is_right(case):
    specs = argument_specs(case, tokens="tokens")
    traffic, results = check(case, "cpu", make_mesh(tokens=4), specs)
    assert ("all-gather", "f32", case.inputs["key"].size) in traffic
    assert results["output"].sharding.spec[1] == "tokens"


X, AT = normal(2, 24, 2, 4), np.broadcast_to(np.arange(24), (2, 24))


def attend(x, flags=None, most=3, **options):
    if flags is None:  # split as the tokens are
        flags = jnp.where(x[..., 0, 0] < 99, AT[0].reshape(*[1] * (x.ndim - 3), -1), 1) % 11 == 0
    return jax_attn.windowed_attention(
        x, jnp.sin(x), x, 2, global_mask=flags, max_global_tokens=most, **options
    )


def _backwards(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


TRANSFORMED = {
    "forward mode": jax_attn.forward_mode()(lambda x: jax.jvp(attend, [x], [x])[1]),
    "second derivative": _backwards(_backwards(attend)),
    "checkpoint": _backwards(jax.checkpoint(attend)),
    "vmap": _backwards(jax.vmap(attend)),
    "scan": lambda x: jax.lax.scan(lambda x, _: (attend(x), None), x, length=2)[0],
    "a drop-in": _backwards(lambda x: jax_attn.dot_product_attention(x, x, x, local_window_size=3)),
    "attention_fn": lambda x: jax_attn.attention_fn(3)(x, x, x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_under_transformations(name):
    function, mesh = jax.jit(TRANSFORMED[name]), make_mesh(data=2, tokens=2)
    with jax.set_mesh(mesh):
        compiled = function.lower(x := place(X, mesh, P("data", "tokens"))).compile()
        got = jax.device_get(compiled(x))
    assert_close(got, function(X))
    assert_no_vectors_are_gathered(collectives(compiled))


@each_kind
def test_without_jit(kind):
    x = place(X, make_mesh(kind, tokens=4), P(None, "tokens"))
    assert_close(jax.device_get(attend(x, **named(kind))), attend(X))


def test_within_a_shard_map_over_the_batch():
    mesh, spec = make_mesh(data=2, tokens=2), P("data", "tokens")
    mapped = jax.shard_map(attend, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    with jax.set_mesh(mesh):
        got = jax.device_get(jax.jit(mapped)(*place((X, AT % 11 == 0), mesh, spec)))
    assert_close(got, attend(X))


def test_a_nan_reaches_the_global_queries_and_no_gradient_that_does_not_use_them():
    def loss(values):
        out = jax_attn.windowed_attention(X, X, values, 1, global_mask=AT == 0, max_global_tokens=1)
        return jnp.where((AT > 0)[..., None, None] & (AT < 12)[..., None, None], out, 0).sum(), out

    values, step = X.copy(), jax.jit(jax.grad(loss, has_aux=True))
    values[0, 20] = np.nan
    want = step(values)
    with jax.set_mesh(mesh := make_mesh(tokens=4)):
        got = jax.device_get(step(place(values, mesh, P(None, "tokens"))))
    assert np.isnan(got[1][0, 0]).all()
    np.testing.assert_allclose(got[1], want[1], atol=1e-6)
    assert_close(got[0], want[0])


def test_more_global_tokens_than_the_bound_are_an_error():
    flags, message = AT < [[2], [4]], "an example has 4 global tokens, and max_global_tokens is 3"
    with pytest.raises(ValueError, match=message):
        attend(X, flags)
    assert_raises_when_run(message, jax.jit(attend), X, flags)
    assert np.isfinite(attend(X, flags, token_mask=AT > 0)).all()  # padding is never global

    mesh, spec = make_mesh(tokens=4), P(None, "tokens")
    manual = jax.shard_map(functools.partial(attend, axis_name="tokens"), out_specs=spec)
    with jax.set_mesh(mesh):
        for function in (attend, manual):
            out = np.asarray(printing(message, jax.jit(function), *place((X, flags), mesh, spec)))
            assert np.isfinite(out[0]).all()
            assert np.isnan(out[1]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"most": 0}, ValueError, "max_global_tokens must be at least 1"),
        ({"most": 2.0}, TypeError, "max_global_tokens must be an int"),
        ({"axis_name": "rows"}, ValueError, r"'rows' is not an axis .* has \('tokens',\)"),
        ({"axis_name": "tokens", "mask": AT[0] > 0}, ValueError, "mask cannot be used with axis"),
    ],
    ids=str,
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        attend(place(X, make_mesh("Auto", tokens=4), P(None, "tokens")), **options)


LAYERS = {
    "a prefix": (
        jax_attn.WindowedAttention,
        {"window": 2, "global_prefix": 3, "global_projections": True},
        {"x": normal(2, 24, 8), "token_mask": AT >= [[5], [0]]},
    ),
    "a prefix in each segment": (
        jax_attn.WindowedAttention,
        {"window": 2, "global_prefix": 1, "max_global_tokens": 3},
        {"x": normal(2, 24, 8), "segment_ids": AT // 10},
    ),
    "class tokens": (
        jax_attn.NeighborhoodAttention,
        {"kernel_size": (3, 3)},
        {
            "x": normal(2, 16, 3, 8),
            "global_tokens": normal(2, 2, 8),
            "sizes": np.int32([[16, 3], [7, 2]]),
        },
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "manual"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, kind):
    build, options, arrays = LAYERS[name]
    shared = {"qk_transform": jax_attn.rotary(), "dropout_rate": 0.2, "deterministic": False}
    layer = randomize(build(2, 8, **options, **shared, rngs=nnx.Rngs(0)))
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)
    tokens, has_pair = P(None, "tokens"), "global_tokens" in arrays
    specs = (P(), P(), {n: P() if n in ("global_tokens", "sizes") else tokens for n in arrays})

    def apply(parameters, rest, arrays, **options):
        return nnx.merge(graph, parameters, rest, copy=True)(**arrays, **options)

    def step(function):
        def loss(*arguments):
            outs = function(*arguments)
            return sum(jnp.sin(x).mean() for x in jax.tree.leaves(outs)), outs

        return jax.jit(jax.grad(loss, has_aux=True))

    split = functools.partial(apply, **({} if kind == "Explicit" else {"axis_name": "tokens"}))
    if kind == "manual":
        split = jax.shard_map(
            split, in_specs=specs, out_specs=(tokens, P()) if has_pair else tokens
        )
    with jax.set_mesh(mesh := make_mesh(kind.replace("manual", "Explicit"), tokens=4)):
        placed = place((parameters, rest, arrays), mesh, specs)
        compiled = step(split).lower(*placed).compile()
        got = jax.device_get(compiled(*placed))
    assert_close(got, step(apply)(parameters, rest, arrays))
    assert not [c for c in collectives(compiled) if c[:2] == ("all-gather", "f32")]
