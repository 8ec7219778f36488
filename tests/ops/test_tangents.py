"""Forward mode follows the accuracy rule, with every feature and on every back end."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_attn
from tests.ops import test_neighborhood, test_patterns, test_self_referential, test_windowed
from tests.support import accuracy, cases

SHARED = {
    f"{source}: {name}": case
    for source, group in {
        "windowed": test_windowed.CASES,
        "neighborhood": test_neighborhood.CASES,
        "patterns": test_patterns.CASES,
        "self_referential": test_self_referential.CASES,
    }.items()
    for name, case in group.items()
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SHARED)
def test_a_case_of_the_shared_suite(name, backend):
    accuracy.check_tangents(SHARED[name], backend)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_every_feature_at_once(dtype, backend):
    accuracy.check_tangents(test_windowed.EVERYTHING_CASES[dtype], backend)


@pytest.mark.sampled
@pytest.mark.parametrize("dim", test_windowed.HEAD_DIMS)
def test_head_dim(dim, backend):
    accuracy.check_tangents(test_windowed.HEAD_DIMS[dim], backend)


@pytest.mark.sampled
@pytest.mark.parametrize("name", test_windowed.HOST_CASES)
def test_wide_or_many_heads(name, host_backend):
    accuracy.check_tangents(test_windowed.HOST_CASES[name], host_backend)


def test_a_row_of_only_minus_infinity(backend):
    accuracy.check_tangents(test_windowed.INFINITE_BIAS, backend)


# The second is for the kernels of small windows.
WITH_EVERY_INPUT = {
    "sequence": cases.windowed(
        53,
        (13, 6),
        kv_heads=1,
        token_mask=0.8,
        global_mask=0.1,
        global_qkv=True,
        bias=True,
        dense_bias=(2, 53, 53),
        sinks=True,
        additional=5,
        softcap=2.0,
        dropout_rate=0.25,
    ),
    "image": cases.neighborhood(
        (7, 11),
        (3, 5),
        sizes=[(7, 11), (5, 6)],
        heads=4,
        kv_heads=2,
        bias=True,
        sinks=True,
        additional=3,
    ),
}
MOVING = [
    *((name, (alone,)) for name, case in WITH_EVERY_INPUT.items() for alone in case.inputs),
    ("sequence", ("query", "additional_values")),
    ("sequence", ("key", "value", "bias")),
    ("image", ("query", "value")),
    ("image", ("key", "relative_bias")),
]


@pytest.mark.sampled
@pytest.mark.parametrize("subset", MOVING, ids=lambda each: f"{each[0]}: {', '.join(each[1])}")
def test_some_inputs_move(subset, backend):
    name, moving = subset
    accuracy.check_tangents(WITH_EVERY_INPUT[name], backend, moving)


@pytest.mark.sampled
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_one_global_projection_moves(part, backend):
    """The other two must not take the tangents of the ordinary projections."""
    case = WITH_EVERY_INPUT["sequence"]
    projections, tangents = case.inputs["global_qkv"], case.tangents["global_qkv"]

    def attend(global_qkv, **others):
        own = tuple(global_qkv[i] if i == part else projections[i] for i in range(3))
        return jax_attn.windowed_attention(global_qkv=own, **others)

    zeros = tuple(t if i == part else np.zeros_like(t) for i, t in enumerate(tangents))
    symbolic = jax.jit(case.tangent_step(attend, backend=backend))
    got, want = (
        program(case.inputs, case.data, case.tangents | {"global_qkv": zeros})
        for program in (symbolic, accuracy.tangent_program(case, backend))
    )
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=1e-5, equal_nan=False)


def _with_offset(dtype):
    case = cases.windowed(200, None, batch=(1,), dim=32, dtype=dtype)
    shifted = {name: (8 + case.inputs[name]).astype(dtype) for name in ("key", "value")}
    return dataclasses.replace(case, inputs=case.inputs | shifted)


WITH_OFFSET = {dtype: _with_offset(dtype) for dtype in ("bfloat16", "float16")}


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", WITH_OFFSET)
def test_keys_and_values_that_share_an_offset(dtype, backend):
    accuracy.check_tangents(WITH_OFFSET[dtype], backend)
