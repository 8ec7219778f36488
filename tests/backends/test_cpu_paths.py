"""The CPU's ways through local attention: quads, tiles, and tiles that multiply bfloat16."""

import dataclasses
import functools
import re
import subprocess

import jax
import numpy as np
import pytest
from hypothesis import given

from jax_attn._dispatch.selection import CPU
from tests.support import accuracy, cases
from tests.support.backends import CPU_TARGETS, selected
from tests.support.random_cases import generators
from tools import ROOT

each_instruction_set = pytest.mark.parametrize("target", CPU_TARGETS)
WITH_TWINS = [target for target in CPU_TARGETS if target.endswith("_bf16")]

# Each is cut into several strips when there are many threads.
SMALL = {
    "a sequence": lambda: cases.windowed(
        701, (9, 4), batch=(1,), dilation=2, heads=4, kv_heads=2, bias=True, max_distance=3
    ),
    "an image with padding": lambda: cases.neighborhood(
        (29, 23), (5, 4), sizes=[(29, 23), (13, 18)], dilation=(1, 2), bias=True, sinks=True
    ),
    "wider than the ring": lambda: cases.neighborhood(
        (7, 150), (3, 3), batch=(), heads=1, dim=150, value_dim=67, bias=True, dtype="bfloat16"
    ),
    "strided and causal": lambda: cases.neighborhood(
        (41, 19), (3, 7), batch=(), stride=(2, 3), is_causal=(True, False), bias=True
    ),
    "dilated down to one line": lambda: cases.neighborhood(
        (3, 301), (1, 8), batch=(), dilation=(3, 1), dim=32, kv_heads=1, dtype="float16"
    ),
    "masked, with additional keys": lambda: cases.neighborhood(
        (33, 21),
        (7, 5),
        token_mask=0.7,
        additional=5,
        additional_mask=0.7,
        heads=4,
        kv_heads=2,
        bias=True,
        dilation=(1, 2),
    ),
    "a masked sequence": lambda: cases.windowed(
        650, (3, 8), token_mask=0.4, additional=2, dim=19, value_dim=7, dtype="bfloat16"
    ),
}
WIDE = {
    "gaps between keys": lambda: cases.windowed(
        300, 70, dim=38, value_dim=18, token_mask=0.8, global_mask=0.02, dtype="bfloat16"
    ),
    "odd lines of keys": lambda: cases.neighborhood(
        (15, 17), (12, 13), batch=(), dim=32, kv_heads=1, dropout_rate=0.2, dtype="bfloat16"
    ),
}


@functools.cache
def case_of(name):
    return (SMALL | WIDE)[name]()


def on_threads(case, threads, run=accuracy.run):
    CPU.module.plan_for_threads(threads)
    try:
        return run(case, "cpu")
    finally:
        CPU.module.plan_for_threads(0)


@pytest.mark.sampled
@each_instruction_set
@pytest.mark.parametrize("name", SMALL)
def test_quads_give_the_same_bits_however_strips_are_cut(name, target):
    check_quads(case_of(name), target)


@pytest.mark.sampled
@each_instruction_set
@pytest.mark.parametrize("name", SMALL | WIDE)
def test_tangents_have_the_same_bits_on_any_number_of_threads(name, target):
    check_tangents(case_of(name), target)


def check_tangents(case, target):
    with selected(target) as backend:
        accuracy.check_tangents(case, backend)
        np.testing.assert_equal(*(on_threads(case, n, accuracy.run_tangents) for n in (1, 64)))


@pytest.mark.parametrize("name", ["a sequence", "gaps between keys"])
def test_tangents_take_a_kernel_of_their_own(name):
    case = case_of(name)
    program = accuracy.tangent_program(case, "cpu")
    text = program.lower(case.inputs, case.data, case.tangents).as_text()
    assert re.findall(r"@jax_attn_(local\w+)", text) == ["local_forward", "local_tangent"]
    assert "dot_general" not in text


@pytest.mark.parametrize("name", SMALL)
def test_small_windows_take_the_quads(name):
    """Dropout that drops nothing sends a call to the tiles, which sum in another order."""
    case = case_of(name)
    dropping = dataclasses.replace(
        case,
        data=case.data | {"dropout_rng": jax.random.key(0)},
        options=case.options | {"dropout_rate": 1e-12},
    )
    own, tiled = accuracy.run(case, "cpu"), accuracy.run(dropping, "cpu")
    accuracy.assert_follows_rule(case, tiled)
    assert any((own[name] != tiled[name]).any() for name in own)


def check_quads(case, target):
    with selected(target):
        whole, cut = on_threads(case, 1), on_threads(case, 64)
    accuracy.assert_follows_rule(case, whole)
    accuracy.assert_padding_is_zero(case, whole)
    np.testing.assert_equal(cut, whole)


@pytest.mark.slow
@given(generators)
def test_many_small_windows(random):
    dilation = [random.choice([1, 1, 2, 3]) for _ in range(2)]
    kernel = [random.randint(1, 9) for _ in range(2)]
    grid = [k * d + random.choice([0, 1, 2, 7, 30]) for k, d in zip(kernel, dilation, strict=True)]
    common = {
        "batch": (random.randint(1, 2),),
        "kv_heads": random.choice([1, 2]),
        "dim": random.choice([1, 6, 19, 32, 64]),
        "value_dim": random.choice([None, 5, 40]),
        "bias": random.random() < 0.6,
        "sinks": random.random() < 0.3,
        "token_mask": random.choice([None, 0.3, 0.9]),
        "additional": (additional := random.choice([None, None, 1, 4, 13])),
        "additional_mask": additional and random.choice([None, 0.5]),
        "dtype": random.choice(cases.DTYPES),
    }
    if random.random() < 0.3:
        window = (random.randint(0, 40), random.randint(0, 40))
        case = cases.windowed(random.randint(9, 700), window, dilation=dilation[0], **common)
    else:
        least = np.multiply(kernel, dilation).tolist()
        sizes = [list(map(random.randint, least, grid)) for _ in range(*common["batch"])]
        case = cases.neighborhood(
            grid,
            tuple(kernel),
            sizes=random.choice([None, sizes]),
            dilation=tuple(dilation),
            stride=tuple(random.choice([1, random.randint(1, k)]) for k in kernel),
            is_causal=tuple(random.random() < 0.2 for _ in kernel),
            **common,
        )
    for target in CPU_TARGETS:
        check_quads(case, target)
        check_tangents(case, target)


@pytest.mark.parametrize("target", WITH_TWINS)
@pytest.mark.parametrize("name", WIDE)
def test_products_in_bfloat16(name, target):
    case = case_of(name)
    with selected(target):
        results = on_threads(case, 3)
    with selected("cpu-avx2"):
        in_float32 = accuracy.run(case, "cpu")
    accuracy.assert_follows_rule(case, results)
    accuracy.assert_padding_is_zero(case, results)
    assert (results["output"] != in_float32["output"]).mean() > 0.1


@each_instruction_set
def test_equal_values_come_through_rounded_weights_unchanged(target):
    case = case_of("gaps between keys")
    inputs = case.inputs | {"value": np.full_like(case.inputs["value"], 255)}
    with selected(target):
        results = jax.device_get(accuracy.program(case, "cpu")(inputs, case.data, case.cotangents))
    assert (results["output"][case.data["token_mask"]] == 255).all()


@each_instruction_set
def test_equal_values_have_no_tangent_from_rounded_weights(target):
    case = case_of("gaps between keys")
    inputs = case.inputs | {"value": np.full_like(case.inputs["value"], 255)}
    tangents = case.tangents | {"value": np.zeros_like(inputs["value"])}
    with selected(target):
        results = jax.device_get(accuracy.tangent_program(case, "cpu")(inputs, case.data, tangents))
    # Terms of about 255 cancel in float32. In bfloat16 they would leave about 0.1.
    assert np.abs(results["tangent of output"].astype(np.float32)).max() < 1e-3


def test_a_stalled_thread_holds_up_no_other_and_adds_keep_their_order(tmp_path):
    run = functools.partial(subprocess.run, cwd=ROOT, check=True, timeout=100)
    sources = ["tests/backends/stalled_thread.cc", "cpu/workers.cc"]
    run(["c++", "-std=c++17", "-pthread", "-I.", *sources, "-o", tmp_path / "program"])
    assert run([tmp_path / "program"], capture_output=True).stdout.split() == [
        b"%d" % item for item in range(12)
    ]
