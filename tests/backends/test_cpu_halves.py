"""The CPU's ways through the halves of an attention."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given

from tests.backends.test_cpu_paths import WITH_TWINS, each_instruction_set, on_threads
from tests.support import accuracy, halves
from tests.support.backends import CPU_TARGETS, selected
from tests.support.cases import DTYPES, neighborhood, windowed
from tests.support.random_cases import generators

# Each is cut into several strips when there are many threads.
QUADS = {
    "a sequence": lambda: windowed(701, (19, 4), batch=(), dilation=2, heads=4, kv_heads=2),
    "an image with padding": lambda: neighborhood(
        (29, 23), (5, 4), sizes=[(29, 23), (13, 5)], dilation=(1, 2), scale=-0.5
    ),
    "wider than the ring": lambda: neighborhood(
        (7, 150), (3, 3), batch=(), heads=1, dim=150, value_dim=217, dtype="bfloat16"
    ),
    "strided and causal": lambda: neighborhood(
        (41, 19), (3, 9), batch=(), stride=(2, 3), is_causal=(False, True), dim=32, dtype="float16"
    ),
}
# With 1030 dimensions a panel holds 256 keys, and with few it holds 4096.
TILES = {
    "blocks that share keys": lambda: windowed(
        1201, (70, 90), batch=(), kv_heads=1, dim=6, value_dim=18, dtype="bfloat16"
    ),
    "gaps between keys": lambda: windowed(
        300, 70, dim=38, token_mask=0.8, segments=0.02, dilation=(1, 2), dtype="bfloat16"
    ),
    "panels of a sequence": lambda: windowed(301, (9, 4), batch=(), heads=1, dim=1030),
    "a window wider than a panel": lambda: windowed(4501, (4300, 9), queries=37, batch=(), dim=3),
    "panels of a video": lambda: neighborhood(
        (2, 15, 19),
        (2, 3, 2),
        batch=(),
        heads=1,
        dim=1030,
        stride=(1, 2, 1),
        is_causal=(False, False, True),
        dtype="float16",
    ),
    "one frame": lambda: neighborhood((1, 9, 11), (3, 3, 5)),
}
CASES = QUADS | TILES


@functools.cache
def case_of(name):
    return halves.of(CASES[name]())


def check(case, target):
    with selected(target):
        whole, cut = on_threads(case, 1), on_threads(case, 64)
    accuracy.assert_follows_rule(case, whole)
    accuracy.assert_padding_is_zero(case, whole)
    np.testing.assert_equal(cut, whole)


@each_instruction_set
@pytest.mark.parametrize("name", CASES)
def test_any_number_of_threads_gives_the_same_right_bits(name, target):
    check(case_of(name), target)


def test_a_step_is_two_calls_of_each_kernel():
    case = case_of("gaps between keys")
    text = accuracy.program(case, "cpu").lower(*case.arguments).as_text()
    assert sorted(re.findall(r"@jax_attn_(\w+)_product", text)) == sorted(["qk", "av", "avt"] * 2)
    assert "dot_general" not in text
    assert "gather" not in text


@pytest.mark.parametrize("name", ["a sequence", "an image with padding"])
def test_small_windows_take_the_quads(name):
    """A mask sends a call to the tiles, which sum in another order."""
    case = case_of(name)
    masked = case.data | {"token_mask": np.ones(case.inputs["key"].shape[:-2], bool)}
    program = accuracy.program(case, "cpu")
    own, tiled = (program(case.inputs, data, case.cotangents) for data in (case.data, masked))
    assert (own["second output"] != tiled["second output"]).any()
    assert (own["gradient of ['key']"] != tiled["gradient of ['key']"]).any()


@pytest.mark.parametrize("target", WITH_TWINS)
def test_products_in_bfloat16(target):
    case = case_of("blocks that share keys")
    with selected(target) as backend:
        in_twins = accuracy.run(case, backend)
    with selected("cpu-avx2") as backend:
        in_float32 = accuracy.run(case, backend)
    for name in ("output", "gradient of ['value']"):
        assert (in_twins[name] != in_float32[name]).mean() > 0.1


@each_instruction_set
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["a sequence", "blocks that share keys", "panels of a sequence"])
def test_a_bad_token_changes_no_bit_beyond_its_windows(name, bad, target):
    case, token = case_of(name), 97
    offsets = np.arange(len(case.inputs["key"])) - token
    (left, right), dilation = case.options["window"], case.options.get("dilation", 1)

    def reach(before, after):
        steps, rest = divmod(offsets, dilation)
        return (rest == 0) & (-before <= steps) & (steps <= after)

    def poison(x):
        x = x.copy()
        x[token] = bad
        return x

    inputs, cotangents = jax.tree.map(poison, (case.inputs, case.cotangents))
    with selected(target) as backend:
        clean = accuracy.run(case, backend)
        poisoned = jax.device_get(accuracy.program(case, backend)(inputs, case.data, cotangents))
    for result, x in poisoned.items():
        is_by_key = result in ("gradient of ['key']", "gradient of ['value']")
        near = reach(left, right) if is_by_key else reach(right, left)
        np.testing.assert_array_equal(x[~near], clean[result][~near], err_msg=result)
        assert (x != clean[result])[near].any(-1).all(), result


def random_case(random):
    axes, kv_heads = random.randint(1, 3), random.randint(1, 2)
    common = {
        "batch": (1,),
        "heads": kv_heads * random.randint(1, 2),
        "kv_heads": kv_heads,
        "dim": random.choice([1, 6, 19, 32, 64, 1030]),
        "value_dim": random.choice([None, 5, 40]),
        "token_mask": random.choice([None, None, 0.9]),
        "dtype": random.choice(DTYPES),
    }
    grid = [random.randint(1, [700, 30, 10][axes - 1]) for _ in range(axes)]
    kernel = [random.randint(1, [200, 13, 6][axes - 1]) for _ in grid]
    if common["dim"] > 64:  # the reference gathers every window
        kernel = [min(k, 3) for k in kernel]
    if axes == 1 and random.random() < 0.7:
        return windowed(
            grid[0],
            (kernel[0] // random.choice([1, 9]), random.randint(0, 40)),
            queries=random.choice([None, random.randint(1, grid[0])]),
            dilation=tuple(random.choice([1, 1, 3]) for _ in range(common["heads"])),
            segments=random.choice([None, None, 0.02]),
            **common,
        )
    return neighborhood(
        grid,
        tuple(kernel),
        sizes=random.choice([None, [random.randint(0, n) for n in grid]]),
        dilation=tuple(random.choice([1, 1, 2, 3]) for _ in grid),
        stride=tuple(random.choice([1, random.randint(1, k)]) for k in kernel),
        is_causal=tuple(random.random() < 0.2 for _ in grid),
        **common,
    )


@pytest.mark.slow
@given(generators)
def test_many_shapes(random):
    case = halves.of(random_case(random))
    for target in CPU_TARGETS:
        check(case, target)
