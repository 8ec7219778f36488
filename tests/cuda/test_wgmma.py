"""The kernels that an H100 alone has. These tests also run on a real GPU."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from tests.cuda.test_kernels import GROUPED, ONE, SPLIT
from tests.ops import test_block_masks, test_neighborhood, test_patterns, test_windowed
from tests.support import accuracy, cases
from tests.support.backends import ON_GPU, on_wgmma
from tools import emulator, toolkit

MATHS = {"BFloat16": "bfloat16", "Float16": "float16"}
KERNELS = [("wide", 64), ("wide", 128), ("general", 64), ("general", 128)]


@functools.cache
def round_the_ring(dtype, dim):
    """A block's items have more tiles than its rings have slots, whole and partial."""
    return cases.windowed(333, (290, 70), **ONE, dim=dim, value_dim=dim - 8, dtype=dtype)


@pytest.mark.sampled
@pytest.mark.parametrize(("variant", "dim"), KERNELS)
@pytest.mark.parametrize("math", MATHS)
def test_each_kernel(math, variant, dim):
    with on_wgmma(variant, multiprocessors=1) as backend:
        accuracy.check(round_the_ring(MATHS[math], dim), backend)
        launches = [] if ON_GPU else emulator.controls().launches()
    names = [toolkit.short_name(launch.kernel) for launch in launches if launch.row_tile]
    assert ON_GPU or names == [
        f"{math} {role} {variant} {dim} wgmma" for role in ("forward", "dQ", "dKV")
    ]


SHARED = {
    f"{source}: {name}": case
    for source, group in {
        "windowed": test_windowed.CASES,
        "neighborhood": test_neighborhood.CASES,
        "patterns": test_patterns.CASES,
        "grouped": GROUPED,
        "split": SPLIT,
        "blocks": test_block_masks.CASES,
    }.items()
    for name, case in group.items()
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SHARED)
def test_a_case_of_the_shared_suite(name):
    turn = list(SHARED).index(name)
    case = SHARED[name].for_wgmma(["bfloat16", "float16"][turn % 2])
    has_tokens = any(
        x.size for name, x in case.inputs.items() if name in ("key", "additional_keys")
    )
    # JAX drops a call whose empty results pass through the check of its offset.
    has_tokens &= case.inputs["query"].size > 0 or "query_offset" not in case.data
    chip = {"multiprocessors": 1} if name.startswith("grouped") or turn // 2 % 2 else {}
    with on_wgmma(serves=has_tokens, **chip) as backend:
        accuracy.check(case, backend)


AT = np.arange(700)
REAL_MODELS = {
    # Whole tiles that no row sees lie at the start of a walk, within it and at its end.
    "gaps": cases.windowed(700, None, **ONE, token_mask=np.isin(AT // 64, [2, 3, 7]), dim=72),
    "everything": cases.windowed(
        450,
        (300, 0),
        batch=(1,),
        heads=2,
        kv_heads=1,
        dim=128,
        token_mask=0.95,
        segments=AT[:450] // 330,
        key_range=(AT[:450] // 200 * 150, None),
        sinks=True,
        additional=5,
    ),
    "video": cases.neighborhood(
        (6, 9, 11), (5, 7, 8), **ONE, dim=96, is_causal=(True, False, False)
    ),
    # Some of a tile's columns come near the cap, and others do not.
    "soft cap": cases.windowed(300, (260, 0), **ONE, dim=128, softcap=5.0),
    "bias": cases.neighborhood((13, 21), (9, 17), batch=(1,), heads=2, dim=40, bias=True),
    "cap and clipped bias": cases.windowed(
        300, None, **ONE, dim=64, softcap=2.0, bias=True, max_distance=9
    ),
    "growing logits": cases.windowed(400, None, **ONE, dim=64, scale=2.0),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", REAL_MODELS)
def test_long_walks(name):
    with on_wgmma(multiprocessors=1) as backend:
        accuracy.check(REAL_MODELS[name].for_wgmma("bfloat16"), backend)


@pytest.mark.parametrize(("heads", "multiprocessors"), [(7, 3), (35, 2)])
def test_blocks_share_out_every_item_once(heads, multiprocessors):
    """In rounds of which the last is short, and with more blocks than multiprocessors."""
    case = cases.windowed(9, 3, batch=(1,), heads=heads, dim=8, dtype="bfloat16")
    with on_wgmma(multiprocessors=multiprocessors) as backend:
        accuracy.check(case, backend)
        launches = [] if ON_GPU else emulator.controls().launches()
    assert ON_GPU or {launch.blocks for launch in launches if launch.row_tile} == {
        {7: 3, 35: 4}[heads]
    }


# In the second, the keys' gradients are added up over launches, so none may be stored twice.
MANY_ITEMS = {
    "plain": {"heads": 1},
    "general": {"heads": 2, "kv_heads": 1, "dilation": (1, 2), "bias": True},
}


@pytest.mark.sampled
@pytest.mark.parametrize("spoiled", [[0], [2], [3], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("name", MANY_ITEMS)
def test_a_block_comes_back_to_the_items_that_met_a_nan(name, spoiled):
    """Its producer has gone on to the next by then, or has found that there is none."""
    case = cases.windowed(40, 2, batch=(4,), dim=8, dtype="bfloat16", **MANY_ITEMS[name])
    values = case.inputs["value"].copy()
    values[spoiled, 3] = np.nan
    with on_wgmma(multiprocessors=1) as backend:
        program = accuracy.program(case, backend)
        clean, got = (
            jax.device_get(program(case.inputs | changes, case.data, case.cotangents))
            for changes in ({}, {"value": values})
        )
    assert np.isnan(got["output"][spoiled, 3].astype(np.float32)).all()
    for key in (key for key in clean if "bias" not in key):
        np.testing.assert_array_equal(got[key][:, 12:], clean[key][:, 12:], err_msg=key)


@pytest.mark.parametrize(
    "feature",
    [
        {"dropout_rate": 0.2},
        {"scale": -1.0},
        {"dense_bias": (9,)},
    ],
    ids=lambda feature: next(iter(feature)),
)
def test_what_is_left_to_the_other_kernels(feature):
    case = cases.windowed(9, 3, **ONE, dtype="float16", **feature)
    with on_wgmma(serves=False) as backend:
        jax.block_until_ready(
            jax_attn.windowed_attention(**case.inputs, **case.data, **case.options, backend=backend)
        )
