"""The accuracy rule fails when it should."""

import numpy as np
import pytest

from tests.support import accuracy, cases


@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 3e-6), ("float16", 5e-3), ("bfloat16", 4e-2)]
)
def test_small_errors_and_single_nans_are_caught(dtype, error):
    case = cases.windowed(53, 5, bias=True, dtype=dtype)
    results = accuracy.run(case, "cpu")
    accuracy.assert_follows_rule(case, results)
    for name, x in results.items():
        one_nan = x.copy()
        one_nan.flat[-1] = np.nan
        scale = max(1, np.sqrt(np.mean(x.astype(np.float64) ** 2)))
        for wrong in (one_nan, (x.astype(np.float64) + error * scale).astype(x.dtype)):
            with pytest.raises(AssertionError):
                accuracy.assert_follows_rule(case, {**results, name: wrong})
