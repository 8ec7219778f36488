"""What only a real GPU can show. `make gpu-check` alone collects this file.

In a rehearsal the large problems are smaller, or the emulator runs just their last blocks.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.cuda.test_kernels import FEATURES
from tests.ops.test_steps import EVERY_FEATURE
from tests.support import accuracy, cases, halves
from tests.support.backends import ON_GPU, cuda_backend, on_cuda
from tools.preferring import preferring

SMALL = {
    "plain": cases.neighborhood((9, 11), (5, 4), dim=64, dtype="bfloat16"),
    "features": cases.windowed(
        150, 9, kv_heads=1, global_mask=0.05, segments=0.02, dtype="float16", **FEATURES
    ),
    "wgmma": cases.windowed(333, 200, batch=(1,), heads=1, dim=128, dtype="bfloat16"),
    "wgmma with masks": cases.windowed(
        333, 200, batch=(1,), kv_heads=1, dim=64, token_mask=0.9, sinks=True, dtype="float16"
    ),
    # Enough heads for each block of the kernels for small windows to take several.
    "small windows": cases.neighborhood(
        (9, 11), (5, 5), batch=(128 if ON_GPU else 1,), heads=4, bias=True, dtype="float16"
    ),
    "split": cases.windowed(1100, None, queries=3, batch=(1,), heads=1, dim=136),
    "recurrence": cases.self_referential(19, 96, heads=1, reset=0.1, token_mask=0.9, state=True),
    "large recurrence": cases.self_referential(5, 200, batch=(1,), heads=1),
}


@pytest.mark.parametrize("name", SMALL)
def test_small_cases(name):
    """Few enough for compute-sanitizer."""
    with on_cuda() as backend:
        accuracy.check(SMALL[name], backend)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_small_cases_of_a_step(dtype):
    with on_cuda() as backend:
        accuracy.check_step(cases.windowed(300, **EVERY_FEATURE, dtype=dtype), backend)
        accuracy.check_step(cases.windowed(900, None, queries=1, dim=128, dtype=dtype), backend)


@pytest.mark.parametrize("name", ["plain", "features", "split"])
def test_small_cases_of_tangents(name):
    with on_cuda() as backend:
        accuracy.check_tangents(SMALL[name], backend)


@pytest.mark.parametrize("name", ["plain", "small windows"])
def test_small_cases_of_the_halves(name):
    with on_cuda() as backend:
        accuracy.check(halves.of(SMALL[name]), backend)


def size(full):
    return full if ON_GPU else full // 20


BUSY = {
    "windowed": cases.windowed(
        size(9001), size(300), kv_heads=1, global_mask=0.01, dtype="bfloat16", **FEATURES
    ),
    "neighborhood": cases.neighborhood((size(161), size(167)), (9, 9), heads=3, dim=64, bias=True),
    "wide": cases.neighborhood((size(20000),), (size(999),), dim=128, dtype="float16"),
    "masked": cases.windowed(
        size(9001), size(4000), kv_heads=1, dim=64, segments=0.001, sinks=True, dtype="bfloat16"
    ),
    "capped, with a bias": cases.windowed(
        size(9001), size(3000), dim=128, softcap=5.0, bias=True, dtype="bfloat16"
    ),
    "recurrence": cases.self_referential(
        size(200), 96, batch=(size(20),), heads=8, reset=0.01, softmaxed=True
    ),
}


@pytest.mark.parametrize("name", BUSY)
def test_results_repeat_bit_for_bit(name):
    with on_cuda() as backend:
        first, *others = (accuracy.run(BUSY[name], backend) for _ in range(6))
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_halves_repeat_bit_for_bit(dtype):
    case = halves.of(cases.neighborhood((size(161), size(167)), (7, 7), heads=3, dtype=dtype))
    with on_cuda() as backend:
        first, *others = (accuracy.run(case, backend) for _ in range(6))
    for other in others:
        np.testing.assert_equal(other, first)


def test_none_chooses_the_kernels():
    case = SMALL["features"]
    with on_cuda(by_default=True):
        program = case.program(jax_attn.windowed_attention).lower(*case.arguments)
    assert "@jax_attn_cuda_local_backward" in program.as_text()


@pytest.mark.parametrize("variant", ["plain", "small"])
@pytest.mark.parametrize("copies", [70_000, *([2**31 // (64 * 64) + 1] if ON_GPU else [])])
def test_beyond_65535_examples_and_2_to_the_31_elements(copies, variant):
    """The larger takes 26 GB."""
    case = cases.windowed(64, 3, batch=(), heads=1, dim=64, dtype="float16")
    case.inputs["key"] = case.inputs["value"] = x = case.inputs["query"]
    case.cotangents[0][:], case.cotangents[1][:] = x, 0

    @jax.jit
    def last_of_copies(x):
        x = jnp.broadcast_to(x, (copies, *x.shape))
        step = case.step(jax_attn.windowed_attention, backend="cuda")
        results = step(dict.fromkeys(case.inputs, x), {}, (x, jnp.zeros(x.shape[:-1])))
        return {name: result[-1] for name, result in results.items()}

    with (
        on_cuda(last_blocks=2, multiprocessors=2**20),
        preferring(cuda_backend().module, "mma_sync", variant),
    ):
        results = jax.device_get(last_of_copies(x))
    accuracy.assert_follows_rule(case, results)
