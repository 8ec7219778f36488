"""Neighborhood attention, as in NATTEN."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_attn._backends import Backend, selection
from jax_attn._backends.operands import AXES, UNBOUNDED, Axis
from jax_attn._ops import checks
from jax_attn._ops.attention import STATIC, Attention, check_attention, run_local_attention


def neighborhood_attention(
    query: Float[ArrayLike, "*batch_and_tokens heads head_dim"],
    key: Float[ArrayLike, "*batch_and_tokens kv_heads head_dim"],
    value: Float[ArrayLike, "*batch_and_tokens kv_heads value_dim"],
    kernel_size: tuple[int, ...],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    sizes: Int[ArrayLike, "*batch axes"] | None = None,
    token_mask: Bool[ArrayLike, "*batch_and_tokens"] | None = None,
    relative_bias: Float[ArrayLike, "heads *table"] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    additional_keys: Float[ArrayLike, "*batch m kv_heads head_dim"] | None = None,
    additional_values: Float[ArrayLike, "*batch m kv_heads value_dim"] | None = None,
    additional_mask: Bool[ArrayLike, "*batch m"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Attention to the nearest tokens of a sequence, an image or a video.

    Each query sees a box of `kernel_size` keys around it, which shifts inwards at an edge instead
    of shrinking, as in NATTEN (Hassani, Walton, Li, Li and Shi, 2023). Here a kernel may also be
    larger than its axis, and each example of a padded batch may have its own edges.

        kernel_size=(3,)   with is_causal   kernel_size=(2,), stride=2
        1 1 1 0 0 0        1 0 0 0 0 0      1 1 0 0 0 0
        1 1 1 0 0 0        1 1 0 0 0 0      1 1 0 0 0 0
        0 1 1 1 0 0        1 1 1 0 0 0      0 0 1 1 0 0
        0 0 1 1 1 0        0 1 1 1 0 0      0 0 1 1 0 0
        0 0 0 1 1 1        0 0 1 1 1 0      0 0 0 0 1 1
        0 0 0 1 1 1        0 0 0 1 1 1      0 0 0 0 1 1

    A score is `scale * q @ k`, then soft-capped, then plus the bias.

    Args:
        query: `[*batch, *tokens, heads, head_dim]`.
        key: On the same grid. Query head `h` uses head `h // (heads // kv_heads)`.
        value: May have a `head_dim` of its own.
        kernel_size: One size for each of one to three token axes. Always a tuple, since its length
            tells token axes from batch axes.
        stride: How many neighbouring queries share a window, up to the kernel's size. Like
            `dilation` and `is_causal`, one value or one for each axis.
        dilation: The step between keys.
        is_causal: Ends the window at the query.
        sizes: Each example's own extent along each axis, clamped to the padded one. Windows shift
            at that edge, and the tokens beyond it are padding.
        token_mask: True for real tokens. Nobody sees the others, whatever they hold, and their
            outputs and gradients are 0. It moves no window.
        relative_bias: `[heads, 2 * k0 - 1, 2 * k1 - 1, ...]`. Along each axis, query `i` and key
            `j` take entry `(j - i) // dilation + k - 1`.
        scale: `head_dim ** -0.5` by default.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        additional_keys: Seen by every real query, in the same softmax, with no bias.
        additional_values: Their values.
        additional_mask: True for the real ones among them.
        dropout_rate: The share of probabilities to drop.
        dropout_rng: The key for dropout. Every back end drops the same entries.
        return_lse: Also return each query's log-sum-exp, `[*batch, *tokens, heads]`.
        backend: None chooses by device. A named one runs or raises.

    Returns:
        `[*batch, *tokens, heads, value_dim]` in `query`'s dtype, or `(out, lse)`.
    """
    selection.check_name(backend)
    call = check_neighborhood(
        query,
        key,
        value,
        kernel_size,
        stride=stride,
        dilation=dilation,
        is_causal=is_causal,
        sizes=sizes,
        token_mask=token_mask,
        relative_bias=relative_bias,
        scale=scale,
        softcap=softcap,
        additional_keys=additional_keys,
        additional_values=additional_values,
        additional_mask=additional_mask,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        return_lse=return_lse,
    )
    return _neighborhood_attention(call, backend)


@dataclasses.dataclass(frozen=True)
class NeighborhoodPattern:
    """One entry for each token axis."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[bool, ...]

    def bias_shape(self, heads: int) -> tuple[int, ...]:
        return heads, *(2 * size - 1 for size in self.kernel_size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Neighborhood:
    """Checked arguments."""

    attention: Attention
    sizes: Array | None
    pattern: NeighborhoodPattern = dataclasses.field(metadata=STATIC)


def check_pattern(
    kernel_size: Any, stride: Any, dilation: Any, is_causal: Any
) -> NeighborhoodPattern:
    if not checks.is_sequence(kernel_size):
        raise TypeError(
            f"kernel_size must be a tuple with one size for each token axis, got {kernel_size!r}. "
            "For example, write (7,) for a sequence and (7, 7) for an image."
        )
    axes = len(kernel_size)
    if not 1 <= axes <= AXES:
        raise ValueError(f"kernel_size must have 1 to {AXES} entries, got {kernel_size!r}.")
    pattern = NeighborhoodPattern(
        tuple(checks.positive("kernel_size", size) for size in kernel_size),
        checks.one_or_each("stride", stride, axes, "token axis", checks.positive),
        checks.one_or_each("dilation", dilation, axes, "token axis", checks.positive),
        checks.one_or_each("is_causal", is_causal, axes, "token axis", checks.flag),
    )
    if any(s > k for s, k in zip(pattern.stride, pattern.kernel_size, strict=True)):
        raise ValueError(
            f"stride must not exceed kernel_size on any axis, got stride={stride!r} and "
            f"kernel_size={kernel_size!r}."
        )
    return pattern


def check_sizes(sizes: Any, batch: checks.Shape, tokens: checks.Shape) -> Array | None:
    if sizes is None:
        return None
    sizes = checks.positions("sizes", sizes)
    checks.shaped("sizes", sizes, (*batch, len(tokens)), "[*batch, token axes]")
    return sizes.clip(0, jnp.broadcast_to(jnp.asarray(tokens, jnp.int32), sizes.shape))


def check_neighborhood(
    query: Any,
    key: Any,
    value: Any,
    kernel_size: Any,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    is_causal: Any = False,
    sizes: Any = None,
    **common: Any,
) -> Neighborhood:
    pattern = check_pattern(kernel_size, stride, dilation, is_causal)
    call = check_attention(query, key, value, len(pattern.kernel_size), **common)
    if call.queries != call.keys:
        raise ValueError(
            f"query and key must lie on the same grid, got query {call.query.shape} and key "
            f"{call.key.shape}. Pass keys from elsewhere as additional_keys."
        )
    if call.relative_bias is not None:
        layout = "[heads, *(2 * kernel_size - 1)]"
        checks.shaped("relative_bias", call.relative_bias, pattern.bias_shape(call.heads), layout)
    return Neighborhood(call, check_sizes(sizes, call.batch, call.keys), pattern)


def _axis(kernel_size: int, stride: int, is_causal: bool) -> Axis:
    size = min(kernel_size, UNBOUNDED)
    return Axis(
        before=size // 2,
        after=(size - 1) // 2,
        stride=min(stride, UNBOUNDED),
        bias_center=size - 1,
        shifts=True,
        causal=is_causal,
    )


@functools.partial(jax.jit, static_argnames="backend")
def _neighborhood_attention(call: Neighborhood, backend: str | None) -> Array | tuple[Array, Array]:
    pattern = call.pattern
    axes = list(map(_axis, pattern.kernel_size, pattern.stride, pattern.is_causal))
    dilations = [pattern.dilation] * call.attention.heads
    return run_local_attention(call.attention, axes, dilations, backend, extent=call.sizes)
