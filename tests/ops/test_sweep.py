"""Random shapes and options. Each example runs on every back end and instruction set.

`pytest --hypothesis-profile=thorough` tries more, and new ones each time.
"""

import pytest
from hypothesis import given, note, settings

from tests.support import accuracy, random_cases
from tests.support.backends import CUDA_TARGETS, IS_GPU_CHECK, TARGETS, selected
from tests.support.random_cases import generators


def check_everywhere(case):
    for target in CUDA_TARGETS if IS_GPU_CHECK else TARGETS:
        with selected(target) as backend:
            note(target)
            accuracy.check(case, backend)


@given(generators)
def test_windowed(random):
    check_everywhere(random_cases.windowed(random))


@pytest.mark.parametrize("axes", [1, 2, 3])
@settings(max_examples=settings().max_examples // 2)  # of each, to keep CI short
@given(generators)
def test_neighborhood(axes, random):
    check_everywhere(random_cases.neighborhood(axes, random))


@given(generators)
def test_self_referential(random):
    check_everywhere(random_cases.self_referential(random))
