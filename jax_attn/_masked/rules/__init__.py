"""How each primitive runs on ragged axes. Importing this registers the rules."""

from jax_attn._masked.rules import (
    calls,
    control,
    elementwise,
    indexing,
    kernels,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "calls",
    "control",
    "elementwise",
    "indexing",
    "kernels",
    "reductions",
    "shapes",
    "windows",
]
