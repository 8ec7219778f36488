"""What the operations hand to every back end.

Each kernel takes `inputs`, which are differentiable, `data`, which is not, and a hashable `spec`
that holds no array sizes. All arrays start with the batch axes, parameters included, so that
mapping a call only ever changes those. One that all examples share may come with sizes of 1 there.
Fields follow the order of a handler's buffers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Int32, UInt32

# Sequences and images are grids whose first axes have length 1.
AXES = 3

# Token axes are shorter than this, so it can stand for any larger window, stride or dilation, and
# the sum of two such values fits 32 bits.
UNBOUNDED = 2**30 - 1


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type of sums, statistics and states for activations of `dtype`."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32)


def matmul_precision() -> str | None:
    """What `jax.default_matmul_precision` has set."""
    return jax.config.values["jax_default_matmul_precision"]


@dataclass(frozen=True)
class Axis:
    """Which keys a query sees along one axis. See `AxisRule` in `common/descriptors.h`."""

    before: int = 0
    after: int = 0
    stride: int = 1
    bias_center: int = 0
    shifts: bool = False
    causal: bool = False

    @property
    def span(self) -> int:
        """The most keys that one query can see."""
        return self.before + 1 + (0 if self.causal and not self.shifts else self.after)


class Frame(NamedTuple):
    """Where the buffers lie along one axis of the whole grid: `AxisFrame` in `common/window.h`."""

    query_origin: Any
    key_origin: Any
    extent: Any
    period: Any = 0

    @classmethod
    def whole(cls, queries: Any, keys: Any) -> "Frame":
        """The keys are the whole axis, and the queries its end."""
        return cls(keys - queries, 0, keys)


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None
    dropout_rate: float


@dataclass(frozen=True)
class LocalSpec:
    axes: tuple[Axis, ...]
    dilations: tuple[tuple[int, ...], ...]  # those that any head has, each by axis
    scoring: Scoring


class LocalInputs(NamedTuple):
    query: Float[Array, "*batch q0 q1 q2 heads head_dim"]
    key: Float[Array, "*batch k0 k1 k2 kv_heads head_dim"]
    value: Float[Array, "*batch k0 k1 k2 kv_heads value_dim"]
    global_query: Float[Array, "*batch q0 q1 q2 heads head_dim"] | None
    global_key: Float[Array, "*batch k0 k1 k2 kv_heads head_dim"] | None
    global_value: Float[Array, "*batch k0 k1 k2 kv_heads value_dim"] | None
    additional_keys: Float[Array, "*batch additional kv_heads head_dim"] | None
    additional_values: Float[Array, "*batch additional kv_heads value_dim"] | None
    bias: Float[Array, "*batch heads b0 b1 b2"] | None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.query.shape[: -AXES - 2]


class LocalData(NamedTuple):
    """Constants are left out, since a GPU would run a kernel to spread each over the batch."""

    frames: Int32[Array, "*batch 3 4"] | None  # a `Frame` for each axis, unless all are `whole`
    token_mask: Bool[Array, "*batch k0 k1 k2"] | None
    segment_ids: Int[Array, "*batch k0 k1 k2"] | None
    global_mask: Bool[Array, "*batch 1 1 k2"] | None
    additional_mask: Bool[Array, "*batch additional"] | None
    dropout_seeds: UInt32[Array, "*batch heads 2"] | None
    dilations: Int32[Array, "*batch heads 3"] | None  # where heads differ; else the spec's one


class RecurrenceInputs(NamedTuple):
    x: Float[Array, "*batch length heads dim"]
    weights: Float[Array, "*batch heads dim columns"]
    state: Float[Array, "*batch heads dim columns"] | None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.x.shape[:-3]


class RecurrenceData(NamedTuple):
    token_mask: Bool[Array, "*batch length"] | None
    reset: Bool[Array, "*batch length"] | None


# The recurrence has one learning rate for each block of columns: y | q | k | beta.
RATES = 4


@dataclass(frozen=True)
class RecurrenceSpec:
    output_dim: int


# Of a kernel's two outputs. Most losses leave the second unused, and no kernel is handed its zeros.
Cotangents = tuple[Array, Array | None]


class HeadAxes(NamedTuple):
    """Where each of a kernel's arrays has its heads, counted from the end."""

    inputs: tuple[int, ...]
    data: tuple[int, ...]
    results: tuple[int, ...]
    cotangents: tuple[int, ...]


NO_HEADS = 0
LOCAL_HEADS = HeadAxes((*[-2] * 8, -4), (*[NO_HEADS] * 5, -2, -2), (-2, -2, -2), (-2, -1))
RECURRENCE_HEADS = HeadAxes((-2, -3, -3), (NO_HEADS, NO_HEADS), (-2, -3, -3), (-2, -3))
