"""Where the recurrence's matrix lives, and what a step costs."""

import itertools
import math
import re

import pytest

from tests.cuda.test_schedule import launches_of
from tests.support import cases
from tools import emulator, toolkit


@pytest.fixture(scope="module")
def thread_limits():
    """As compiled, by direction and kernel. The compiler fits the registers to these."""
    ptx = toolkit.run("cuobjdump", "--dump-ptx", toolkit.built_module())
    found = re.findall(r"\.entry \w+recurrence_(forward|backward)ILi(\d)E[^{]*\.maxntid (\d+)", ptx)
    return {(way == "backward", int(bands)): int(threads) for way, bands, threads in found}


@pytest.mark.parametrize("architecture", emulator.SHARED_LIMITS)
def test_the_plan_fits_for_every_head_size(architecture, thread_limits):
    limit = emulator.SHARED_LIMITS[architecture] * 1024
    with emulator.chip(architecture):
        for sequences, dim, backward in itertools.product((1, 999), range(1, 513), (False, True)):
            plan = emulator.controls().plan_recurrence(sequences, dim, backward)
            assert plan["threads"] <= thread_limits[backward, plan["kernel_bands"]]
            assert plan["shared_bytes"] <= limit
            # Nothing leaves the chip while another cell of 2 KiB would fit.
            assert plan["cells"][2] == 0 or plan["shared_bytes"] > limit - 2048


def test_to_96_an_h100_keeps_all_on_the_chip_and_the_forward_matrix_in_registers():
    with emulator.chip(90):
        for dim in range(1, 97):
            forward, backward = (
                emulator.controls().plan_recurrence(160, dim, b) for b in (False, True)
            )
            assert (forward["cells"][1:], backward["cells"][2]) == ((0, 0), 0)


@pytest.mark.parametrize("dim", [16, 48, 96, 128])
def test_one_launch_each_way_with_two_barriers_a_step_and_few_bank_conflicts(dim):
    case = cases.self_referential(16, dim, batch=(1,), heads=1)
    forward, backward = launches_of(case, multiprocessors=1, counts_conflicts=True)
    # There is one more for each chunk of inputs, and the backward pass ends with two.
    assert forward.barriers == 2 * 16 + 2
    assert 2 * 16 < backward.barriers <= 2 * 16 + math.ceil(16 / 4) + 3
    assert forward.conflicts == 0
    assert backward.conflicts < backward.wavefronts / 100  # where one warp sums the rates' terms


def test_idle_multiprocessors_share_the_outputs():
    case = cases.self_referential(2, 64, batch=(1,), heads=2)
    (busy, _), (idle, _) = (launches_of(case, multiprocessors=n) for n in (2, 132))
    assert (busy.blocks, busy.threads, idle.blocks, idle.threads) == (2, 13 * 32, 8, 10 * 32)
