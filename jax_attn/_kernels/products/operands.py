"""The arrays and static parameters of the three products.

Each query has a *slot* for every place in its window. The products join a vector for each query, a
vector for each key and a number for each slot, and each finds one of those from the other two.
`common/products.h` has their formulas.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from jax import Array

from jax_attn._dispatch.operands import Operand
from jax_attn._kernels.local.operands import Geometry

_BY_QUERY = Operand("*queries heads head_dim")
_BY_KEY = Operand("*keys kv_heads head_dim")
_BY_SLOT = Operand("*queries heads slots", "sum", "zero")


class QkInputs(NamedTuple):
    query: Annotated[Array, _BY_QUERY]
    key: Annotated[Array, _BY_KEY]


class QkResults(NamedTuple):
    scores: Annotated[Array, _BY_SLOT]


class AvInputs(NamedTuple):
    value: Annotated[Array, _BY_KEY]
    weights: Annotated[Array, _BY_SLOT]


class AvResults(NamedTuple):
    out: Annotated[Array, _BY_QUERY]


class AvtInputs(NamedTuple):
    query: Annotated[Array, _BY_QUERY]
    weights: Annotated[Array, _BY_SLOT]
    # It has no elements, and gives the result's shape. A spec cannot, since sizes may be symbolic.
    outline: Annotated[Array, Operand("*keys kv_heads 0")]


class AvtResults(NamedTuple):
    out: Annotated[Array, _BY_KEY]


class ProductData(NamedTuple):
    """These mean what they do in `LocalData`."""

    anchors: Annotated[Array | None, Operand("3 4", "int32", struct="Anchor")] = None
    token_mask: Annotated[Array | None, Operand("*keys", "bool")] = None
    segment_ids: Annotated[Array | None, Operand("*keys", "int32")] = None
    dilations: Annotated[Array | None, Operand("heads 3", "int32")] = None


@dataclass(frozen=True)
class ProductSpec(Geometry):
    scale: float = 1.0
    fill: float = 0.0  # the score of a slot whose query sees no key there

    @property
    def slots(self) -> int:
        return math.prod(axis.span for axis in self.axes)
