"""How a dot product becomes a weight. `common/scores.h` is the native kernels' side of this."""

import dataclasses
from typing import Any

from jax_attn._core import checks, dropout

# Scores are multiplied and divided by some options, and must stay within float32.
_MOST_EXTREME = 1e30


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The static options of an attention's scores, under the operations' names for them."""

    scale: Any = None  # a float once it is checked
    softcap: float | None = None
    dropout_rate: float = 0.0

    def checked(self, head_dim: int) -> "Scoring":
        """Checks the options, and returns them as Python numbers, with the default scale set."""
        remedy = "For a learned scale, multiply query by it and pass scale=1."
        scale = head_dim**-0.5 if self.scale is None else checks.number("scale", self.scale, remedy)
        if abs(scale) > _MOST_EXTREME:
            raise ValueError(f"scale must be at most {_MOST_EXTREME:g} in size, got {scale}.")
        rate = checks.number("dropout_rate", self.dropout_rate)
        if not 0 <= rate < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}.")
        return Scoring(scale, _limit("softcap", self.softcap), rate)

    def as_rule(self) -> dict[str, Any]:
        """Its fields of the descriptor `ScoreRule`. An option that is off is 0."""
        return {
            "scale": self.scale,
            "softcap": self.softcap or 0.0,
            "dropout_threshold": dropout.threshold(self.dropout_rate),
            "dropout_gain": 1 / (1 - self.dropout_rate),
        }


def _limit(name: str, value: object) -> float | None:
    limit = None if value is None else checks.number(name, value)
    if limit is not None and not 1 / _MOST_EXTREME <= limit <= _MOST_EXTREME:
        raise ValueError(
            f"{name} must be positive, or None for no cap. Its range is {1 / _MOST_EXTREME:g} to "
            f"{_MOST_EXTREME:g}; got {limit}."
        )
    return limit
