"""Draws the README's picture: `python examples/patterns.py docs/patterns.png`."""

import sys
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jax_attn import neighborhood_attention, plot, windowed_attention

FIRST = np.arange(20) == 0
IMAGE = {"shape": (12, 12), "queries": [(0, 0), (7, 7)]}
PATTERNS: dict[str, tuple[Any, dict[str, Any]]] = {
    "window=2": (windowed_attention, {"window": 2}),
    "with a global token": (windowed_attention, {"window": 2, "global_mask": FIRST}),
    "causal, dilation=2": (windowed_attention, {"window": 4, "is_causal": True, "dilation": 2}),
    "kernel_size=(3, 3)": (neighborhood_attention, {**IMAGE, "kernel_size": (3, 3)}),
    "dilation=2": (neighborhood_attention, {**IMAGE, "kernel_size": (3, 3), "dilation": 2}),
}

if __name__ == "__main__":
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    for title, ax in zip(PATTERNS, figure.subplots(1, len(PATTERNS)), strict=True):
        attention, options = PATTERNS[title]
        plot.pattern(attention, ax=ax, **{"shape": len(FIRST), **options})
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, size=10)
    figure.savefig(sys.argv[1], dpi=90, bbox_inches="tight")
