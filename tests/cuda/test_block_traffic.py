"""What the kernels read under a mask over blocks, by the emulator's counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tools import emulator, toolkit
from tools.preferring import preferring

BLOCKS, DIM = 6, 64


def scattered(count):
    """So many blocks in each row and in each column, in no order."""
    rng = np.random.default_rng(0)
    band = (np.arange(BLOCKS) - np.arange(BLOCKS)[:, None]) % BLOCKS < count
    return band[rng.permutation(BLOCKS)][:, rng.permutation(BLOCKS)]


def every_pass(tokens, **masks):
    def attend(x):
        return jax_attn.windowed_attention(x, x, x, None, **masks, backend="cuda")

    @jax_attn.forward_mode()
    def passes(x):
        out, push_forward = jax.linearize(attend, x)
        return push_forward(x), jax.linear_transpose(push_forward, x)(out)

    with emulator.chip(multiprocessors=1) as launched:
        jax.block_until_ready(jax.jit(passes)(jnp.zeros((tokens, 1, DIM), jnp.bfloat16)))
        return {toolkit.short_name(x.kernel): x for x in launched() if x.row_tile}


@pytest.mark.parametrize(("family", "size"), [("mma_sync", 64), ("wgmma", 128)])
def test_each_chosen_block_is_read_once_and_no_other(family, size):
    with preferring(emulator.backend().module, family):
        none, one, three = (
            every_pass(BLOCKS * size, block_mask=scattered(count), block_size=size)
            for count in (0, 1, 3)
        )
    assert [name.endswith("wgmma") for name in none].count(True) == 3 * (family == "wgmma")
    assert len(none) == 4
    for name, launch in none.items():
        rows, arrays = launch.row_tile[-1], 4 if "tangent" in name else 2
        vectors = BLOCKS * size // rows * size * arrays * DIM * 2  # for one block of each row
        assert launch.multiply_adds == 0
        assert three[name].multiply_adds == 3 * one[name].multiply_adds
        # Beside the vectors there are the mask itself, and the queries' statistics.
        for count, launches in ((1, one), (3, three)):
            assert 1 <= (launches[name].bytes_read - launch.bytes_read) / (count * vectors) < 1.15


def test_a_mask_of_pairs_skips_the_same_tiles():
    pairs = np.kron(scattered(2), np.ones((64, 64), bool))
    with preferring(emulator.backend().module, "mma_sync"):
        by_block = every_pass(len(pairs), block_mask=scattered(2), block_size=64)
        by_pair = every_pass(len(pairs), mask=pairs)
    assert len(by_block) == 4
    for name, launch in by_block.items():
        assert 0 < launch.barriers == by_pair[name].barriers


@pytest.mark.parametrize(
    ("size", "rows", "on_wgmma"),
    [(64, 8, False), (128, 4, True), ((1, 128), 512, False), ((1, 128), 1, True), (1, 512, True)],
    ids=str,
)
def test_an_h100_leaves_narrow_blocks_to_narrow_tiles(size, rows, on_wgmma):
    mask = np.ones((rows, 512 // np.ravel(size)[-1]), bool)
    x = jnp.zeros((512, 1, DIM), jnp.bfloat16)
    with emulator.chip(last_blocks=0) as launched:
        jax_attn.windowed_attention(
            x, x, x, None, block_mask=mask, block_size=size, backend="cuda"
        ).block_until_ready()
        assert ["wgmma" in x.kernel for x in launched() if x.row_tile] == [on_wgmma]
