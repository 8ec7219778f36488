"""The CPU handlers under sanitizers, without AVX2, and on aarch64."""

import dataclasses
import functools
import re

import numpy as np
import pytest
from hypothesis import given, note

from tests import standalone
from tests.backends import test_cpu_halves, test_cpu_paths
from tests.backends.test_cpu import BUSY
from tests.ops import test_block_masks, test_halves, test_neighborhood, test_tangents, test_windowed
from tests.support import accuracy, cases, halves, random_cases

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def _detour():
    with standalone.detour():
        yield


@functools.cache
def programs(name):
    if name == "x86_64":
        return standalone.programs(name, standalone.require("qemu-x86_64"), "-cpu", "Nehalem")
    if name == "aarch64":
        return standalone.programs(name, standalone.require("qemu-aarch64"))
    return standalone.programs(name)


def quiet_logs(case):
    """One for each custom call of a step. A bias takes the halves one more."""
    if isinstance(case, halves.Halves):
        return [""] * (6 + ("relative_bias" in case.inputs))
    return ["", ""]


def check(case, *builds, rule=accuracy.check):
    for program in (program for name in builds for program in programs(name)):
        program.logs.clear()
        with standalone.serving(program) as backend:
            rule(case, backend)
        assert program.logs == quiet_logs(case) or case.cotangents[0].size == 0, program


def test_each_processor_gets_its_own_instruction_set():
    assert [program.instruction_set for program in programs("x86_64")] == ["baseline"]
    assert [program.instruction_set for program in programs("aarch64")] == ["neon"]


@pytest.mark.parametrize(
    ("name", "hooks"),
    [("address", [b"__asan_report_load", b"__ubsan_handle_"]), ("thread", [b"__tsan_write"])],
)
def test_the_kernels_are_instrumented(name, hooks):
    (library,) = standalone.build(name).parent.rglob("libkernels_baseline.a")
    assert all(hook in library.read_bytes() for hook in hooks)


SWEEPS = {
    "windowed": random_cases.windowed,
    **{f"{n} axes": functools.partial(random_cases.neighborhood, n) for n in (1, 2, 3)},
    "self_referential": random_cases.self_referential,
}


@pytest.mark.parametrize("sweep", SWEEPS)
@given(random_cases.generators)
def test_the_sweep(sweep, random):
    case = SWEEPS[sweep](random)
    for name in ("address", "x86_64", "aarch64"):
        note(name)
        check(case, name)
        if sweep != "self_referential":
            check(case, name, rule=accuracy.check_tangents)


EDGES = {
    **{f"windowed, {name}": case for name, case in test_windowed.CASES.items()},
    **{f"neighborhood, {name}": case for name, case in test_neighborhood.CASES.items()},
    **{f"blocks, {name}": case for name, case in test_block_masks.CASES.items()},
    **test_windowed.HOST_CASES,
    **{name: make() for name, make in (test_cpu_paths.SMALL | test_cpu_paths.WIDE).items()},
    "infinite bias": test_windowed.INFINITE_BIAS,
    "no steps": cases.self_referential(0, 5, state=True),
}


@pytest.mark.in_ci
@pytest.mark.parametrize("name", EDGES)
def test_edges_under_address_and_undefined_behaviour_sanitizers(name):
    check(EDGES[name], "address")


@pytest.mark.in_ci
@pytest.mark.parametrize("name", test_tangents.WITH_EVERY_INPUT)
def test_every_inputs_tangent_under_those_sanitizers(name):
    check(test_tangents.WITH_EVERY_INPUT[name], "address", rule=accuracy.check_tangents)


@pytest.mark.in_ci
@pytest.mark.parametrize("name", test_cpu_halves.CASES)
def test_the_halves_under_those_sanitizers(name):
    check(test_cpu_halves.case_of(name), "address")


@pytest.mark.parametrize("name", test_halves.CASES)
def test_the_halves_at_the_edges_in_every_build(name):
    check(test_halves.case_named(name), "address", "x86_64", "aarch64")


@pytest.mark.parametrize("name", [name for name in EDGES if name != "no steps"])
def test_tangents_at_the_edges_under_those_sanitizers(name):
    check(EDGES[name], "address", rule=accuracy.check_tangents)


@pytest.mark.parametrize("name", ["windowed", "neighborhood"])
def test_four_threads_do_not_race_for_tangents(name):
    program = dataclasses.replace(programs("thread")[0], threads=4, logs=[])
    with standalone.serving(program) as backend:
        accuracy.run_tangents(BUSY[name], backend)
    assert program.logs == ["", ""]


@pytest.mark.parametrize("name", [*BUSY, "a sequence", "blocks that share keys"])
def test_four_threads_do_not_race_and_agree_with_one(name):
    case, results = BUSY.get(name) or test_cpu_halves.case_of(name), []
    for threads in (4, 1):
        program = dataclasses.replace(programs("thread")[0], threads=threads, logs=[])
        with standalone.serving(program) as backend:
            results.append(accuracy.run(case, backend))
        assert program.logs == quiet_logs(case)
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    "case",
    [
        cases.windowed(300, 3, batch=(1,), heads=1, bias=True, global_mask=0.02, additional=2),
        cases.self_referential(5, 3, state=True),
    ],
    ids=lambda case: case.operation,
)
def test_any_allocation_may_fail(case):
    program = dataclasses.replace(programs("address")[0], fails_allocations=True, logs=[])
    with standalone.serving(program) as backend:
        accuracy.check(case, backend)
    forward, backward = (re.fullmatch(r"reported (\d+) .*\n", log) for log in program.logs)
    assert min(int(forward[1]), int(backward[1])) > 20
