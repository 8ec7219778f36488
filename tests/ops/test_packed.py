"""Long rows of packed sequences, in which the back ends look only where each one lies."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._kernels.local import segments
from tests.support import accuracy, cases
from tools import emulator

AT = np.arange(600)
# In any order, with one that comes in two pieces, and padding under another's id.
IDS = np.stack([np.array([7, -3, 2**31 - 1, 40, -3, 5])[AT // 100], AT // 37 * 1201])
REAL = np.stack([AT >= 0, (AT > 20) & (AT < 580)])
IDS[1, ~REAL[1]] = 1201

CASES = {
    "with global tokens": {"global_mask": AT % 90 == 30, "global_qkv": True, "additional": 2},
    "with few queries": {"window": (300, 250), "bias": True, "dilation": (1, 3), "queries": 170},
}


@functools.cache
def case_of(name):
    options = {"window": None, "dim": 8, **CASES[name]}
    return cases.windowed(len(AT), segments=IDS, token_mask=REAL, **options)


@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(name, exact_backend):
    accuracy.check(case_of(name), exact_backend)


def test_the_bounds_are_tight():
    ids = np.random.default_rng(0).integers(-(2**31), 2**31, 320, np.int32).repeat(128)
    first = np.arange(len(ids)) // 128 * 128
    want = np.stack([first, first + 128], -1)
    np.testing.assert_array_equal(jax.jit(segments.bounds)(ids, None), want)


def test_the_cuda_kernels_read_what_they_would_within_a_window():
    x, ids = np.ones((1536, 1, 8), np.float16), np.arange(1536) // 128

    def bytes_read(window):
        def total(x):
            return jax_attn.windowed_attention(
                x, x, x, window, segment_ids=ids, backend="cuda"
            ).sum()

        with emulator.chip() as launches:
            jax.block_until_ready(jax.jit(jax.grad(total))(x))
            return sum(launch.bytes_read for launch in launches())

    assert 0 < bytes_read(None) <= bytes_read(128)
