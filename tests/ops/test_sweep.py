"""Random shapes and options. Each example runs on every back end and instruction set.

`pytest --hypothesis-profile=thorough` tries more, and new ones each time.
"""

import math

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from tests.support import accuracy, cases
from tests.support.backends import CUDA_TARGETS, ON_GPU, TARGETS, selected


def check_everywhere(build, **arguments):
    note(f"cases.{build.__name__}(**{arguments})")
    case = build(**arguments)
    for target in CUDA_TARGETS if ON_GPU else TARGETS:
        with selected(target) as backend:
            note(target)
            accuracy.check(case, backend)


# Hypothesis starts from the simplest values, and a dozen examples would not get far from them. So
# it supplies the random generator, and the choices are uniform.
generators = st.randoms(use_true_random=True)


def maybe(random, value):
    return value if random.random() < 0.5 else None


def common(random):
    return {
        "batch": random.choice([(), (1,), (3,), (2, 2)]),
        "dtype": random.choice(["float32", *cases.DTYPES]),
        "token_mask": maybe(random, random.random()),
        "seed": random.randrange(2**16),
    }


def attention(random):
    kv_heads = random.randint(1, 2)
    additional = maybe(random, random.randint(1, 70))
    return {
        **common(random),
        "kv_heads": kv_heads,
        "heads": kv_heads * random.randint(1, 3),
        "dim": random.randint(1, 40),
        "value_dim": maybe(random, random.randint(1, 70)),
        "bias": random.random() < 0.5,
        "scale": maybe(random, random.uniform(-0.5, 0.5)),
        "softcap": maybe(random, random.uniform(0.5, 30)),
        "additional": additional,
        "additional_mask": additional and maybe(random, random.random()),
        "dropout_rate": maybe(random, random.uniform(0, 0.6)) or 0.0,
    }


@given(generators)
def test_windowed(random):
    options = attention(random)
    length = random.randint(1, random.choice([20, 100, 400]))
    queries = maybe(random, random.randint(1, length))
    reaches = [0, 1, random.randint(2, 20), random.randint(20, 150)]
    reaches += [] if options["bias"] else [None]
    dilations = [1, random.randint(2, 9)]
    global_mask = maybe(random, random.random() ** 3)
    check_everywhere(
        cases.windowed,
        length=length,
        window=(random.choice(reaches), random.choice(reaches)),
        dilation=tuple(random.choice(dilations) for _ in range(options["heads"])),
        is_causal=random.random() < 0.5,
        queries=queries,
        query_offset=queries and maybe(random, random.randint(0, length - queries)),
        segments=maybe(random, random.random() ** 4),
        global_mask=global_mask,
        global_qkv=global_mask is not None and random.random() < 0.5,
        **options,
    )


@pytest.mark.parametrize("axes", [1, 2, 3])
@settings(max_examples=settings().max_examples // 2)  # of each, to keep CI short
@given(generators)
def test_neighborhood(axes, random):
    options = attention(random)
    grid = tuple(random.randint(1, {1: 400, 2: 25, 3: 9}[axes]) for _ in range(axes))
    kernel_size = tuple(random.randint(1, {1: 60, 2: 11, 3: 6}[axes]) for _ in grid)
    sizes = [[random.randint(0, n + 2) for n in grid] for _ in range(math.prod(options["batch"]))]
    dilation = tuple(maybe(random, random.randint(2, 4)) or 1 for _ in grid)
    fits = (k * d <= n for k, d, n in zip(kernel_size, dilation, grid, strict=True))
    wrap = tuple(could and random.random() < 0.3 for could in fits)
    strides = [maybe(random, random.randint(1, k)) or 1 for k in kernel_size]
    check_everywhere(
        cases.neighborhood,
        grid=grid,
        kernel_size=kernel_size,
        stride=tuple(1 if wraps else s for s, wraps in zip(strides, wrap, strict=True)),
        dilation=dilation,
        is_causal=tuple(random.random() < 0.3 and not wraps for wraps in wrap),
        wrap=wrap,
        sizes=maybe(random, sizes),
        **options,
    )


@given(generators)
def test_self_referential(random):
    length = random.randint(1, 60)
    check_everywhere(
        cases.self_referential,
        length=length,
        dim=random.randint(1, 70),
        heads=random.randint(1, 3),
        output_dim=maybe(random, random.randint(1, 70)),
        state=random.random() < 0.5,
        reset=maybe(random, random.random() ** 3),
        softmaxed=length > 20,  # long runs on raw inputs can turn chaotic
        **common(random),
    )
