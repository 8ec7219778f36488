"""Neighborhood attention, as in NATTEN."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_attn._core import checks
from jax_attn._core.checks import UNBOUNDED
from jax_attn._core.keywords import names_our_keywords
from jax_attn._core.sharding import Names, device_count, stack
from jax_attn._dispatch.calls import STATIC, BackendName
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._kernels.local.operands import Anchor
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._ops import finer, slicing
from jax_attn._ops.attention import Attention, Extras, Results, attend, check_attention
from jax_attn._ops.margins import Shards, check_shards
from jax_attn._ops.misuse import not_for_flax
from jax_attn._ops.patterns import Margin, NeighborhoodPattern
from jax_attn._ops.signatures import NeighborhoodKeywords

# A periodic axis is laid out three times over. Its queries are the middle copy, far from any edge.
_COPIES = 3


@overload
def neighborhood_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    kernel_size: tuple[int, ...],
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[NeighborhoodKeywords],
) -> Array: ...
@overload
def neighborhood_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    kernel_size: tuple[int, ...],
    *,
    return_lse: Literal[True],
    **options: Unpack[NeighborhoodKeywords],
) -> tuple[Array, Array]: ...
@not_for_flax
@names_our_keywords
def neighborhood_attention(
    query: Float[ArrayLike, "*batch_and_tokens heads head_dim"],
    key: Float[ArrayLike, "*batch_and_tokens kv_heads head_dim"],
    value: Float[ArrayLike, "*batch_and_tokens kv_heads value_dim"],
    kernel_size: tuple[int, ...],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    wrap: bool | Sequence[bool] = False,
    sizes: Int[ArrayLike, "*batch axes"] | None = None,
    token_mask: Bool[ArrayLike, "*batch_and_tokens"] | None = None,
    relative_bias: Float[ArrayLike, "heads *table"] | None = None,
    sinks: Float[ArrayLike, " heads"] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    additional_keys: Float[ArrayLike, "*batch m kv_heads head_dim"] | None = None,
    additional_values: Float[ArrayLike, "*batch m kv_heads value_dim"] | None = None,
    additional_mask: Bool[ArrayLike, "*batch m"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    return_lse: bool = False,
    axis_name: Hashable = None,
    backend: BackendName | None = None,
) -> Results:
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
        query: `[*batch, *tokens, heads, head_dim]`. Each token axis may be a whole multiple `r` of
            the keys'. Query `i` then takes the window, bias and padding of key `i // r`.
        key: The keys, whose grid `sizes` and `token_mask` describe. Query head `h` uses key head
            `h // (heads // kv_heads)`.
        value: The values, which may have a `head_dim` of their own.
        kernel_size: One size for each of one to three token axes. Always a tuple, since its length
            tells token axes from batch axes.
        stride: How many neighbouring queries share a window, up to the kernel's size. Like
            `dilation`, `is_causal` and `wrap`, one value or one for each axis.
        dilation: The step between keys.
        is_causal: Ends the window at the query.
        wrap: Makes an axis periodic, so that a window runs over one edge and in at the other. It
            needs `kernel_size * dilation` tokens, stride 1 and no causality on that axis.
        sizes: Each example's own extent along each axis, from 0 to the padded one. Windows shift at
            that edge, and the tokens beyond it are padding. A periodic axis has no padding, so its
            entry is its length. With `axis_name`, sizes are those of the whole grid.
        token_mask: True for real tokens. No query sees the other tokens, whatever they hold, and
            their outputs and gradients are 0. The mask moves no window.
        relative_bias: A table, `[heads, 2 * k0 - 1, 2 * k1 - 1, ...]`. Along each axis, query `i`
            and key `j` take entry `(j - i) // dilation + k - 1`.
        sinks: One more logit in each query's softmax, with no value. It is not scaled or capped.
        scale: The factor on each dot product, by default `head_dim ** -0.5`.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        additional_keys: Further keys that every real query sees, in the same softmax, with no bias.
        additional_values: The values of the additional keys.
        additional_mask: True for the additional keys that are real.
        dropout_rate: The share of probabilities to drop.
        dropout_rng: The key for dropout. Every back end drops the same entries.
        return_lse: Also return each query's log-sum-exp, `[*batch, *tokens, heads]`.
        axis_name: The mesh axis over which the first token axis is split, unless that is an
            Explicit one. Each device fetches only the keys that its windows need from the others.
            Within a `jax.shard_map` over the axis, each device passes its slice.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `[*batch, *tokens, heads, value_dim]` in `query`'s dtype, or `(out, lse)`.

    Examples:
        >>> q = k = v = jnp.ones((8, 14, 14, 2, 32))  # [batch, height, width, heads, head_dim]
        >>> jax_attn.neighborhood_attention(q, k, v, kernel_size=(7, 7)).shape
        (8, 14, 14, 2, 32)
    """
    additional = additional_keys, additional_values, additional_mask
    extras = Extras(token_mask, relative_bias, sinks, *additional, dropout_rng)
    scoring = Scoring(scale, softcap, dropout_rate)
    pattern = NeighborhoodPattern.of(kernel_size, stride, dilation, is_causal, wrap)
    qkv, axes = (query, key, value), len(pattern.kernel_size)
    attention = check_attention(qkv, axes, extras, scoring, backend, return_lse)
    rules = Preconditions(len(attention.batch))
    results = run_neighborhood(check_neighborhood(attention, pattern, sizes, axis_name, rules))
    return rules.guard(results, is_portable=backend == "xla", joins_graphs=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Neighborhood:
    """The checked arguments of one call of neighborhood attention."""

    attention: Attention
    sizes: Array | None
    pattern: NeighborhoodPattern = dataclasses.field(metadata=STATIC)
    shards: Shards = dataclasses.field(metadata=STATIC)
    # The mesh axes over which the arrays, which are whole, are to be sliced.
    split: Names = dataclasses.field(default=(), metadata=STATIC)


def whole_grid(tokens: checks.Shape, shards: Shards) -> checks.Shape:
    return shards.size * tokens[0], *tokens[1:]


def check_periods(pattern: NeighborhoodPattern, grid: checks.Shape) -> None:
    for axis, length in enumerate(grid):
        if not pattern.wrap[axis] or length == 0:
            continue
        least, most = pattern.kernel_size[axis] * pattern.dilation[axis], UNBOUNDED // _COPIES - 1
        if not isinstance(length, int) or not least <= length <= most:
            raise ValueError(
                f"wrap needs a fixed length from kernel_size * dilation = {least} to {most}, so "
                f"that a window meets no key twice; token axis {axis} has {length}."
            )


def check_sizes(
    sizes: Any, batch: checks.Shape, grid: checks.Shape, wrap: Sequence[bool], rules: Preconditions
) -> Array | None:
    """Checks `sizes`, and returns them clipped to the grid, to be safe even if a rule is broken."""
    if sizes is None:
        return None
    sizes = checks.integers("sizes", sizes)
    checks.shaped("sizes", sizes, (*batch, len(grid)), "[*batch, token axes]")
    # Within `batched`, or in an export, a length may be symbolic.
    is_fixed = all(isinstance(length, int) for length in grid)
    wide = checks.widened(sizes) if is_fixed else checks.positions("sizes", sizes)
    xp: Any = np if isinstance(wide, np.ndarray) else jnp
    clipped = []
    for axis, (length, wraps) in enumerate(zip(grid, wrap, strict=True)):
        own, most = wide[..., axis], length if is_fixed else jnp.asarray(length, jnp.int32)
        least = most if wraps else 0
        rule = (
            f"sizes must be the length of periodic axis {axis}, {{}}, got {{}}."
            if wraps
            else f"sizes must be from 0 to the padded {{}} along token axis {axis}, got {{}}."
        )
        rules.require((own >= least) & (own <= most), rule, xp.broadcast_to(most, batch), own)
        clipped.append(jnp.asarray(own.clip(least, most), jnp.int32))
    return stack(clipped, -1)


def check_neighborhood(
    call: Attention,
    pattern: NeighborhoodPattern,
    sizes: ArrayLike | None,
    axis_name: Hashable,
    rules: Preconditions,
) -> Neighborhood:
    """Returns the checked call, and adds to `rules`. Pass the outputs to `rules.guard`."""
    finer.ratios(call.queries, call.keys, " Pass keys from elsewhere as additional_keys.")
    if (table := call.by_head.relative_bias) is not None:
        pattern.check_bias(table, call.heads)
    shards = check_shards(axis_name, call.key, len(call.batch))
    grid = whole_grid(call.keys, shards)
    check_periods(pattern, grid)
    extents = check_sizes(sizes, call.batch, grid, pattern.wrap, rules)
    split = slicing.token_axes(axis_name, len(call.batch), call.query, call.key)
    if split and pattern.wrap[0] and grid[0] % device_count(split, call):
        split = ()  # padding would lie between the two ends, so XLA gathers
    return Neighborhood(call, extents, pattern, shards, split)


@jax.jit
def run_neighborhood(call: Neighborhood) -> Results:
    if call.split:
        return _in_slices(call)
    results = run_on_grid(dataclasses.replace(call, attention=finer.as_heads(call.attention)))
    return finer.as_tokens(results, call.attention)


def _in_slices(call: Neighborhood) -> Results:
    def run(by_token: Any, shared: Any, shards: Shards) -> tuple[Results, None]:
        own = Neighborhood(shared[0].replace(**by_token), shared[1], call.pattern, shards)
        return run_neighborhood(own), None

    attention = call.attention
    by_token, shared = attention.parted()
    like, batch_rank = (attention.query,) * 2, len(attention.batch)
    return slicing.in_slices(run, call.split, by_token, (shared, call.sizes), like, batch_rank)[0]


def place_axis(
    pattern: NeighborhoodPattern, axis: int, length: int, sizes: Array | None, shards: Shards
) -> tuple[Anchor, Margin]:
    """Returns where `length` queries lie along an axis, and the margin that their keys need."""
    origin, whole = shards.origin(length), shards.whole(length)
    if pattern.wrap[axis] and length > 0:
        margin = pattern.margin(axis, length, has_sizes=False)
        middle = whole + origin
        return Anchor(middle, middle - margin.before, _COPIES * whole, whole), margin
    margin = Margin()
    if shards.size > 1:
        has_sizes = sizes is not None or shards.padding > 0
        margin = shards.limit(pattern.margin(axis, length, has_sizes), length)
    extent = whole if sizes is None else sizes[..., axis]
    return Anchor(origin, origin - margin.before, extent), margin


def run_on_grid(call: Neighborhood, *first_anchor: Anchor) -> Any:
    """Attaches margins, and attends. With `first_anchor`, axis 0 may have extra keys."""
    attention, pattern, anchors = call.attention, call.pattern, [*first_anchor]
    for axis in range(len(anchors), attention.token_axes):
        shards = call.shards if axis == 0 else Shards()
        anchor, margin = place_axis(pattern, axis, attention.queries[axis], call.sizes, shards)
        anchors.append(anchor)
        attention = shards.attach_to_keys(margin, attention, axis)
    return attend("neighborhood_attention", attention, pattern, anchors)
