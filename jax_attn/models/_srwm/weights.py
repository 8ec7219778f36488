"""What modern-srwm calls a block's weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_attn.models._checkpoints.weights import Slot, layer_norm, linear


def block_slots(block: Any) -> Iterator[Slot]:
    weights = block.attention.weights
    heads, dim, columns = weights.shape
    widths = {"W_y": dim, "W_q": dim, "W_k": dim, "w_b": columns - 3 * dim}
    sources = {name: (1, heads, dim, width) for name, width in widths.items()}
    yield Slot(weights, sources, lambda *blocks: np.concatenate(blocks, axis=-1))
    yield from linear("out_linear", block.attention.out)
    yield from layer_norm("layer_norm", block.norm)
