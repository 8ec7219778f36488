"""The arrays and static parameters of local attention."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
from jax import Array

from jax_attn._dispatch.operands import Operand
from jax_attn._kernels.local.scoring import Scoring

_QUERIES = Operand("*queries heads head_dim")
_KEYS = Operand("*keys kv_heads head_dim")
_VALUES = Operand("*keys kv_heads value_dim")
_OUT = Operand("*queries heads value_dim")
_PAIRS = "heads *queries *keys"
_BLOCKS = "heads *query_blocks *key_blocks"


class LocalInputs(NamedTuple):
    query: Annotated[Array, _QUERIES]
    key: Annotated[Array, _KEYS]
    value: Annotated[Array, _VALUES]
    global_query: Annotated[Array | None, _QUERIES] = None
    global_key: Annotated[Array | None, _KEYS] = None
    global_value: Annotated[Array | None, _VALUES] = None
    additional_keys: Annotated[Array | None, Operand("additional kv_heads head_dim")] = None
    additional_values: Annotated[Array | None, Operand("additional kv_heads value_dim")] = None
    # Along a sequence, a pair that lies beyond the table takes the entry at its end.
    bias: Annotated[Array | None, Operand("heads *bias_shape", "sum")] = None
    sinks: Annotated[Array | None, Operand("heads", "sum")] = None
    dense_bias: Annotated[Array | None, Operand(_PAIRS, "sum", broadcasts=True)] = None
    # The tokens before `key`, for a few queries on a sequence. `cache.py` says where each lies.
    cached_key: Annotated[Array | None, Operand("slots kv_heads head_dim", "cached")] = None
    cached_value: Annotated[Array | None, Operand("slots kv_heads value_dim", "cached")] = None


class LocalData(NamedTuple):
    """Constants are left out, since a GPU would run a kernel to spread each over the batch."""

    # An `Anchor` for each axis, unless all are `whole`. They tell where an example's keys end.
    anchors: Annotated[Array | None, Operand("3 4", "int32", struct="Anchor")] = None
    token_mask: Annotated[Array | None, Operand("*keys", "bool")] = None
    segment_ids: Annotated[Array | None, Operand("*keys", "int32")] = None
    global_mask: Annotated[Array | None, Operand("*keys", "bool")] = None
    additional_mask: Annotated[Array | None, Operand("additional", "bool", "mask")] = None
    dropout_seeds: Annotated[Array | None, Operand("heads 2", "uint32")] = None
    # Where heads differ. Otherwise the spec has the one.
    dilations: Annotated[Array | None, Operand("heads 3", "int32")] = None
    # From `segments.bounds`, for the native kernels. They only save work.
    segment_bounds: Annotated[Array | None, Operand("*keys 2", "int32", struct="Range")] = None
    # An entry stands for a block of pairs, of the spec's `mask_block`.
    dense_mask: Annotated[Array | None, Operand(_BLOCKS, "bool", broadcasts=True)] = None
    # The positions, in the whole sequence, of the keys that each query may see.
    key_ranges: Annotated[Array | None, Operand("*queries 2", "int32", struct="Range")] = None
    # From `ranges.query_bounds`, for CUDA's backward pass. They only save work.
    query_bounds: Annotated[Array | None, Operand("*keys 2", "int32", struct="Range")] = None
    # For dropout, where a sequence's tokens have been moved from the positions that it hashes.
    query_homes: Annotated[Array | None, Operand("*queries", "int32")] = None
    key_homes: Annotated[Array | None, Operand("*keys", "int32")] = None


class LocalResults(NamedTuple):
    out: Annotated[Array, _OUT]
    # Each row's largest logit and sum of weights. Beside a large logit, their log-sum-exp would
    # have no digits left for the sum. The backward pass must find that padding sees nothing.
    normalizers: Annotated[Array, Operand("*queries heads 2", "sum", "zero", struct="Normalizer")]
    # What rounding to 16 bits took from `out`. The backward pass subtracts a product with `out`
    # from products with the values, and an offset that they share must cancel.
    remainder: Annotated[Array | None, _OUT] = None


class LocalCotangents(NamedTuple):
    out: Annotated[Array, _OUT]
    lse: Annotated[Array | None, Operand("*queries heads", "sum")] = None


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


class Anchor(NamedTuple):
    """Where the buffers lie along one axis of the whole grid: `Anchor` in `common/window.h`."""

    query_origin: Any
    key_origin: Any
    extent: Any
    period: Any = 0

    @classmethod
    def whole(cls, queries: Any, keys: Any) -> "Anchor":
        """The keys are the whole axis, and the queries its end."""
        return cls(keys - queries, 0, keys)


@jax.tree_util.register_static
@dataclass(frozen=True)
class MaskBlock:
    """How many consecutive queries, and how many keys, share an entry of a mask."""

    queries: int = 1
    keys: int = 1


PAIR = MaskBlock()


@dataclass(frozen=True)
class Geometry:
    axes: tuple[Axis, ...]
    dilations: tuple[tuple[int, ...], ...]  # those that any head has, each by axis


@dataclass(frozen=True)
class LocalSpec(Geometry):
    scoring: Scoring
    prefix: int = 0  # with a cache, the positions before this are global
    mask_block: MaskBlock = PAIR
