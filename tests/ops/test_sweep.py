"""Random shapes and options. Each example runs on every back end and instruction set.

`--hypothesis-profile=thorough` makes the slow test try more, and new ones each time.
"""

import functools

import pytest
from hypothesis import given, note

from tests.support import accuracy, halves, random_cases
from tests.support.backends import (
    CPU_TARGETS,
    CUDA_TARGETS,
    IS_GPU_CHECK,
    TARGETS,
    on_small_windows,
    on_wgmma,
    selected,
)
from tests.support.random_cases import generators

KINDS = {
    "windowed": random_cases.windowed,
    **{f"{n} axes": functools.partial(random_cases.neighborhood, n) for n in (1, 2, 3)},
    "self_referential": random_cases.self_referential,
}


def check_everywhere(case, random):
    moving = [name for name in case.inputs if random.random() < 0.7]
    in_forward_mode = [*CPU_TARGETS, random.choice(CUDA_TARGETS)]
    note(f"tangents of {moving or 'all'} on {in_forward_mode}")
    for target in CUDA_TARGETS if IS_GPU_CHECK else TARGETS:
        with selected(target) as backend:
            note(target)
            accuracy.check(case, backend)
            if target in in_forward_mode:
                accuracy.check_tangents(case, backend, moving)
    if case.operation != "self_referential_attention":
        dtype = random.choice(["bfloat16", "float16"])
        variant = random.choice(["wide", "general"])
        note(f"for_wgmma({dtype!r}), {variant}")
        with on_wgmma(variant, multiprocessors=random.choice([1, 132])) as backend:
            accuracy.check(case.for_wgmma(dtype), backend)


@pytest.mark.slow
@pytest.mark.in_ci
@pytest.mark.parametrize("kind", KINDS)
@given(generators)
def test_many(kind, random):
    check_everywhere(KINDS[kind](random), random)


@pytest.mark.slow
@pytest.mark.in_ci
@given(generators)
def test_many_small_windows(random):
    case = random_cases.small_window(random)
    with on_small_windows((1, 2, 3), multiprocessors=random.choice([1, 5, 132])) as backend:
        accuracy.check(case, backend)


@pytest.mark.slow
@pytest.mark.in_ci
@given(generators)
def test_many_steps(random):
    case = random_cases.windowed(random, is_step=True)
    for target in CUDA_TARGETS if IS_GPU_CHECK else TARGETS:
        with selected(target) as backend:
            note(target)
            accuracy.check_step(case, backend)


@pytest.mark.slow
@pytest.mark.in_ci
@given(generators)
def test_many_halves(random):
    case = halves.of(random_cases.for_halves(random))
    for target in CUDA_TARGETS if IS_GPU_CHECK else TARGETS:
        with selected(target) as backend:
            note(target)
            accuracy.check(case, backend)
