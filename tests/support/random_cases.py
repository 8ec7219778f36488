"""Random shapes and options, for use under Hypothesis."""

import math

from hypothesis import note
from hypothesis import strategies as st

from tests.support import cases

# Hypothesis starts from the simplest values, and a dozen examples would not get far from them. So
# it supplies the random generator, and the choices are uniform.
generators = st.randoms(use_true_random=True)


def _build(build, **arguments):
    note(f"cases.{build.__name__}(**{arguments})")
    return build(**arguments)


def _maybe(random, value):
    return value if random.random() < 0.5 else None


def _common(random):
    return {
        "batch": random.choice([(), (1,), (3,), (2, 2)]),
        "dtype": random.choice(["float32", *cases.DTYPES]),
        "token_mask": _maybe(random, random.random()),
        "seed": random.randrange(2**16),
    }


def _attention(random):
    kv_heads = random.randint(1, 2)
    additional = _maybe(random, random.randint(1, 70))
    return {
        **_common(random),
        "kv_heads": kv_heads,
        "heads": kv_heads * random.randint(1, 3),
        "dim": random.randint(1, 40),
        "value_dim": _maybe(random, random.randint(1, 70)),
        "bias": random.random() < 0.5,
        "scale": _maybe(random, random.uniform(-0.5, 0.5)),
        "softcap": _maybe(random, random.uniform(0.5, 30)),
        "additional": additional,
        "additional_mask": additional and _maybe(random, random.random()),
        "dropout_rate": _maybe(random, random.uniform(0, 0.6)) or 0.0,
    }


def windowed(random):
    options = _attention(random)
    length = random.randint(1, random.choice([20, 100, 400]))
    queries = _maybe(random, random.randint(1, length))
    reaches = [0, 1, random.randint(2, 20), random.randint(20, 150)]
    reaches += [] if options["bias"] else [None]
    dilations = [1, random.randint(2, 9)]
    global_mask = _maybe(random, random.random() ** 3)
    return _build(
        cases.windowed,
        length=length,
        window=(random.choice(reaches), random.choice(reaches)),
        dilation=tuple(random.choice(dilations) for _ in range(options["heads"])),
        is_causal=random.random() < 0.5,
        queries=queries,
        query_offset=queries and _maybe(random, random.randint(0, length - queries)),
        segments=_maybe(random, random.random() ** 4),
        global_mask=global_mask,
        global_qkv=global_mask is not None and random.random() < 0.5,
        **options,
    )


def neighborhood(axes, random):
    options = _attention(random)
    grid = tuple(random.randint(1, {1: 400, 2: 25, 3: 9}[axes]) for _ in range(axes))
    kernel_size = tuple(random.randint(1, {1: 60, 2: 11, 3: 6}[axes]) for _ in grid)
    sizes = [[random.randint(0, n + 2) for n in grid] for _ in range(math.prod(options["batch"]))]
    dilation = tuple(_maybe(random, random.randint(2, 4)) or 1 for _ in grid)
    fits = (k * d <= n for k, d, n in zip(kernel_size, dilation, grid, strict=True))
    wrap = tuple(could and random.random() < 0.3 for could in fits)
    strides = [_maybe(random, random.randint(1, k)) or 1 for k in kernel_size]
    return _build(
        cases.neighborhood,
        grid=grid,
        kernel_size=kernel_size,
        stride=tuple(1 if wraps else s for s, wraps in zip(strides, wrap, strict=True)),
        dilation=dilation,
        is_causal=tuple(random.random() < 0.3 and not wraps for wraps in wrap),
        wrap=wrap,
        sizes=_maybe(random, sizes),
        **options,
    )


def self_referential(random):
    length = random.randint(1, 60)
    return _build(
        cases.self_referential,
        length=length,
        dim=random.randint(1, 70),
        heads=random.randint(1, 3),
        output_dim=_maybe(random, random.randint(1, 70)),
        state=random.random() < 0.5,
        reset=_maybe(random, random.random() ** 3),
        softmaxed=length > 20,  # long runs on raw inputs can turn chaotic
        **_common(random),
    )
