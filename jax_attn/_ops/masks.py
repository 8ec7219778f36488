"""Turns `mask` and `block_mask` into the kernels' one mask, whose entries stand for blocks."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import UNBOUNDED
from jax_attn._core.sharding import repeat_heads
from jax_attn._kernels.local.operands import PAIR, MaskBlock
from jax_attn._ops.attention import Attention


def by_pair(name: str, array: Array, call: Attention) -> Array:
    pairs = (*call.batch, call.heads, *call.queries, *call.keys)
    return checks.broadcastable(name, array, pairs, "[*batch, heads, queries, keys]")


def _by_block(block_mask: Any, sizes: list[int], call: Attention) -> Array:
    mask = checks.bools("block_mask", block_mask)
    tokens = (*call.queries, *call.keys)
    blocks = ((count + size - 1) // size for count, size in zip(tokens, sizes, strict=True))
    kv_heads = call.key.shape[-2]
    heads = kv_heads if mask.shape[-3:-2] == (kv_heads,) else call.heads
    axes = "[*batch, heads or kv_heads, query blocks, key blocks]"
    mask = checks.broadcastable("block_mask", mask, (*call.batch, heads, *blocks), axes)
    return mask if mask.shape[-3] == 1 else repeat_heads(mask, -3, call.heads)


def check_masks(
    mask: Any, block_mask: Any, block_size: Any, call: Attention
) -> tuple[Array | None, MaskBlock]:
    """Returns a mask of full rank that shows what both of them show, and the size of its blocks."""
    if (block_mask is None) != (block_size is None):
        raise ValueError("block_mask and block_size must be given together.")
    mask = None if mask is None else by_pair("mask", checks.bools("mask", mask), call)
    if block_mask is None:
        return mask, PAIR
    given = checks.one_or_each("block_size", block_size, 2, "of queries and keys", checks.positive)
    sizes = [min(size, UNBOUNDED) for size in given]
    blocks = _by_block(block_mask, sizes, call)
    if mask is None:
        return blocks, MaskBlock(*sizes)
    for axis in (-2, -1):
        if mask.shape[axis] == 1:
            continue
        if blocks.shape[axis] != 1:
            own = jnp.arange(mask.shape[axis], dtype=jnp.int32) // sizes[axis]
            blocks = jnp.take(blocks, own, axis, mode="clip")
        sizes[axis] = 1
    return mask & blocks, MaskBlock(*sizes)
