"""The two halves of an attention: the scores of each window, and values summed by given weights."""

import math
from collections.abc import Sequence

from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_attn._core.keywords import names_our_keywords
from jax_attn._dispatch.calls import BackendName
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._ops import products
from jax_attn._ops.patterns import NeighborhoodPattern


@names_our_keywords
def windowed_qk(
    query: Float[ArrayLike, "*batch queries heads head_dim"],
    key: Float[ArrayLike, "*batch keys kv_heads head_dim"],
    window: int | tuple[int, int],
    *,
    dilation: int | Sequence[int] = 1,
    token_mask: Bool[ArrayLike, "*batch keys"] | None = None,
    segment_ids: Int[ArrayLike, "*batch keys"] | None = None,
    scale: float | None = None,
    fill: float = -math.inf,
    backend: BackendName | None = None,
) -> Float[Array, "*batch queries heads slots"]:
    """The scores of each query's window: the first half of `windowed_attention`.

    Slot `c + left` of query `i` holds `scale * query[i] @ key[i + dilation * c]`, for
    `-left <= c <= right`. This is Longformer's `diagonaled_mm`. `windowed_av` is the other half.

    Args:
        query: The queries. If there are fewer than keys, they are the last tokens.
        key: The keys. Query head `h` uses key head `h // (heads // kv_heads)`.
        window: The reach `(left, right)`, or `w` for `(w, w)`.
        dilation: The step between keys, for all heads or for each.
        token_mask: True for real tokens. The others see no key, and no query sees them.
        segment_ids: Hides every key whose id is not the query's.
        scale: The factor on each dot product, by default `head_dim ** -0.5`.
        fill: What a slot holds if it has no key, or a hidden one. No gradient passes through it.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `[*batch, queries, heads, left + right + 1]` in float32, or in float64 if `query` is.

    Examples:
        >>> position = jnp.arange(3.0).reshape(3, 1, 1)  # [tokens, heads, head_dim]
        >>> jax_attn.windowed_qk(jnp.ones_like(position), position, window=1)[:, 0].tolist()
        [[-inf, 0.0, 1.0], [0.0, 1.0, 2.0], [1.0, 2.0, -inf]]
    """
    half = products.check_qk(query, key, 1, token_mask, scale, fill, backend)
    return products.run_in_window(products.in_window(half, window, dilation, segment_ids))


@names_our_keywords
def windowed_av(
    weights: Float[ArrayLike, "*batch queries heads slots"],
    value: Float[ArrayLike, "*batch keys kv_heads value_dim"],
    window: int | tuple[int, int],
    *,
    dilation: int | Sequence[int] = 1,
    token_mask: Bool[ArrayLike, "*batch keys"] | None = None,
    segment_ids: Int[ArrayLike, "*batch keys"] | None = None,
    backend: BackendName | None = None,
) -> Float[Array, "*batch queries heads value_dim"]:
    """Sums each window's values by given weights: the second half of `windowed_attention`.

    Args:
        weights: One for each slot, as `windowed_qk` lays them out. Whatever a slot with no key, or
            a hidden one, holds is ignored, and its gradient is 0.
        value: The values. Head `h` of the weights uses value head `h // (heads // kv_heads)`.
        window: The reach `(left, right)`, or `w` for `(w, w)`.
        dilation: The step between values, for all heads or for each.
        token_mask: True for real tokens. The others enter no sum, and their own sums are 0.
        segment_ids: Hides every value whose id is not the query's.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `[*batch, queries, heads, value_dim]` in `value`'s dtype.

    Examples:
        >>> position = jnp.arange(4.0).reshape(4, 1, 1)
        >>> jax_attn.windowed_av(jnp.ones((4, 1, 3)), position, window=1).ravel().tolist()
        [1.0, 3.0, 6.0, 5.0]
    """
    half = products.check_av(weights, value, 1, token_mask, backend)
    return products.run_in_window(products.in_window(half, window, dilation, segment_ids))


@names_our_keywords
def neighborhood_qk(
    query: Float[ArrayLike, "*batch_and_tokens heads head_dim"],
    key: Float[ArrayLike, "*batch_and_tokens kv_heads head_dim"],
    kernel_size: tuple[int, ...],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    wrap: bool | Sequence[bool] = False,
    sizes: Int[ArrayLike, "*batch axes"] | None = None,
    token_mask: Bool[ArrayLike, "*batch_and_tokens"] | None = None,
    relative_bias: Float[ArrayLike, "heads *table"] | None = None,
    scale: float | None = None,
    fill: float = -math.inf,
    backend: BackendName | None = None,
) -> Float[Array, "*batch_and_tokens heads slots"]:
    """The scores of each query's neighborhood: the first half of `neighborhood_attention`.

    The slots are the box of keys that the query sees, row by row. At an edge that box has shifted,
    and its first key still has slot 0. This is NATTEN's `na2d_qk`, and `neighborhood_av` is the
    other half.

    Args:
        query: `[*batch, *tokens, heads, head_dim]`. Each token axis may be a whole multiple `r` of
            the keys'. Query `i` then takes the window, bias and padding of key `i // r`.
        key: The keys. Query head `h` uses key head `h // (heads // kv_heads)`.
        kernel_size: One size for each of one to three token axes.
        stride: How many neighbouring queries share a window. Like `dilation`, `is_causal` and
            `wrap`, one value or one for each axis.
        dilation: The step between keys.
        is_causal: Ends the window at the query.
        wrap: Makes an axis periodic.
        sizes: Each example's own extent along each axis. Windows shift at that edge, and the tokens
            beyond it are padding.
        token_mask: True for real tokens. The others see no key, and no query sees them.
        relative_bias: A table, `[heads, 2 * k0 - 1, 2 * k1 - 1, ...]`, to add to the scores.
            Along each axis, query `i` and key `j` take entry `(j - i) // dilation + k - 1`.
        scale: The factor on each dot product, by default `head_dim ** -0.5`.
        fill: What a slot holds if it has no key, or a hidden one. No gradient passes through it.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `[*batch, *tokens, heads, prod(kernel_size)]` in float32, or in float64 if `query` is.

    Examples:
        >>> q = k = jnp.ones((8, 14, 14, 2, 32))  # [batch, height, width, heads, head_dim]
        >>> jax_attn.neighborhood_qk(q, k, kernel_size=(7, 7)).shape
        (8, 14, 14, 2, 49)
    """
    pattern = NeighborhoodPattern.of(kernel_size, stride, dilation, is_causal, wrap)
    half = products.check_qk(query, key, len(pattern.kernel_size), token_mask, scale, fill, backend)
    rules = Preconditions(len(half.batch))
    half = products.in_neighborhood(half, pattern, rules, sizes, relative_bias)
    scores = products.run_in_neighborhood(half)
    return rules.guard(scores, is_portable=backend == "xla", joins_graphs=True)


@names_our_keywords
def neighborhood_av(
    weights: Float[ArrayLike, "*batch_and_tokens heads slots"],
    value: Float[ArrayLike, "*batch_and_tokens kv_heads value_dim"],
    kernel_size: tuple[int, ...],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    wrap: bool | Sequence[bool] = False,
    sizes: Int[ArrayLike, "*batch axes"] | None = None,
    token_mask: Bool[ArrayLike, "*batch_and_tokens"] | None = None,
    backend: BackendName | None = None,
) -> Float[Array, "*batch_and_tokens heads value_dim"]:
    """Sums each neighborhood's values by weights: the second half of `neighborhood_attention`.

    Args:
        weights: One for each slot, as `neighborhood_qk` lays them out. Whatever a slot with no key,
            or a hidden one, holds is ignored, and its gradient is 0.
        value: The values. Head `h` of the weights uses value head `h // (heads // kv_heads)`.
        kernel_size: One size for each of one to three token axes.
        stride: How many neighbouring queries share a window. Like `dilation`, `is_causal` and
            `wrap`, one value or one for each axis.
        dilation: The step between values.
        is_causal: Ends the window at the query.
        wrap: Makes an axis periodic.
        sizes: Each example's own extent along each axis. Windows shift at that edge, and the tokens
            beyond it are padding.
        token_mask: True for real tokens. The others enter no sum, and their own sums are 0.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `[*batch, *tokens, heads, value_dim]` on the weights' grid, in `value`'s dtype.

    Examples:
        >>> weights, v = jnp.ones((8, 14, 14, 2, 49)), jnp.ones((8, 14, 14, 2, 32))
        >>> jax_attn.neighborhood_av(weights, v, kernel_size=(7, 7)).shape
        (8, 14, 14, 2, 32)
    """
    pattern = NeighborhoodPattern.of(kernel_size, stride, dilation, is_causal, wrap)
    half = products.check_av(weights, value, len(pattern.kernel_size), token_mask, backend)
    rules = Preconditions(len(half.batch))
    out = products.run_in_neighborhood(products.in_neighborhood(half, pattern, rules, sizes))
    return rules.guard(out, is_portable=backend == "xla", joins_graphs=True)
