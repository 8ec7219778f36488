"""Attention to chosen blocks, on every back end."""

import numpy as np
import pytest

from tests.support import accuracy
from tests.support.cases import windowed


def chosen(*shape, share=0.4):
    return np.random.default_rng(shape).random(shape) < share


def blocks(length, block_size, block_mask=0.4, window=None, **options):
    return windowed(length, window, block_size=block_size, block_mask=block_mask, **options)


CASES = {
    "blocks of 64": blocks(453, 64, batch=(), dim=64, dtype="bfloat16"),
    "blocks of 128": blocks(600, 128, batch=(), heads=1, dim=16, dtype="float16"),
    "blocks that fit no tile": blocks(131, (7, 23), is_causal=True, token_mask=0.9),
    "each query chooses": blocks(150, (1, 64), sinks=True, additional=5),
    "single keys": blocks(150, (64, 1), 0.1, dropout_rate=0.2, softcap=3.0),
    "one block": blocks(37, 2**40, np.array([True, False])[:, None, None]),
    "nothing chosen": blocks(70, 16, 0.0),
    "by key head": blocks(100, 16, chosen(2, 7, 7), heads=6, kv_heads=2),
    "grouped heads of two dilations": blocks(
        300, (64, 32), 0.3, window=90, batch=(), heads=4, kv_heads=1, dilation=(1, 2, 1, 2)
    ),
    "a dilation beyond the blocks": blocks(400, 4, 0.05, window=50, batch=(), dilation=5),
    "more than 32 blocks apart": blocks(700, (70, 2), 0.01, batch=(), heads=1, dim=4),
    "one row for all": blocks(200, 32, chosen(2, 1, 1, 7), dense_bias=(200, 200)),
    "one column for all": blocks(100, 16, chosen(7, 1), window=(40, 3)),
    "a relative bias": blocks(700, (64, 32), 0.2, batch=(), bias=True, max_distance=500),
    "a dilated window": blocks(260, (32, 16), window=40, dilation=(1, 3), bias=True),
    "global tokens": blocks(200, 32, window=20, global_mask=0.1, global_qkv=True),
    "segments and ranges": blocks(
        200, 16, 0.6, segments=0.02, key_range=(np.arange(200) - 90, None)
    ),
    "fewer queries": blocks(300, (16, 64), queries=70, query_offset=[5, 230]),
    "one query": blocks(300, 64, queries=1, query_offset=299, heads=4, kv_heads=1),
    "beside a mask of keys": blocks(100, 16, mask=(2, 1, 1, 100)),
    "beside a mask of pairs": blocks(100, (16, 8), mask=(100, 100)),
    "many chosen keys": blocks(
        2900, 64, 0.8, batch=(), heads=1, dim=4, queries=130, query_offset=0, additional=3
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, backend):
    accuracy.check(CASES[name], backend)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_tangents(name, backend):
    accuracy.check_tangents(CASES[name], backend)
