"""Primitives that keep positions along a ragged axis apart, and those that make such an axis."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jax_attn._backends.sharding import vary_over
from jax_attn._masked.interpreter import Op, rule
from jax_attn._masked.sizes import is_ragged, ragged_axes

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma
    log log1p log2 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or
    polygamma population_count pow random_fold_in random_seed real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
"""


@rule(*_ELEMENTWISE.split())
def _elementwise(op: Op, *operands: Array) -> Array:
    """An operand that is broadcast along a ragged axis has its gradient summed along it."""

    def spread(x: Array, variable: Any) -> Array:
        shape = variable.aval.shape or (1,) * len(op.out_shape)
        axes = [axis for axis in ragged_axes(op.out_shape) if not is_ragged(shape[axis])]
        if not axes or isinstance(variable, Literal) or not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        whole = jnp.broadcast_to(x, op.sizes.shape(op.out_shape))
        return op.sizes.fill(whole, op.out_shape, 1, axes)

    return op.bind(*map(spread, operands, op.equation.invars))


@rule("pvary")
def _vary(op: Op, x: Array) -> Array:
    return vary_over(x, frozenset(op.params["axes"]))


@rule("broadcast_in_dim")
def _broadcast(op: Op, x: Array) -> Array:
    source = dict(zip(op.params["broadcast_dimensions"], op.shapes[0], strict=True))
    new = [axis for axis in ragged_axes(op.out_shape) if not is_ragged(source.get(axis, 1))]
    result = op.bind(x, shape=op.sizes.shape(op.out_shape))
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    return op.sizes.fill(result, op.out_shape, 1, new) if is_float else result


@rule("iota", "empty")
def _create(op: Op) -> Array:
    return op.bind(shape=op.sizes.shape(op.out_shape))


@rule("dim_as_value")
def _size(op: Op) -> Array:
    for source in op.sizes.fragile.values():
        op.sizes.require_sound(source, f"the size used by {op.where}")
    return jnp.asarray(op.sizes.value(op.params["dim"]), op.out_dtype)


@rule("random_bits")
def _random_bits(op: Op, keys: Array) -> Array:
    """Threefry's bits follow the flat index, which padding moves unless it is on the first axis."""
    shape, first = op.out_shape, keys.ndim
    by_index = jax.config.values["jax_threefry_partitionable"] and str(keys.dtype) == "key<fry>"
    while first < len(shape) and shape[first] == 1:
        first += 1
    op.require_fixed(shape, range(first + by_index, len(shape)))
    return op.bind(keys, shape=op.sizes.shape(op.params["shape"]))


def _none(op: Op) -> Iterable[int]:
    return ()


# The axes of the first operand that each of these works along.
_AXES_USED: dict[str, Callable[[Op], Iterable[int]]] = {
    **dict.fromkeys(["squeeze", "stack", "transpose", "unstack"], _none),
    **dict.fromkeys(
        ["bitcast_convert_type", "random_split", "random_unwrap", "random_wrap"], _none
    ),
    **dict.fromkeys(
        ["device_put", "optimization_barrier", "reshard", "sharding_constraint"], _none
    ),
    "fft": lambda op: range(len(op.shapes[0]))[-len(op.params["fft_lengths"]) :],
    "sort": lambda op: [op.params["dimension"]],
    "tile": lambda op: [axis for axis, count in enumerate(op.params["reps"]) if count != 1],
    "top_k": lambda op: [op.params["axis"]],
}


@rule(*_AXES_USED)
def _along_fixed_axes(op: Op, *operands: Array) -> Any:
    axes = list(_AXES_USED[op.name](op))
    op.require_fixed(op.shapes[0], axes)
    op.require_fixed(op.out_shape, axes)
    return op.bind(*operands)
