"""The halves of an attention, on every back end."""

import functools

import pytest

from tests.support import accuracy, halves
from tests.support.cases import neighborhood, windowed

CASES = {
    "window": lambda: windowed(113, 9),
    "wide window": lambda: windowed(301, (170, 40), batch=(), heads=1, dim=64, dtype="bfloat16"),
    "window past both ends": lambda: windowed(7, (11, 0), dim=3, value_dim=37, scale=-2.0),
    "one slot": lambda: windowed(37, 0, batch=(2, 3), dtype="float16"),
    "masks": lambda: windowed(131, (3, 17), token_mask=0.8, segments=0.05, dilation=3),
    "dilation by head": lambda: windowed(
        67, 5, heads=4, kv_heads=2, dilation=(1, 2, 5, 70), token_mask=0.9
    ),
    "fewer queries": lambda: windowed(83, (20, 2), queries=5, heads=6, kv_heads=2, segments=0.1),
    "no tokens": lambda: windowed(0, 2),
    "no queries": lambda: windowed(5, 2, queries=0),
    "nat": lambda: neighborhood((19, 23), (7, 7), dim=32, bias=True),
    "nat in 16 bits": lambda: neighborhood((14, 17), (7, 5), dim=32, dtype="bfloat16"),
    "sizes": lambda: neighborhood(
        (13, 11), (5, 4), batch=(3,), sizes=[[13, 11], [3, 7], [0, 5]], bias=True, dilation=(2, 1)
    ),
    "strides": lambda: neighborhood(
        (17, 13), (5, 6), stride=(3, 2), is_causal=(True, False), token_mask=0.8, bias=True
    ),
    "kernel past the grid": lambda: neighborhood((3, 9), (5, 4), dilation=(1, 3), kv_heads=1),
    "video": lambda: neighborhood(
        (6, 9, 11), (3, 5, 7), batch=(), is_causal=(True, False, False), dim=40, dtype="float16"
    ),
    "periodic": lambda: neighborhood(
        (7, 12), (3, 4), wrap=(False, True), dilation=(1, 3), token_mask=0.9, bias=True
    ),
    "finer queries": lambda: neighborhood((5, 7), (3, 3), finer=(2, 3), kv_heads=1, bias=True),
    "large heads": lambda: neighborhood((41,), (13,), batch=(), heads=1, dim=256, value_dim=130),
}


@functools.cache
def case_named(name):
    return halves.of(CASES[name]())


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, backend):
    accuracy.check(case_named(name), backend)
