"""Cases for the halves of an attention, made from those of the whole."""

import jax
import numpy as np

import jax_attn
from tests.support.backends import HOST
from tests.support.cases import Case
from tests.support.compiling import quick_jit

_ONLY_FOR_QK = ("relative_bias", "scale", "fill")


class Halves(Case):
    """Its outputs are those of `av`, with weights of its own, and of `qk`.

    A step so runs all three products twice. Slots with no key hold NaN, as padding does.
    """

    def function(self, library):
        qk, av = (getattr(library, f"{self.operation}_{half}") for half in ("qk", "av"))

        def both(query, key, value, weights, **options):
            shared = {name: x for name, x in options.items() if name not in _ONLY_FOR_QK}
            return av(weights, value, **shared), qk(query, key, **options)

        return both


def of(case, **further):
    """Takes a case of `tests.support.cases` with only the arguments that the halves have."""
    family = case.operation.removesuffix("_attention")
    options = {name: x for name, x in case.options.items() if name != "return_lse"}
    qk = getattr(jax_attn.reference, f"{family}_qk")
    ones = (np.ones((*case.inputs[name].shape[:-1], 1), np.float32) for name in ("query", "key"))
    with jax.default_device(HOST):
        scores = quick_jit(lambda q, k, data: qk(q, k, **data, **options))(*ones, case.data)
    rng, dtype = np.random.default_rng(2), case.cotangents[1].dtype
    weights, cotangent = (
        np.where(np.isfinite(scores), rng.standard_normal(scores.shape), np.nan).astype(dtype)
        for _ in range(2)
    )
    inputs = case.inputs | {"weights": weights}
    return Halves(family, inputs, case.data, options | further, (case.cotangents[0], cotangent))
