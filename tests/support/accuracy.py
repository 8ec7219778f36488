"""The one accuracy rule.

In L2 norm against the float64 reference, an output may be off by twice the yardstick's error and a
gradient or a tangent by three times, plus four units of rounding for each element. The yardstick is
the reference in float32, rounding to the kernel's operand precision what a fused kernel may round:
every matmul operand, and the output. It takes `rowsum(dO * O)` from the unrounded output. That
precision is the inputs' dtype, or TF32 for float32 on `"cuda"` at the default matmul precision.
"""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from jax_attn.reference import _dense
from tests.support.backends import HOST
from tests.support.compiling import quick_jit
from tests.support.halves import Halves

TF32_BITS = 10


def _rounder(bits):
    # XLA may remove a pair of casts, and keeps this.
    return functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=bits)


def _slopes(q, k, scoring):
    if scoring.softcap is None:
        return 1
    return 1 - jnp.tanh(scoring.scale * (q @ k.mT) / scoring.softcap) ** 2


def _rounding_attend(bits, has_exact_baseline):
    rounded = _rounder(bits)

    def forward(q, k, v, pairs, scoring):
        q, k, v = map(rounded, (q, k, v))
        probabilities, lse = _dense.softmax(q @ k.mT, pairs, scoring)
        out = rounded(probabilities * pairs.dropout) @ v
        saved = (probabilities * pairs.dropout) @ v if has_exact_baseline else out
        return (rounded(out), lse), (q, k, v, pairs, probabilities, saved, lse)

    def backward(scoring, saved, cotangents):
        q, k, v, pairs, probabilities, out, lse = saved
        d_out, d_lse = rounded(cotangents[0]), cotangents[1]
        baseline = (d_out * out).sum(-1) - jnp.where(lse == -jnp.inf, 0, d_lse)
        d_logits = probabilities * (d_out @ v.mT * pairs.dropout - baseline[..., None])
        d_scores = rounded(d_logits * _slopes(q, k, scoring)) * scoring.scale
        d_v = rounded(probabilities * pairs.dropout).mT @ d_out
        return d_scores @ k, d_scores.mT @ q, d_v, _dense.Pairs(None, d_logits, None)

    attend = jax.custom_vjp(lambda *args: forward(*args)[0], nondiff_argnums=(4,))
    attend.defvjp(forward, backward)
    return attend


def _rounding_attend_forwards(bits):
    rounded = _rounder(bits)

    def push_forward(scoring, primals, tangents):
        (q, k, v), (tq, tk, tv) = (map(rounded, each[:3]) for each in (primals, tangents))
        pairs, t_bias = primals[3], tangents[3].bias
        probabilities, lse = _dense.softmax(q @ k.mT, pairs, scoring)
        t_scores = (tq @ k.mT + q @ tk.mT) * scoring.scale * _slopes(q, k, scoring)
        terms, weights = probabilities * (t_scores + t_bias), rounded(probabilities * pairs.dropout)
        out, t_lse = weights @ v, terms.sum(-1)
        t_out = rounded(terms * pairs.dropout) @ v + weights @ tv - t_lse[..., None] * out
        return (rounded(out), lse), (rounded(t_out), t_lse)

    attend = jax.custom_jvp(_dense.attend, nondiff_argnums=(4,))
    attend.defjvp(push_forward)
    return attend


def _run_reference(case, dtype, bits=None):
    inputs, cotangents = jax.tree.map(lambda x: x.astype(dtype), (case.inputs, case.cotangents))
    if bits:
        inputs, cotangents = jax.tree.map(_rounder(bits), (inputs, cotangents))
    reference = case.program(case.function(jax_attn.reference), quick_jit)
    with jax.default_device(HOST), jax.default_matmul_precision("highest"):
        return jax.device_get(reference(inputs, case.data, cotangents))


@functools.lru_cache(maxsize=4)
def exact(case):
    with jax.enable_x64(True):
        return _run_reference(case, np.float64)


@functools.lru_cache(maxsize=4)
def _yardstick(case, bits):
    if isinstance(case, Halves):  # whose every input and cotangent is an operand of one product
        return _run_reference(case, np.float32, bits)
    # These gradients may be single numbers, in which two errors of the yardstick's could cancel.
    # In TF32 the inputs' rounding is one, so it is held to the kernels' unrounded baseline.
    has_few = bool(case.inputs.keys() & {"sinks", "bias", "relative_bias"})
    is_exact = has_few and bits < jnp.finfo(case.dtype).nmant
    with mock.patch.object(_dense, "attend", _rounding_attend(bits, is_exact)):
        return _run_reference(case, np.float32)


def _operand_bits(case, backend):
    bits = jnp.finfo(case.dtype).nmant
    may_use_tf32 = backend == "cuda" and jax.config.jax_default_matmul_precision != "highest"
    return min(bits, TF32_BITS) if may_use_tf32 and "self" not in case.operation else bits


@functools.lru_cache(maxsize=2)
def program(case, backend):
    return case.program(case.function(jax_attn), backend=backend)


def run(case, backend):
    return jax.device_get(program(case, backend)(*case.arguments))


def _norm(x):
    # np.linalg.norm would leave BLAS's threads spinning on the other workers' cores.
    return np.sqrt(np.square(x).sum())


def assert_follows_rule(case, results, backend=None):
    assert results.keys() in (exact(case).keys(), {"output", "second output"})
    assert results["output"].dtype == case.dtype
    _assert_near(results, exact(case), lambda: _yardstick(case, _operand_bits(case, backend)))


def _assert_near(results, wanted, yardstick):
    for name, got in results.items():
        want = wanted[name]
        assert got.shape == want.shape, name
        empty = want == -np.inf  # the log-sum-exp of a query that sees nothing
        np.testing.assert_array_equal(got == -np.inf, empty, err_msg=name)
        want = want[~empty]
        error = _norm(got[~empty].astype(np.float64) - want)

        # Inputs are of order 1. Larger results round at their own scale.
        scale = max(np.sqrt(want.size), _norm(want))
        rounding = 4 * float(jnp.finfo(got.dtype).eps) / 2 * scale
        if error <= rounding:
            continue  # whatever the yardstick's error, which takes a compilation to learn
        peer = yardstick()[name].astype(got.dtype)
        factor = 3 if name.startswith(("gradient", "tangent")) else 2
        assert error <= factor * _norm(peer[~empty].astype(np.float64) - want) + rounding, name


def assert_padding_is_zero(case, results):
    """Padding is wherever the case put NaN."""
    padded = {"output": case.cotangents[0]}
    for path, x in jax.tree.leaves_with_path(case.inputs):
        padded[f"gradient of {jax.tree_util.keystr(path)}"] = x
    for name, x in padded.items():
        assert not results[name][np.isnan(x)].any(), name


def check(case, backend):
    results = run(case, backend)
    assert_follows_rule(case, results, backend)
    assert_padding_is_zero(case, results)


@functools.lru_cache(maxsize=2)
def tangent_program(case, backend):
    return jax.jit(case.tangent_step(case.function(jax_attn), backend=backend))


@functools.lru_cache(maxsize=4)
def _reference_tangents(case, moving, bits=None):
    """Exact, or else the yardstick's."""
    arrays = (case.inputs, {name: case.tangents[name] for name in moving})
    inputs, tangents = jax.tree.map(lambda x: x.astype(np.float32 if bits else np.float64), arrays)
    if bits and isinstance(case, Halves):
        inputs, tangents = jax.tree.map(_rounder(bits), (inputs, tangents))
    attend = _rounding_attend_forwards(bits) if bits else _dense.attend
    with (
        mock.patch.object(_dense, "attend", attend),
        jax.enable_x64(not bits),
        jax.default_device(HOST),
        jax.default_matmul_precision("highest"),
    ):
        step = case.tangent_step(case.function(jax_attn.reference))
        return jax.device_get(quick_jit(step)(inputs, case.data, tangents))


def run_tangents(case, backend, moving=None):
    """Forward mode by the inputs named in `moving`, or by all. Other tangents are symbolic."""
    tangents = {name: case.tangents[name] for name in moving or case.inputs}
    return jax.device_get(tangent_program(case, backend)(case.inputs, case.data, tangents))


def check_tangents(case, backend, moving=None):
    assert_tangents_follow_rule(case, run_tangents(case, backend, moving), backend, moving)


def assert_tangents_follow_rule(case, results, backend=None, moving=None):
    moving = tuple(moving or case.inputs)
    assert results["tangent of output"].dtype == case.dtype
    yardstick = functools.partial(_reference_tangents, case, moving, _operand_bits(case, backend))
    _assert_near(results, _reference_tangents(case, moving), yardstick)
    assert not results["tangent of output"][np.isnan(case.cotangents[0])].any()


@functools.lru_cache(maxsize=2)
def forward_program(case, backend):
    function = functools.partial(case.function(jax_attn), **case.options, backend=backend)
    return jax.jit(lambda inputs, data: function(**inputs, **data))


def check_step(case, backend):
    """A forward pass of a few queries, for which no back end rounds float32 to TF32."""
    out, lse = jax.device_get(forward_program(case, backend)(case.inputs, case.data))
    assert_follows_rule(case, {"output": out, "second output": lse})
    assert not out[np.isnan(case.cotangents[0])].any()
