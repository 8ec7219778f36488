"""Checks of single arguments. Each error names the argument, the rule and the value."""

import contextlib
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")
Shape = tuple[int, ...]

# Token axes are shorter than this, so it can stand for any larger window, stride or dilation, and
# the sum of two such values fits 32 bits.
UNBOUNDED = 2**30 - 1

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)


def _static(name: str, value: object, remedy: str = "") -> Any:
    """Returns `value`, with a NumPy or JAX scalar as a Python value. It refuses a tracer."""
    if isinstance(value, jax.core.Tracer):
        remedy = remedy or "Close over it, or list it in jit's static_argnames."
        raise TypeError(f"{name} must be known while tracing, got a traced value. {remedy}")
    if isinstance(value, np.generic | np.ndarray | Array) and np.ndim(value) == 0:
        return value.item()
    return value


def integer(name: str, value: object, minimum: int) -> int:
    value = _static(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if operator.index(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def positive(name: str, value: object) -> int:
    return integer(name, value, minimum=1)


def flag(name: str, value: object) -> bool:
    value = _static(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def number(name: str, value: object, remedy_if_traced: str = "") -> float:
    value = _static(name, value, remedy_if_traced)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}.")
    if not math.fabs(value) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, got {value}.")
    return float(value)


def any_float(name: str, value: object) -> float:
    """Like `number`, but it also takes infinities and NaN."""
    value = _static(name, value)
    if isinstance(value, float) and not math.isfinite(value):
        return math.nan if math.isnan(value) else value  # one object, or no cache would find it
    return number(name, value)


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray | Array):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str)


def hashable(value: Any) -> Any:
    """Returns an option as plain Python, so that a module can hold it as a static attribute."""
    if isinstance(value, jax.core.Tracer):  # which its own check will refuse
        return value
    if isinstance(value, np.generic | np.ndarray | Array):
        value = value.tolist()
    return tuple(map(hashable, value)) if is_sequence(value) else value


def one_or_each(
    name: str, value: Any, count: int, unit: str, check: Callable[[str, object], T]
) -> tuple[T, ...]:
    if not is_sequence(value):
        return (check(name, value),) * count
    if len(value) != count:
        raise ValueError(
            f"{name} must be one value or one for each {unit}, of which there are {count}; "
            f"got {value!r}."
        )
    return tuple(check(name, item) for item in value)


def as_array(name: str, value: Any) -> Any:
    """Returns `value` as an array. Lists go to NumPy if they can, so integers keep their bits."""
    if isinstance(value, Array | np.ndarray):
        return value
    if type(value).__name__ == "MaskedBatch":
        raise TypeError(
            f"{name} must be an array, got a MaskedBatch. Pass its data with its mask, or use a "
            "layer or jax_attn.batched."
        )
    if type(value).__name__ == "SelfReferentialState":
        raise TypeError(
            f"{name} must be an array, got a layer's SelfReferentialState. Pass its shift, with "
            "relative_state=True."
        )
    try:
        traced = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if traced or hasattr(value, "__jax_array__") else np.array(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None
    if array.dtype.kind in "OUS":
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.60}.")
    return array


def shaped(name: str, array: Array, shape: Shape, axes: str) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {axes} = {shape}, got {array.shape}.")
    return array


def broadcastable(name: str, array: Array, shape: Shape, axes: str) -> Array:
    """Checks that `array` broadcasts to `shape`, and adds its missing axes with size 1."""
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(own not in (1, whole) for own, whole in sizes):
        raise ValueError(f"{name} must broadcast to {axes} = {shape}, got shape {array.shape}.")
    return jnp.expand_dims(array, range(len(shape) - array.ndim))


def floats(name: str, value: object) -> Array:
    array = as_array(name, value)
    if array.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, got {array.dtype}. "
            "Convert it with .astype(jnp.float32)."
        )
    return jnp.asarray(array)


def floats_like(name: str, value: object, like: Array, owner: str = "query") -> Array:
    array = floats(name, value)
    if array.dtype != like.dtype:
        raise TypeError(
            f"{name} must have {owner}'s dtype, {like.dtype}, got {array.dtype}. "
            "Convert one of them with .astype()."
        )
    return array


def bools(name: str, value: object, remedy: str = "") -> Array:
    array = as_array(name, value)
    if array.dtype != bool:
        # Under jit the values are unknown, so no convention could be told from another.
        remedy = (
            remedy or f"Pass `{name} != 0` for 0/1 flags, or `{name} == 0` for an additive mask."
        )
        raise TypeError(f"{name} must be bool, got {array.dtype}. {remedy}")
    return jnp.asarray(array)


def mask(name: str, value: object, shape: Shape, axes: str, remedy: str = "") -> Array | None:
    return None if value is None else shaped(name, bools(name, value, remedy), shape, axes)


def integers(name: str, value: object) -> Any:
    """Checks that `value` holds integers, and returns a NumPy or JAX array of the same width."""
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must hold integers, got {array.dtype}. Convert it with .astype(jnp.int32)."
        )
    return array


def widened(array: Any) -> Any:
    """Widens integers so that they compare rightly with any int32, in NumPy unless traced."""
    if not isinstance(array, jax.core.Tracer):
        return np.asarray(array).astype(np.promote_types(array.dtype, np.uint32))
    return array.astype(np.int32) if array.dtype.itemsize < 4 else array


def positions(name: str, value: object) -> Array:
    """Returns positions as int32. Huge values are clipped, since a cast would wrap them around."""
    array = integers(name, value)
    limits = jnp.iinfo(array.dtype)
    clipped = array.clip(max(limits.min, -UNBOUNDED), min(limits.max, UNBOUNDED))
    return jnp.asarray(clipped, jnp.int32)


def key(name: str, rng: Any) -> Array:
    if not isinstance(rng, Array | np.ndarray):
        raise TypeError(f"{name} must be a key from jax.random.key, got {rng!r:.60}.")
    if rng.dtype == np.uint32 and rng.ndim == 1:
        with contextlib.suppress(TypeError):  # of another length: refused below
            rng = jax.random.wrap_key_data(jnp.asarray(rng))
    if not jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) or rng.ndim != 0:
        raise TypeError(
            f"{name} must be one key from jax.random.key, got {rng.dtype}{list(rng.shape)}."
        )
    return rng
