"""How the halves move their slots, on the emulator."""

import jax
import numpy as np
import pytest

import jax_attn
from tests.cuda.test_launches import untouched_zeros
from tools import emulator
from tools.cuda_report import halves
from tools.cuda_report.schedule import Problem
from tools.preferring import preferring

# With the most sectors that qk, av and avt may reach, over the fewest that would hold their slots.
PROBLEMS = {
    "a wide window": (Problem(1, (448,), 1, 128, (250,), shifts=False), (1.3, 1.3, 1.3)),
    "nat": (Problem(1, (24, 24), 1, 32, (7, 7)), (1.4, 1.4, 3.5)),
    "nat on tiles": (Problem(1, (24, 24), 1, 128, (7, 7)), (2, 2, 2)),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_slot_moves_once_beside_its_neighbours(name):
    problem, limits = PROBLEMS[name]
    for (role, launch), most in zip(halves.launches(problem).items(), limits, strict=True):
        assert launch.words == halves.slots(problem, role, launch)
        assert 1 <= 8 * launch.sectors / launch.words < most


@pytest.mark.parametrize("variant", ["general", "small"])
def test_beyond_2_to_the_31_slots(variant):
    """Only the last example's block runs. With fewer axes, XLA would copy the whole results."""
    grid, kernel, examples = (1, 1, 64), (1, 1, 127), 2**31 // (64 * 127) + 2
    rng = np.random.default_rng(0)
    vectors = untouched_zeros((examples, *grid, 1, 8))
    weights = untouched_zeros((examples, *grid, 1, 2 * 127)).view(np.float32)
    vectors[-1], weights[-1] = (rng.normal(size=x.shape[1:]) for x in (vectors, weights))

    @jax.jit
    def products(weights, x):
        options = {"kernel_size": kernel, "backend": "cuda"}
        out, pull_back = jax.vjp(lambda v: jax_attn.neighborhood_av(weights, v, **options), x)
        return jax_attn.neighborhood_qk(x, x, **options), out, *pull_back(x)

    with (
        emulator.chip(multiprocessors=2**20, last_blocks=1),
        preferring(emulator.backend().module, "mma_sync", variant),
    ):
        together = products(jax.device_put(weights), jax.device_put(vectors))
        for x, alone in zip(together, products(weights[-1], vectors[-1]), strict=True):
            assert np.asarray(alone).any()
            np.testing.assert_array_equal(np.asarray(x)[-1], alone)
