"""With `axis_name`, slices give one device's results, and exchange only their margins."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn._ops.patterns import NeighborhoodPattern
from jax_attn.reference._neighborhood import window_along
from tests.support import accuracy, cases
from tests.support.meshes import (
    argument_specs,
    collectives,
    make_mesh,
    place,
    shard_map_itself_gathers,
)
from tools import emulator

MESH = make_mesh(tokens=4)
EVERYTHING = {
    "token_mask": 0.85,
    "bias": True,
    "dropout_rate": 0.2,
    "additional": 3,
    "heads": 4,
    "kv_heads": 2,
}

# Each with the tokens that a device receives from each neighbour.
CASES = {
    "windowed": (
        cases.windowed(48, (3, 2), dilation=(1, 2, 3, 1), segments=0.1, **EVERYTHING),
        [9, 6],
    ),
    "window longer than a slice": (cases.windowed(20, 12, is_causal=True, bias=True), [5, 5, 2]),
    "no bound": (cases.windowed(12, (None, 0), dtype="bfloat16"), [3, 3, 3]),
    "ranges, sinks and a clipped table": (
        cases.windowed(
            20,
            (7, 2),
            key_range=np.random.default_rng(0).integers([[[0]], [[9]]], 20, (2, 2, 20)),
            sinks=True,
            bias=True,
            max_distance=3,
        ),
        [5, 2, 2],
    ),
    "finer": (cases.neighborhood((12, 3), (3, 3), finer=(2, 2), dropout_rate=0.3), [1, 1]),
    "image": (cases.neighborhood((28, 5), (5, 3), bias=True), [2, 2]),
    "edges shift windows across slices": (
        cases.neighborhood((12,), (4,), dilation=2, bias=True),
        [3, 2, 3, 2],
    ),
    "sizes and stride": (
        cases.neighborhood(
            (28, 5),
            (4, 3),
            stride=(3, 1),
            wrap=(False, True),
            batch=(3,),
            sizes=[[28, 5], [15, 5], [6, 5]],
            **EVERYTHING,
        ),
        [3, 2],
    ),
    "causal video": (
        cases.neighborhood((12, 3, 4), (3, 3, 2), stride=(2, 1, 1), is_causal=(True, False, False)),
        [2],
    ),
    "blocked": (cases.neighborhood((32,), (4,), stride=4), []),
    "periodic": (
        cases.neighborhood((12, 5), (6, 3), dilation=(2, 1), wrap=True, **EVERYTHING),
        [3, 3, 3, 1],
    ),
}


def with_globals(length, window, places, **options):
    """`places` has each example's global tokens. The bound is the most of them, unless given."""
    flags = np.stack([np.isin(np.arange(length), each) for each in places])
    most = options.pop("most", max(map(len, places)))
    bound = {} if most is None else {"max_global_tokens": most}
    return cases.windowed(length, window, global_mask=flags, **bound, **options)


# They lie at the ends of slices, within margins and beyond them, and on one device or on all.
SCATTERED = [[0, 9, 10, 11, 12, 23, 30, 47], [25, 26, 27]]
GLOBAL = {
    "everything": with_globals(
        48, (3, 2), SCATTERED, dilation=(1, 2, 3, 1), segments=0.05, global_qkv=True, **EVERYTHING
    ),
    "causal, with ranges": with_globals(
        48,
        4,
        SCATTERED,
        is_causal=True,
        key_range=np.random.default_rng(0).integers([[[-9]], [[20]]], [[[30]], [[60]]], (2, 2, 48)),
        sinks=True,
        dropout_rate=0.3,
    ),
    "in 16 bits": with_globals(48, 2, SCATTERED, dtype="bfloat16", global_qkv=True),
    "margins longer than a slice": with_globals(20, (7, 11), [[0, 19], []], dropout_rate=0.2),
    "all of them": with_globals(8, 0, [range(8), [7]], most=99, token_mask=0.8),
    "no bound": with_globals(48, 3, SCATTERED, most=None, global_qkv=True, **EVERYTHING),
}


def sliced(case, specs, axis_name="tokens", **settings):
    """Has the signature of an operation."""

    def function(**arguments):
        arrays = {name: arguments.pop(name) for name in (*case.inputs, *case.data)}
        operation = getattr(jax_attn, case.operation)
        return jax.shard_map(
            lambda arrays: operation(**arrays, **arguments, axis_name=axis_name),
            in_specs=({**specs[0], **specs[1]},),
            out_specs=specs[2],
            **settings,
        )(arrays)

    return function


def check(case, backend, mesh, specs, function):
    """Gives the collectives."""
    arguments = place(case.arguments, mesh, specs)
    with jax.set_mesh(mesh):
        compiled = case.program(function, backend=backend).lower(*arguments).compile()
        results = jax.device_get(compiled(*arguments))
    accuracy.assert_follows_rule(case, results, backend)
    accuracy.assert_padding_is_zero(case, results)
    return collectives(compiled)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["windowed", "sizes and stride", "periodic"])
def test_forward_mode_over_slices(name):
    case, _ = CASES[name]
    inputs, data, _ = specs = argument_specs(case, tokens="tokens")
    arguments = place((case.inputs, case.data, case.tangents), MESH, (inputs, data, inputs))
    with jax.set_mesh(MESH):
        results = jax.jit(case.tangent_step(sliced(case, specs), backend="cpu"))(*arguments)
        with jax_attn.forward_mode():
            check(case, "cpu", MESH, specs, sliced(case, specs))
    accuracy.assert_tangents_follow_rule(case, jax.device_get(results))


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_slices_equal_one_device(name, backend_name):
    case, pieces = CASES[name]
    specs = argument_specs(case, tokens="tokens")
    traffic = check(case, backend_name, MESH, specs, sliced(case, specs))

    def sizes(kind, *dtypes):
        return sorted(c.size for c in traffic if c.kind == kind and c.dtype in dtypes)

    # Keys and values go one way, and their gradients the other.
    key = case.inputs["key"]
    margins = sorted(key.size // key.shape[1] * tokens for tokens in pieces * 4)
    assert sizes("collective-permute", "f32", "bf16") == margins
    shared = [case.inputs[n].size for n in case.inputs if n not in ("query", "key", "value")]
    assert sizes("all-reduce", "f32") == sorted(shared)
    assert {c.kind for c in traffic} <= {"collective-permute", "all-reduce"}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", ["windowed", "ranges, sinks and a clipped table", "sizes and stride", "periodic"]
)
def test_on_cuda(name):
    case, _ = CASES[name]
    specs = argument_specs(case, tokens="tokens")
    with emulator.chip():
        check(case, "cuda", MESH, specs, sliced(case, specs))


@pytest.mark.sampled
@pytest.mark.parametrize("name", GLOBAL)
def test_global_tokens(name, backend_name):
    case = GLOBAL[name]
    specs = argument_specs(case, tokens="tokens")
    traffic = check(case, backend_name, MESH, specs, sliced(case, specs))
    gathered = {c.dtype for c in traffic if c.kind == "all-gather"}
    assert (gathered == {"s32"}) == ("max_global_tokens" in case.options)


@pytest.mark.parametrize("name", ["everything", "causal, with ranges"])
def test_global_tokens_on_cuda(name):
    specs = argument_specs(case := GLOBAL[name], tokens="tokens")
    with emulator.chip(), jax.default_matmul_precision("highest"):
        check(case, "cuda", MESH, specs, sliced(case, specs))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_beside_heads_that_jit_splits(kind):
    case, _ = CASES["windowed"]
    function = sliced(case, argument_specs(case, tokens="tokens"), axis_names={"tokens"})
    specs = argument_specs(case, tokens="tokens", heads="model", kv_heads="model")
    traffic = check(case, "cpu", make_mesh(kind, model=2, tokens=2), specs, function)
    unavoidable = {"all-gather"} if shard_map_itself_gathers(kind) else set()
    assert {c.kind for c in traffic} == {"collective-permute", "all-reduce"} | unavoidable


def test_over_two_mesh_axes():
    case, mesh = CASES["image"][0], make_mesh(hosts=2, chips=2)
    specs = argument_specs(case, tokens=("hosts", "chips"))
    check(case, "cpu", mesh, specs, sliced(case, specs, ("hosts", "chips")))
    with pytest.raises(ValueError, match=r"in the mesh's order, \('hosts', 'chips'\)"):
        check(case, "cpu", mesh, specs, sliced(case, specs, ("chips", "hosts")))


def test_over_a_mesh_axis_of_one():
    case, _ = CASES["periodic"]
    specs = argument_specs(case, tokens="tokens")
    check(case, "cpu", make_mesh(tokens=1, unused=4), specs, sliced(case, specs))


def test_wide_segment_ids_are_told_apart_across_slices(backend_name):
    x = np.random.default_rng(0).standard_normal((8, 1, 4), np.float32)
    ids = np.array([5, 5, 5, 1, 1, 3, 3, 3]) << 32

    def attend(x, ids, **options):
        return jax_attn.windowed_attention(x, x, x, 3, segment_ids=ids, **options)

    with jax.enable_x64(True):
        got = jax.shard_map(
            lambda x, ids: attend(x, ids, axis_name="tokens", backend=backend_name),
            mesh=MESH,
            out_specs=P("tokens"),
        )(*place((x, ids), MESH, P("tokens")))
    np.testing.assert_allclose(got, attend(x, ids >> 32), atol=1e-6)


def test_the_margin_holds_every_key_that_a_slice_sees():
    with jax.disable_jit(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax_attn.reference._neighborhood.jnp", np)
        for k, d, length, causal in itertools.product(range(1, 8), (1, 2, 3), range(1, 13), (0, 1)):
            at = np.arange(3 * length)
            sizes = at[:, None, None] + 1
            start = (at // length * length)[:, None]
            for s in range(1, k + 1):
                i, (lo, hi) = at[:, None], window_along(at[:, None], sizes, k, s, d, causal)
                seen = (at % d == i % d) & (lo <= at // d) & (at // d < hi) & (i < sizes)
                pattern = NeighborhoodPattern((k,), (s,), (d,), (bool(causal),), (False,))
                for has_sizes, pairs in [(True, seen.any(0)), (False, seen[-1])]:
                    before, after = pattern.margin(0, length, has_sizes)
                    held = (start - before <= at) & (at < start + length + after)
                    assert held[pairs].all(), (k, s, d, length, causal, has_sizes)


X = np.zeros((8, 1, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": np.ones(8, bool)}, "mask cannot be used with axis_name"),
        ({"block_mask": np.ones(4, bool), "block_size": 2}, "block_mask cannot be used with"),
        ({"bias": np.ones(8)}, "bias cannot be used with axis_name"),
        ({"query_offset": 0}, "with axis_name.*no query_offset"),
        ({"query": X[:3]}, r"same slice.*query \(3, 1, 4\)"),
        ({"axis_name": "other"}, "axis_name='other' is not an axis of an enclosing"),
        ({"axis_name": ()}, "axis_name must name one or more"),
    ],
)
def test_refusals(arguments, message):
    arguments = {"query": X, "key": X, "value": X, "axis_name": "tokens", **arguments}
    attend = jax.shard_map(
        lambda: jax_attn.windowed_attention(**arguments, window=2), mesh=MESH, out_specs=P("tokens")
    )
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(attend)


def test_the_whole_axis_must_be_within_the_limit():
    def attend():
        x = jnp.zeros((2**28, 1, 1))
        return jax_attn.neighborhood_attention(x, x, x, (3,), axis_name="tokens")

    with pytest.raises(ValueError, match=f"4 slices of {2**28}"):
        jax.eval_shape(jax.shard_map(attend, mesh=MESH, out_specs=P("tokens")))
