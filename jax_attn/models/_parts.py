"""The ordinary layers that the models share."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax import Array

from jax_attn._core import checks
from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.linear import linear_product
from jax_attn._dispatch.calls import BackendName
from jax_attn._layers.initializers import DEFAULT_KERNEL_INIT
from jax_attn._layers.inputs import check_rngs


@jax.custom_jvp
def _gelu(x: Array) -> Array:
    """The exact GELU, through erf. JAX's uses erfc, which slows a CPU's Longformer by a tenth."""
    wide = x.astype(sum_dtype(x.dtype))
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


@_gelu.defjvp
def _gelu_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    wide = x.astype(sum_dtype(x.dtype))
    # With the opposite sign XLA takes erf again, where it would keep an array as large as `x`.
    slope = 0.5 * (1 - jax.lax.erf(wide * -(0.5**0.5)))
    slope += wide * jnp.exp(-0.5 * wide * wide) * (2 * math.pi) ** -0.5
    return _gelu(x), (dx.astype(wide.dtype) * slope).astype(x.dtype)


# By transformers' names.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}

TORCH_EPSILON = 1e-5


def check_rate(name: str, rate: object) -> float:
    if not 0 <= (number := checks.number(name, rate)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {rate}.")
    return number


def _check_dtype(name: str, dtype: Any) -> None:
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return
    raise TypeError(
        f"{name} must be a floating-point type of JAX's, such as jnp.bfloat16; got {dtype!r}."
    )


@functools.cache
def normal(deviation: float) -> Initializer:
    """Returns a normal initialiser, cached so that models of one config are the same to `jit`."""
    return nnx.initializers.normal(deviation)


def _mean(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


def _standardized_and_factor(x: Array, epsilon: float) -> tuple[Array, Array]:
    centered = x - _mean(x)  # a variance in one pass cancels badly on a trained model's activations
    factor = jax.lax.rsqrt(_mean(centered * centered) + epsilon)
    return centered * factor, factor


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _standardized(x: Array, epsilon: float) -> Array:
    return _standardized_and_factor(x, epsilon)[0]


@_standardized.defjvp
def _standardized_jvp(epsilon: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (y, factor), (dx,) = _standardized_and_factor(primals[0], epsilon), tangents
    return y, (dx - _mean(dx) - y * _mean(y * dx)) * factor


class LayerNorm(nnx.LayerNorm):
    """A norm with a cheaper derivative. Flax's takes a tenth of a NAT's training on a CPU."""

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        scale, bias = (each[...] for each in (self.scale, self.bias) if each is not None)
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(x, scale) if self.dtype is None else self.dtype
        wide = sum_dtype(dtype)
        scale, bias = (jax.lax.broadcast_to_rank(a.astype(wide), x.ndim) for a in (scale, bias))
        return (_standardized(x.astype(wide), self.epsilon) * scale + bias).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Parts:
    """Makes layers that have one model's dtypes, initialiser and random state."""

    dtype: Dtype | None
    param_dtype: Dtype
    backend: BackendName | None
    rngs: nnx.Rngs
    kernel_init: Initializer = DEFAULT_KERNEL_INIT
    epsilon: float = TORCH_EPSILON

    def __post_init__(self) -> None:
        if self.dtype is not None:
            _check_dtype("dtype", self.dtype)
        _check_dtype("param_dtype", self.param_dtype)
        check_rngs(self.rngs)

    @property
    def _options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": self.rngs}

    @property
    def attention_options(self) -> dict[str, Any]:
        return self._options | {"kernel_init": self.kernel_init, "backend": self.backend}

    def linear(self, inputs: int, outputs: int) -> nnx.Linear:
        options = {"kernel_init": self.kernel_init, "dot_general": linear_product, **self._options}
        return nnx.Linear(inputs, outputs, **options)

    def embedding(self, count: int, features: int) -> nnx.Embed:
        return nnx.Embed(count, features, embedding_init=self.kernel_init, **self._options)

    def halving_convolution(self, inputs: int, outputs: int, use_bias: bool) -> nnx.Conv:
        options = {"use_bias": use_bias, "kernel_init": self.kernel_init, **self._options}
        return nnx.Conv(inputs, outputs, (3, 3), strides=2, padding=1, **options)

    def norm(self, features: int, epsilon: float | None = None) -> nnx.LayerNorm:
        epsilon = self.epsilon if epsilon is None else epsilon
        return LayerNorm(features, epsilon=epsilon, use_fast_variance=False, **self._options)

    def dropout(self, rate: float) -> nnx.Dropout:
        return nnx.Dropout(rate, rngs=self.rngs if rate else None)


class Mlp(nnx.Module):
    def __init__(
        self,
        features: int,
        hidden: int,
        activation: str,
        dropout_rate: float,
        parts: Parts,
        hidden_dropout_rate: float = 0.0,
    ) -> None:
        self.hidden = parts.linear(features, hidden)
        self.activation = activation
        self.out = parts.linear(hidden, features)
        self.dropout = parts.dropout(dropout_rate)
        self.hidden_dropout = parts.dropout(hidden_dropout_rate)

    def __call__(self, x: Array) -> Array:
        hidden = self.hidden_dropout(ACTIVATIONS[self.activation](self.hidden(x)))
        return self.dropout(self.out(hidden))


def add_bias(x: Array, bias: nnx.Variable) -> Array:
    return x + jax.lax.broadcast_to_rank(bias[...].astype(x.dtype), x.ndim)
