"""What the operations hand to every back end.

Each kernel takes `inputs`, which are differentiable, `data`, which is not, and a hashable `spec`
that holds no array sizes. All arrays share their leading batch axes, parameters included, so that
mapping or sharding a call only ever changes those. Fields follow the order of a handler's buffers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32, UInt32

# Sequences and images are grids whose first axes have length 1.
AXES = 3

# Token axes are shorter than this, so it can stand for any larger window, stride or dilation, and
# the sum of two such values fits 32 bits.
UNBOUNDED = 2**30 - 1


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type of sums, statistics and states for activations of `dtype`."""
    return jnp.promote_types(dtype, jnp.float32)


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


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None
    dropout_rate: float


@dataclass(frozen=True)
class LocalSpec:
    axes: tuple[Axis, ...]
    dilations: tuple[tuple[int, ...], ...]  # by head, then by axis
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


class LocalData(NamedTuple):
    # For each axis: the first query's position, the first key's, and the whole grid's extent.
    frames: Int32[Array, "*batch 3 3"]
    token_mask: Bool[Array, "*batch k0 k1 k2"] | None
    segment_ids: Int32[Array, "*batch k0 k1 k2"] | None
    global_mask: Bool[Array, "*batch 1 1 k2"] | None
    additional_mask: Bool[Array, "*batch additional"] | None
    dropout_seeds: UInt32[Array, "*batch heads 2"] | None


class RecurrenceInputs(NamedTuple):
    x: Float[Array, "*batch length heads dim"]
    weights: Float[Array, "*batch heads dim columns"]
    state: Float[Array, "*batch heads dim columns"] | None


class RecurrenceData(NamedTuple):
    token_mask: Bool[Array, "*batch length"] | None
    reset: Bool[Array, "*batch length"] | None


# The recurrence has one learning rate for each block of columns: y | q | k | beta.
RATES = 4


@dataclass(frozen=True)
class RecurrenceSpec:
    output_dim: int
