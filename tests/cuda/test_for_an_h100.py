"""What XLA makes of whole programs, on its real GPU compiler. Nothing here runs."""

import functools
import math

import pytest

from tests.cuda import h100
from tests.cuda import h100_programs as programs
from tests.support import split_models

LOCAL = ["jax_attn_cuda_local_forward", "jax_attn_cuda_local_backward"]
RECURRENCE = [name.replace("local", "self_referential") for name in LOCAL]


@pytest.fixture(scope="module")
def compiled():
    with h100.process() as process:
        yield functools.cache(functools.partial(h100.call, process))


def names(program):
    return [step.name for step in program.steps]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": (1, 32768), "window": 256},
        {"tokens": (3, 4096), "window": 64, "dilation": 2, "is_causal": True, "dtype": "float32"},
        {"tokens": (3, 4096), "window": None, "kv_heads": 8, "dtype": "float16"},
        {"tokens": (8, 56, 56), "kernel_size": (7, 7), "dilation": (2, 4)},
        {"tokens": (2, 8, 16, 16), "kernel_size": (4, 8, 8), "stride": (1, 4, 4)},
    ],
    ids=str,
)
def test_a_plain_training_step_runs_our_kernels_and_nothing_else(compiled, options):
    assert names(compiled(programs.attention, heads=32, **options)) == LOCAL


def test_so_does_one_that_is_sharded_over_batch_and_heads(compiled):
    assert names(compiled(programs.sharded_attention)) == LOCAL


@pytest.mark.sampled
@pytest.mark.parametrize("name", split_models.LONG)
def test_a_model_whose_tokens_are_split_over_four_gpus(compiled, name):
    one, four, longer = (
        compiled(programs.split_model, name, *sizes) for sizes in ((1, 8192), (4, 8192), (4, 16384))
    )
    assert set(LOCAL) <= set(names(four))
    assert "collective-permute" in {each.kind for each in four.traffic}
    assert sorted(four.traffic) == sorted(longer.traffic)
    assert four.scratch_bytes < one.scratch_bytes / 3


@pytest.mark.sampled
@pytest.mark.parametrize("kv_heads", [8, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": (1, 32768), "window": 256},
        {"tokens": (1, 2048), "window": None},
        {"tokens": (64, 512), "window": 64},
        {"tokens": (2, 16384), "window": 256, "dilation": (1, 1, 2, 3) * 8, "with_masks": True},
    ],
    ids=["long", "short", "large batch", "features"],
)
def test_grouped_heads_need_no_more_scratch_than_equal_heads(compiled, options, kv_heads):
    equal = compiled(programs.attention, heads=32, **options)
    grouped = compiled(programs.attention, heads=32, kv_heads=kv_heads, **options)
    assert 0 < grouped.scratch_bytes <= equal.scratch_bytes + 32e6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_recurrence_reads_and_writes_16_bit_arrays_itself(compiled, dtype):
    """What else runs spreads the weights over the batch, and sums their gradient."""
    steps = compiled(programs.recurrence, dtype).steps
    assert [step.name for step in steps if step.elements >= 20 * 512 * 8 * 96] == RECURRENCE


def full_size_passes(program, shape):
    """Besides products and attention."""
    others = (step for step in program.steps if step.name not in ("matmul", *LOCAL))
    return sum(step.elements >= math.prod(shape) for step in others)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("windowed", (8, 3136, 512)), ("neighborhood", (8, 56, 56, 512)), ("linen", (8, 56, 56, 512))],
)
def test_projections_reach_the_kernel_as_their_products_leave_them(compiled, name, shape):
    assert names(compiled(programs.layer, name, shape, False)) == [
        *["matmul"] * 3,
        LOCAL[0],
        "matmul",
    ]


def test_a_layer_trains_in_fewer_passes_than_flaxs(compiled):
    """Flax's three projections are merged, and then copied apart."""
    image, line = (8, 56, 56, 512), (8, 3136, 512)
    ours = full_size_passes(compiled(programs.layer, "neighborhood", image, True), image)
    # Ours sums the three projections' gradients of the input.
    assert ours <= 1 < full_size_passes(compiled(programs.layer, "flax", line, True), line)


def test_a_training_step_of_all_three_layers_is_one_graph(compiled):
    program = compiled(programs.stack)
    assert {*LOCAL, *RECURRENCE} < {*names(program)}
    assert program.submissions == ["kCommandBuffer"]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"count": 12},
        {"dilation": 2, "use_relative_bias": True, "dropout_rate": 0.1, "deterministic": False},
        {"length": 5, "global_prefix": 4, "max_rewind": 4, "use_sinks": True},
    ],
    ids=str,
)
def test_a_decoding_step_is_one_graph_and_copies_no_cache(compiled, options):
    options = {"count": 2} | options
    program = compiled(programs.decoding, **options)
    assert names(program).count("jax_attn_cuda_local_step") == options["count"]
    assert program.submissions == ["kCommandBuffer"]
    # The steps that give a whole cache are the writes into it, and scratch could hold no copy.
    whole = [step for step in program.steps if step.elements >= 4 * 1024 * 64]
    assert len(whole) == 2 * options["count"]
    assert program.scratch_bytes < 4 * 1024 * 64 * 2


@pytest.mark.slow
def test_the_speed_tables_compile_at_full_size(compiled):
    tables = compiled(programs.speed_tables)
    assert len(tables) == 8
    for name, program in tables.items():
        assert [step for step in names(program) if "jax_attn" in step] in (LOCAL, RECURRENCE), name
        assert program.all_bytes < 8e9, name
