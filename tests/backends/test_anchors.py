"""A kernel that is given a part of a grid, and told where that lies, computes that part."""

import jax
import numpy as np
import pytest

from jax_attn._core.dropout import head_seeds
from jax_attn._dispatch.differentiation import make_call, run_kernel
from jax_attn._kernels import LOCAL
from jax_attn._kernels.local.operands import Axis, LocalData, LocalInputs, LocalSpec
from jax_attn._kernels.local.scoring import Scoring
from tests.support import accuracy, cases

pytestmark = pytest.mark.quick

GRID, KERNEL, STRIDE, DILATION = (13, 9, 11), (3, 4, 3), (2, 1, 1), (2, 1, 1)
WHOLE = cases.neighborhood(
    GRID, KERNEL, batch=(), stride=STRIDE, dilation=DILATION, bias=True, dropout_rate=0.3
)
AXES = tuple(
    Axis(k // 2, (k - 1) // 2, s, bias_center=k - 1, shifts=True)
    for k, s in zip(KERNEL, STRIDE, strict=True)
)
SPEC = LocalSpec(AXES, (DILATION,), Scoring(11**-0.5, None, 0.3))
MARGIN = 4  # of NaN around the grid, where a halo would have no neighbour to come from


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([(5, 8), (0, 9), (6, 11)], [(1, 12), (0, 9), (5, 11)]),
        ([(0, 3), (7, 9), (-2, 4)], [(-4, 7), (3, 13), (-3, 5)]),
    ],
    ids=["inside", "over the edges"],
)
def test_part_of_a_grid(queries, keys, exact_backend):
    def cut(x, box):
        x = np.pad(x, [(MARGIN, MARGIN)] * 3 + [(0, 0)] * 2, constant_values=np.nan)
        return x[tuple(slice(begin + MARGIN, end + MARGIN) for begin, end in box)]

    q, k, v, bias = WHOLE.inputs.values()
    inputs = LocalInputs(cut(q, queries), cut(k, keys), cut(v, keys), bias=bias)
    anchors = np.array(
        [[a[0], b[0], n, 0] for a, b, n in zip(queries, keys, GRID, strict=True)], "i4"
    )
    seeds = head_seeds(WHOLE.data["dropout_rng"], (), heads=2)
    data = LocalData(anchors, dropout_seeds=seeds)
    run = jax.jit(
        lambda *operands: run_kernel(make_call(LOCAL, *operands, SPEC, "part", exact_backend))
    )

    want = np.nan_to_num(cut(accuracy.exact(WHOLE)["output"], queries))
    np.testing.assert_allclose(run(inputs, data)[0], want, atol=1e-5)
