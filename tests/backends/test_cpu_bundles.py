"""The CPU's kernels for small maps that every query sees whole, with a head to each lane."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.support import accuracy, cases
from tests.support.backends import CPU_TARGETS, selected

each_instruction_set = pytest.mark.parametrize("target", CPU_TARGETS)
CASES = {
    "a last stage": lambda: cases.neighborhood((7, 7), (7, 7), heads=16, dim=32, bias=True),
    "bundles across examples": lambda: cases.neighborhood(
        (2, 3, 5), (2, 3, 5), batch=(3,), heads=19, dim=5, value_dim=18, bias=True, stride=(1, 3, 2)
    ),
    "a line": lambda: cases.neighborhood(
        (11,), (11,), batch=(), heads=17, dim=19, dtype="bfloat16"
    ),
    "one token": lambda: cases.neighborhood((1, 1), (1, 1), heads=16, dim=1, dtype="float16"),
}
NEARLY = {
    "one key short": lambda: cases.neighborhood((3, 4), (3, 3), heads=16),
    "causal": lambda: cases.neighborhood((3, 3), (3, 3), heads=16, is_causal=(False, True)),
    "padded": lambda: cases.neighborhood((3, 3), (3, 3), heads=16, token_mask=0.7),
    "shared keys": lambda: cases.neighborhood((3, 3), (3, 3), heads=32, kv_heads=16),
    "finer queries": lambda: cases.neighborhood((3, 3), (3, 3), heads=16, finer=(2, 1)),
}


@functools.cache
def case_of(name):
    return (CASES | NEARLY)[name]()


@pytest.mark.sampled
@each_instruction_set
@pytest.mark.parametrize("name", CASES | NEARLY)
def test_every_pass(name, target):
    with selected(target) as backend:
        accuracy.check(case_of(name), backend)
        accuracy.check_tangents(case_of(name), backend)


@pytest.mark.parametrize("moving", ["query", "key", "value", "relative_bias"])
def test_one_input_moves(moving):
    accuracy.check_tangents(case_of("bundles across examples"), "cpu", (moving,))


@pytest.mark.parametrize("name", [*CASES][:-1])
def test_they_take_these_calls(name):
    """A mask sends a call to other kernels, which sum in another order."""
    case = case_of(name)
    real = np.ones(case.inputs["key"].shape[:-2], bool)
    masked = dataclasses.replace(case, data=case.data | {"token_mask": real})
    own, other = (accuracy.run(each, "cpu")["second output"] for each in (case, masked))
    assert (own != other).any()


def changed(case, inputs, cotangents):
    return jax.device_get(accuracy.program(case, "cpu")(inputs, case.data, cotangents))


@pytest.mark.parametrize("role", ["query", "key", "value"])
def test_a_nan_that_the_loss_does_not_use_spoils_nothing(role):
    case = case_of("bundles across examples")
    unused = (1, 0, 2, 1, 4) if role == "query" else (1, ..., 4)
    cotangents = tuple(map(np.array, case.cotangents))
    cotangents[0][(*unused, slice(None))] = cotangents[1][unused] = 0
    spoilt = case.inputs[role].copy()
    spoilt[1, 0, 2, 1, 4] = np.nan
    want, got = (changed(case, case.inputs | own, cotangents) for own in ({}, {role: spoilt}))
    assert np.isnan(got["output"][(*unused, slice(None))]).all()
    for name in want.keys() - {"output", "second output"}:
        np.testing.assert_array_equal(got[name], want[name], err_msg=name)


def test_a_head_whose_bias_hides_every_key():
    case = case_of("bundles across examples")
    bias = case.inputs["relative_bias"].copy()
    bias[3] = -np.inf
    hidden = dataclasses.replace(case, inputs=case.inputs | {"relative_bias": bias})
    accuracy.check(hidden, "cpu")
    accuracy.check_tangents(hidden, "cpu")
