"""Cases that reach each kernel of the halves, in each kind of launch. They also run on a GPU."""

import contextlib
import functools

import jax
import numpy as np
import pytest

import jax_attn
from tests.cuda.test_kernels import ARITHMETICS, ONE
from tests.cuda.test_small_windows import MATHS, image
from tests.support import accuracy, cases, halves
from tests.support.backends import ON_GPU, cuda_backend, on_cuda, on_small_windows
from tools import emulator, toolkit
from tools.preferring import preferring


@contextlib.contextmanager
def on_tiles(precision="default", **chip):
    with on_cuda(precision, **chip) as backend, preferring(cuda_backend().module, "mma_sync"):
        yield backend


def on_small(passes, **chip):
    """On one multiprocessor, so that each block makes several visits."""
    return on_small_windows([passes], multiprocessors=1, **chip)


def check(case, kernels):
    """Gives the launches, which only the emulator knows. A step has two of each half."""
    with kernels as backend:
        accuracy.check(halves.of(case), backend)
        return [] if ON_GPU else [x for x in emulator.controls().launches() if x.row_tile]


def names_of(launches):
    return {toolkit.short_name(launch.kernel) for launch in launches}


@pytest.mark.sampled
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize("math", ARITHMETICS)
def test_each_tiled_kernel(math, dim):
    dtype, precision = ARITHMETICS[math]
    case = cases.windowed(83, (66, 9), **ONE, dim=dim, value_dim=dim - 8, dtype=dtype)
    launches = check(case, on_tiles(precision, counts_conflicts=True))
    assert ON_GPU or names_of(launches) == {f"{math} {x} general {dim}" for x in toolkit.HALVES}
    assert not any(launch.conflicts for launch in launches)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("architecture", "dtype", "dim"),
    [(75, "float16", 24), (75, "float16", 128), (75, "float16", 256), (86, "float32", 256)],
)
def test_chips_with_little_shared_memory(architecture, dtype, dim):
    case = cases.windowed(83, (66, 9), **ONE, dim=dim, token_mask=0.9, dtype=dtype)
    check(case, on_tiles(architecture=architecture))


@pytest.mark.parametrize(
    ("case", "roles"),
    [
        (cases.windowed(1100, (1200, 3), queries=3, **ONE, token_mask=0.9), {"qk", "av"}),
        (cases.windowed(70, 9, batch=(1,), heads=6, kv_heads=2, dtype="float16"), {"avt"}),
    ],
    ids=["few queries", "grouped heads"],
)
def test_long_reductions_are_split(case, roles):
    split = names_of(launch for launch in check(case, on_tiles()) if launch.parts > 1)
    assert ON_GPU or {name.split()[1] for name in split} == roles


def test_heads_of_different_dilations_take_rounds_and_kernels_are_loaded_ahead():
    jax.clear_caches()  # it is lowering that loads them
    case = cases.windowed(83, 5, heads=6, kv_heads=2, dilation=(1, 3, 1, 2, 99, 2), segments=0.05)
    launches = check(case, on_tiles(multiprocessors=1))
    assert ON_GPU or [launch.was_loaded for launch in launches] == [True] * 2 * (1 + 1 + 3)


@pytest.mark.sampled
@pytest.mark.parametrize("dim", [32, 64])
@pytest.mark.parametrize("math", MATHS)
def test_each_kernel_for_small_windows(math, dim):
    jax.clear_caches()
    sizes = {"batch": (3,), "heads": 1, "dim": dim, "value_dim": dim - 8}
    launches = check(image((11, 13), (5, 4), **sizes, dtype=MATHS[math]), on_small(6))
    assert ON_GPU or names_of(launches) == {f"{math} {x} small {dim}" for x in toolkit.HALVES}
    assert all(launch.was_loaded for launch in launches)


# With how many of a step's six products they serve.
SMALL = {
    "NAT, with a tile that touches no edge": (6, image((24, 23), (7, 7), batch=(1,), dim=32)),
    "NAT's last stage": (6, image((7, 7), (7, 7), batch=(3,), heads=5, dtype="float16")),
    "dilation groups of two sizes": (6, image((17, 22), (5, 7), dilation=(2, 3), heads=1)),
    "a kernel beyond the grid": (6, image((3, 20), (5, 3), dilation=(1, 9))),
    "stride": (6, image((13, 19), (5, 6), stride=(3, 2), heads=1)),
    "causal": (6, image((13, 11), (4, 5), is_causal=(True, False), stride=(3, 1))),
    "two batches of steps": (6, image((18, 19), (11, 9), batch=(1,), heads=1, dtype="float16")),
    "video": (6, image((5, 6, 7), (3, 3, 3), is_causal=(True, False, False), heads=1)),
    "a window that edges cut": (6, cases.windowed(150, (20, 3), dtype="float16")),
    "one token": (6, image((1, 1), (1, 1), batch=(7,))),
    "grouped heads": (4, image((9, 10), (3, 5), heads=4, kv_heads=2)),
    "a mask": (0, image((9, 10), (3, 3), token_mask=0.8)),
    "too many slots": (0, cases.windowed(9, 300, dtype="float16")),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SMALL)
def test_small_windows(name):
    passes, case = SMALL[name]
    check(case, on_small(passes))


def test_small_windows_on_a_chip_with_no_asynchronous_copy():
    check(image((11, 13), (5, 4), dtype="float16"), on_small(6, architecture=75))


def av_and_avt(library, window, weights, vectors, **options):
    av = functools.partial(library.windowed_av, weights, window=window, **options)
    out, pull_back = jax.vjp(av, vectors)
    return out, *pull_back(vectors)


def sums_on(kernels, window, *arguments):
    """av and avt for each pair of weights and vectors, in float64."""
    with on_tiles() if kernels == "tiles" else on_small(2 * len(arguments)) as backend:
        program = jax.jit(functools.partial(av_and_avt, jax_attn, window, backend=backend))
        return [np.asarray(jax.device_get(program(*x)), np.float64) for x in arguments]


@pytest.mark.parametrize("kernels", ["tiles", "small"])
def test_float16_takes_weights_of_any_size(kernels):
    """In the third pair the weights grow and shrink along each window, and so change their unit."""
    rng = np.random.default_rng(0)
    weights, vectors = rng.normal(size=(150, 1, 81)), rng.normal(size=(150, 1, 8))
    slopes = np.logspace(-9, 6, 81) * np.ones((150, 1, 1))
    slopes[::3] = slopes[::3, :, ::-1]
    arguments = [
        ((weights * x).astype(np.float32), (vectors * y).astype(np.float16))
        for x, y in [(1e6, 1e-3), (1e-8, 1e4), (slopes, 1e-3)]
    ]
    reference = jax.jit(functools.partial(av_and_avt, jax_attn.reference, 40))
    for (w, v), got in zip(arguments, sums_on(kernels, 40, *arguments), strict=True):
        with jax.default_matmul_precision("highest"):
            want = np.asarray(reference(w, v.astype(np.float32)))
        errors, sizes = (np.linalg.norm(x, axis=-1) for x in (got - want, want))
        assert (errors < 2e-3 * sizes).all()


@pytest.mark.parametrize("kernels", ["tiles", "small"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_what_is_not_finite_reaches_only_its_own_pairs(kernels, dtype):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(90, 1, 5)).astype(np.float32)
    vectors = rng.normal(size=(90, 1, 8)).astype(dtype)
    bad_weights, bad_vectors = weights.copy(), vectors.copy()
    bad_weights[20, 0, 4], bad_weights[30, 0, 0] = np.nan, np.inf
    bad_vectors[63, 0, 3], bad_vectors[80, 0, 0] = np.inf, np.nan
    clean, dirty = sums_on(kernels, 2, (weights, vectors), (bad_weights, bad_vectors))
    spoiled = np.zeros((2, 90), bool)
    spoiled[0, [20, 30]] = spoiled[1, [22, 28]] = spoiled[:, 61:66] = spoiled[:, 78:83] = True
    np.testing.assert_array_equal(np.isfinite(dirty).all((2, 3)), ~spoiled)
    np.testing.assert_array_equal(dirty[~spoiled], clean[~spoiled])
