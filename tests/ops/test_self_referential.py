import jax
import numpy as np
import pytest

import jax_attn
from tests.support import accuracy
from tests.support.cases import DTYPES, self_referential


def at(*steps, of):
    return np.isin(np.arange(of), steps)


CASES = {
    **{f"dim {dim}": self_referential(13, dim) for dim in (1, 7, 15, 16, 17, 19, 48, 96)},
    "dim 256": self_referential(5, 256, batch=(1,), heads=1),
    "no batch axis": self_referential(11, 5, batch=(), state=True),
    "two batch axes": self_referential(11, 5, batch=(2, 5), reset=0.2),
    "one step": self_referential(1, 9, state=True),
    "one output": self_referential(11, 9, output_dim=1),
    "wide output": self_referential(11, 5, output_dim=67),
    "state": self_referential(23, 9, state=True),
    "masked steps": self_referential(23, 9, token_mask=0.5),
    "only masked steps": self_referential(7, 9, token_mask=0.0, state=True),
    "resets": self_referential(43, 9, reset=0.15, state=True),
    "reset at the first step": self_referential(7, 9, reset=at(0, of=7), state=True),
    "reset at every step": self_referential(7, 9, reset=1.0),
    "reset at a masked last step": self_referential(
        7, 9, reset=at(2, 6, of=7), token_mask=~at(2, 6, of=7), state=True
    ),
    "400 steps": self_referential(400, 16, batch=(1,), heads=1, softmaxed=True),
    "no examples": self_referential(7, 5, batch=(0,), reset=0.5),
    "no steps": self_referential(0, 5, state=True, reset=0.5),
    "no steps and no state": self_referential(0, 5),
}


@pytest.mark.parametrize("name", CASES)
def test_feature(name, exact_backend):
    accuracy.check(CASES[name], exact_backend)


LONG = self_referential(4096, 64, batch=(1,), heads=1, softmaxed=True)


@pytest.mark.slow
def test_4096_steps(exact_backend):
    accuracy.check(LONG, exact_backend)


EVERYTHING = {
    dtype: self_referential(
        37, 19, output_dim=23, state=True, token_mask=0.7, reset=0.1, dtype=dtype
    )
    for dtype in DTYPES
}


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_feature_at_once(dtype, exact_backend):
    accuracy.check(EVERYTHING[dtype], exact_backend)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_packed_residuals_keep_any_magnitude(size, exact_backend):
    """The `y` columns scale the change, and feed nothing back."""
    case = self_referential(9, 6, dtype="bfloat16")
    case.inputs["weights"][..., :6] *= size
    x, weights, cotangent = case.inputs["x"], case.inputs["weights"], case.cotangents[0]

    def gradient(x):
        def attend(weights):
            return jax_attn.self_referential_attention(x, weights, backend=exact_backend)

        return jax.vjp(attend, np.float32(weights))[1](cotangent.astype(x.dtype))[0][..., 6:] / size

    np.testing.assert_allclose(gradient(x), gradient(np.float32(x)), atol=2e-5)
