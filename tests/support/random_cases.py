"""Random shapes and options, for use under Hypothesis."""

import math

import numpy as np
from hypothesis import note
from hypothesis import strategies as st

from tests.support import cases

# Hypothesis starts from the simplest values, and a dozen examples would not get far from them. So
# it supplies the random generator, and the choices are uniform.
generators = st.randoms(use_true_random=True)


def _build(build, **arguments):
    note(f"cases.{build.__name__}(**{arguments})")
    return build(**arguments)


def maybe(random, value):
    return value if random.random() < 0.5 else None


def _common(random):
    return {
        "batch": random.choice([(), (1,), (3,), (2, 2)]),
        "dtype": random.choice(["float32", *cases.DTYPES]),
        "token_mask": maybe(random, random.random()),
        "seed": random.randrange(2**16),
    }


def _attention(random):
    kv_heads = random.randint(1, 2)
    additional = maybe(random, random.randint(1, 70))
    return {
        **_common(random),
        "kv_heads": kv_heads,
        "heads": kv_heads * random.randint(1, 3),
        "dim": random.randint(1, 40),
        "value_dim": maybe(random, random.randint(1, 70)),
        "bias": random.random() < 0.5,
        "sinks": random.random() < 0.3,
        "scale": maybe(random, random.uniform(-0.5, 0.5)),
        "softcap": maybe(random, random.uniform(0.5, 30)),
        "additional": additional,
        "additional_mask": additional and maybe(random, random.random()),
        "dropout_rate": maybe(random, random.uniform(0, 0.6)) or 0.0,
    }


def _seldom(random, value):
    return value if random.random() < 0.3 else None


def broadcasting(random, shape):
    """Some of its last axes, with 1 for some sizes."""
    own = tuple(size if random.random() < 0.7 else 1 for size in shape)
    return own[random.choice([0, random.randint(0, len(own))]) :]


def _key_range(random, rows, length):
    """Blocks, or no order at all, with some ends far outside the sequence."""
    rng, block = np.random.default_rng(random.randrange(2**16)), random.randint(1, length)
    start = np.arange(rows[-1]) // block * block
    ends = [start, start + block]
    if random.random() < 0.5:
        values = [-(2**31), 2**31 - 1, *range(-2, length + 3)]
        ends = [rng.choice(values, broadcasting(random, rows)) for _ in ends]
    return tuple(end.tolist() if random.random() < 0.8 else None for end in ends)


def _blocks(random, pairs):
    size = tuple(random.choice([1, random.randint(2, 40), 16, 64, 128]) for _ in range(2))
    shape = broadcasting(random, (*pairs[:-2], *(-(-np.array(pairs[-2:]) // size))))
    chosen = np.random.default_rng(random.randrange(2**16)).random(shape) < random.random()
    return {"block_mask": np.atleast_1d(chosen), "block_size": size}


def windowed(random, is_step=False):
    options = _attention(random)
    length = random.randint(1, random.choice([20, 100, 400]))
    queries = maybe(random, random.randint(1, length))
    if is_step:
        queries = min(random.choice([1, random.randint(2, 8)]), length)
        options["dim"] = random.choice([options["dim"], 32, 80])
    reaches = [0, 1, random.randint(2, 20), random.randint(20, 150)]
    max_distance = maybe(random, random.randint(0, 40)) if options["bias"] else None
    reaches += [] if options["bias"] and max_distance is None else [None]
    pairs = (*options["batch"], options["heads"], queries or length, length)
    mask, dense_bias = (_seldom(random, broadcasting(random, pairs)) for _ in range(2))
    offset = queries and random.randint(0, length - queries)
    dilations = [1, random.randint(2, 9)]
    window = random.choice(reaches), random.choice(reaches)
    # Either of these takes a call to the tiled kernels, however few its queries.
    global_mask = None if is_step else maybe(random, random.random() ** 3)
    blocks = {} if is_step else _seldom(random, _blocks(random, pairs)) or {}
    may_go_last = not blocks and mask is dense_bias is None and window != (None, None)
    return _build(
        cases.windowed,
        length=length,
        window=window,
        dilation=tuple(random.choice(dilations) for _ in range(options["heads"])),
        is_causal=random.random() < 0.5,
        queries=queries,
        query_offset=maybe(random, offset) if may_go_last else offset,
        key_range=_seldom(random, _key_range(random, (*pairs[:-3], pairs[-2]), length)),
        mask=mask,
        dense_bias=dense_bias,
        max_distance=max_distance,
        segments=maybe(random, random.random() ** 4),
        global_mask=global_mask,
        global_qkv=global_mask is not None and random.random() < 0.5,
        **blocks,
        **options,
    )


def neighborhood(axes, random, options=None):
    options = options or _attention(random)
    grid = tuple(random.randint(1, {1: 400, 2: 25, 3: 9}[axes]) for _ in range(axes))
    kernel_size = tuple(random.randint(1, {1: 60, 2: 11, 3: 6}[axes]) for _ in grid)
    sizes = [[random.randint(0, n + 2) for n in grid] for _ in range(math.prod(options["batch"]))]
    dilation = tuple(maybe(random, random.randint(2, 4)) or 1 for _ in grid)
    fits = (k * d <= n for k, d, n in zip(kernel_size, dilation, grid, strict=True))
    wrap = tuple(could and random.random() < 0.3 for could in fits)
    sizes = [
        [n if wraps else min(size, n) for size, n, wraps in zip(own, grid, wrap, strict=True)]
        for own in sizes
    ]
    strides = [maybe(random, random.randint(1, k)) or 1 for k in kernel_size]
    return _build(
        cases.neighborhood,
        grid=grid,
        kernel_size=kernel_size,
        stride=tuple(1 if wraps else s for s, wraps in zip(strides, wrap, strict=True)),
        dilation=dilation,
        is_causal=tuple(random.random() < 0.3 and not wraps for wraps in wrap),
        wrap=wrap,
        sizes=maybe(random, sizes),
        finer=_seldom(random, tuple(random.randint(1, 5 - axes) for _ in grid)),
        **options,
    )


def small_window(random):
    """A case whose forward pass the CUDA kernels for small windows can serve."""
    axes = random.randint(1, 3)
    grid = tuple(random.randint(1, {1: 300, 2: 27, 3: 9}[axes]) for _ in range(axes))
    kernel_size = tuple(random.randint(1, {1: 60, 2: 7, 3: 3}[axes]) for _ in grid)
    kv_heads = random.randint(1, 3)
    options = {
        "batch": random.choice([(), (3,), (2, 2)]),
        "dtype": random.choice(["bfloat16", "float16"]),
        "kv_heads": kv_heads,
        "heads": kv_heads * (_seldom(random, 2) or 1),
        "dim": random.randint(1, 40),
        "value_dim": _seldom(random, random.randint(1, 64)),
        "bias": random.random() < 0.5,
        "scale": maybe(random, random.uniform(0.01, 0.5)),
        "seed": random.randrange(2**16),
    }
    if axes == 1 and random.random() < 0.5:
        return _build(
            cases.windowed,
            length=grid[0],
            window=(random.randint(0, 40), random.randint(0, 40)),
            dilation=random.randint(1, 4),
            is_causal=random.random() < 0.3,
            **options,
        )
    return _build(
        cases.neighborhood,
        grid=grid,
        kernel_size=kernel_size,
        stride=tuple(_seldom(random, random.randint(1, min(k, 4))) or 1 for k in kernel_size),
        dilation=tuple(maybe(random, random.randint(2, 4)) or 1 for _ in grid),
        is_causal=tuple(random.random() < 0.3 for _ in grid),
        **options,
    )


def self_referential(random):
    length = random.randint(1, 60)
    return _build(
        cases.self_referential,
        length=length,
        dim=random.randint(1, 70),
        heads=random.randint(1, 3),
        output_dim=maybe(random, random.randint(1, 70)),
        state=random.random() < 0.5,
        reset=maybe(random, random.random() ** 3),
        softmaxed=length > 20,  # long runs on raw inputs can turn chaotic
        **_common(random),
    )


def for_halves(random):
    """A case of either attention, with only the arguments that its halves have."""
    whole = ("sinks", "softcap", "additional", "additional_mask", "dropout_rate")
    options = {name: x for name, x in _attention(random).items() if name not in whole}
    if axes := random.randint(0, 3):
        return neighborhood(axes, random, options)
    length = random.randint(1, random.choice([20, 100, 400]))
    reaches = [0, 1, random.randint(2, 20), random.randint(20, 150)]
    return _build(
        cases.windowed,
        length=length,
        window=(random.choice(reaches), random.choice(reaches)),
        dilation=tuple(random.choice([1, 1, 3, 8]) for _ in range(options["heads"])),
        queries=maybe(random, random.randint(1, length)),
        segments=maybe(random, random.random() ** 4),
        **options | {"bias": False},
    )
