"""The arrays of the recurrence. Its spec is `output_dim`, the width of the `y` columns."""

from typing import Annotated, NamedTuple

from jax import Array

from jax_attn._dispatch.operands import Operand

# One learning rate for each block of columns: y | q | k | beta.
RATES = 4

_MATRIX = Operand("heads dim columns", "sum")
_Y = Operand("length heads output_dim", is_saved=False)


class RecurrenceInputs(NamedTuple):
    x: Annotated[Array, Operand("length heads dim")]
    weights: Annotated[Array, _MATRIX]
    state: Annotated[Array | None, _MATRIX] = None


class RecurrenceData(NamedTuple):
    token_mask: Annotated[Array | None, Operand("length", "bool", "mask")] = None
    reset: Annotated[Array | None, Operand("length", "bool", "zero")] = None


class RecurrenceResults(NamedTuple):
    y: Annotated[Array, _Y]
    final_state: Annotated[Array, _MATRIX]
    # Enough to undo each step: see `common/self_referential.h`.
    residuals: Annotated[Array | None, Operand("heads length residual_width", "sum")] = None


class RecurrenceCotangents(NamedTuple):
    y: Annotated[Array, _Y]
    final_state: Annotated[Array | None, _MATRIX] = None
