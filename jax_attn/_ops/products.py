"""The checks of a half of an attention, and its way to the kernel."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._core import checks
from jax_attn._core.checks import UNBOUNDED, Shape
from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.sharding import repeat_heads, use_explicit_mesh, with_auto_axes
from jax_attn._dispatch import selection
from jax_attn._dispatch.calls import STATIC
from jax_attn._dispatch.differentiation import make_call, run_product
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._kernels import AV, QK
from jax_attn._kernels.local.operands import Anchor
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._kernels.products.bias import bias_by_slot
from jax_attn._kernels.products.operands import AvInputs, ProductData, ProductSpec, QkInputs
from jax_attn._ops import finer
from jax_attn._ops.attention import check_token_mask
from jax_attn._ops.grid import Grid
from jax_attn._ops.margins import Shards
from jax_attn._ops.neighborhood import check_periods, check_sizes, place_axis
from jax_attn._ops.patterns import NeighborhoodPattern, Window, WindowPattern
from jax_attn._ops.sequences import check_segment_ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Half:
    """The checked arguments of one half, still in the caller's shapes. Only `qk` has a `fill`."""

    by_query: Array  # the queries or the weights
    by_key: Array  # the keys or the values
    token_mask: Array | None
    token_axes: int = dataclasses.field(metadata=STATIC)
    backend: str | None = dataclasses.field(metadata=STATIC)
    scale: float = dataclasses.field(default=1.0, metadata=STATIC)
    fill: float | None = dataclasses.field(default=None, metadata=STATIC)
    pattern: Any = dataclasses.field(default=None, metadata=STATIC)
    segment_ids: Array | None = None
    sizes: Array | None = None
    relative_bias: Array | None = None

    replace = dataclasses.replace

    @property
    def batch(self) -> Shape:
        return self.by_query.shape[: -2 - self.token_axes]

    @property
    def queries(self) -> Shape:
        return self.by_query.shape[-2 - self.token_axes : -2]

    @property
    def keys(self) -> Shape:
        return self.by_key.shape[-2 - self.token_axes : -2]

    @property
    def heads(self) -> int:
        return self.by_query.shape[-2]


def _check_arrays(
    arrays: dict[str, Array], token_axes: int, token_mask: Any, backend: str | None
) -> Half:
    selection.check_name(backend)
    (first, by_query), (second, by_key) = arrays.items()
    shapes, rank = f"{first} {by_query.shape} and {second} {by_key.shape}", token_axes + 2
    if not rank <= by_query.ndim == by_key.ndim or by_query.shape[:-rank] != by_key.shape[:-rank]:
        raise ValueError(
            f"{first} and {second} must each start with [*batch, *tokens, heads], with the same "
            f"batch and {token_axes} token {'axis' if token_axes == 1 else 'axes'}, and have one "
            f"more axis; got {shapes}."
        )
    if 0 in (by_query.shape[-2], *by_key.shape[-2:]):
        raise ValueError(f"heads and head_dim must be at least 1, got {shapes}.")
    if by_query.shape[-2] % by_key.shape[-2] != 0:
        raise ValueError(
            f"the heads of {first} must be a multiple of those of {second}, got {shapes}. "
            "Heads come after tokens."
        )
    tokens = (*by_query.shape[-rank:-2], *by_key.shape[-rank:-2])
    if any(isinstance(size, int) and size >= UNBOUNDED for size in tokens):
        raise ValueError(f"each token axis must be shorter than {UNBOUNDED}, got {shapes}.")
    return Half(
        by_query, by_key, check_token_mask(token_mask, by_key.shape[:-2]), token_axes, backend
    )


def check_qk(
    query: ArrayLike,
    key: ArrayLike,
    token_axes: int,
    token_mask: Any = None,
    scale: float | None = None,
    fill: float = -math.inf,
    backend: str | None = None,
) -> Half:
    query = checks.floats("query", query)
    key = checks.floats_like("key", key, query)
    half = _check_arrays({"query": query, "key": key}, token_axes, token_mask, backend)
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(
            f"query and key must have the same head_dim, got {query.shape} and {key.shape}."
        )
    scoring = Scoring(scale).checked(query.shape[-1])
    return half.replace(scale=scoring.scale, fill=checks.any_float("fill", fill))


def check_av(
    weights: ArrayLike,
    value: ArrayLike,
    token_axes: int,
    token_mask: Any = None,
    backend: str | None = None,
) -> Half:
    weights, value = checks.floats("weights", weights), checks.floats("value", value)
    arrays = {"weights": weights.astype(sum_dtype(value.dtype)), "value": value}
    return _check_arrays(arrays, token_axes, token_mask, backend)


def _check_slots(half: Half, spans: Sequence[int], formula: str) -> None:
    slots = math.prod(spans)
    if slots >= UNBOUNDED:
        raise ValueError(f"a window must have fewer than {UNBOUNDED} slots, got {slots}.")
    if half.fill is None and half.by_query.shape[-1] != slots:
        raise ValueError(
            f"weights must be [*batch, *tokens, heads, slots], with {formula} = {slots} slots, got "
            f"{half.by_query.shape}."
        )


def in_window(
    half: Half, window: Window, dilation: int | Sequence[int] = 1, segment_ids: Any = None
) -> Half:
    pattern = WindowPattern.of(half.heads, window, dilation)
    if pattern.left is None or pattern.right is None:
        raise ValueError(
            f"window must have both bounds, since each of its keys has a slot; got {window!r}. "
            "For a causal window, pass (left, 0)."
        )
    if half.queries != half.keys and half.queries[0] > half.keys[0]:
        raise ValueError(
            f"there must not be more queries than keys, got {half.queries[0]} and {half.keys[0]}."
        )
    _check_slots(half, [pattern.left + pattern.right + 1], "left + right + 1")
    ids = check_segment_ids(segment_ids, (*half.batch, *half.keys))
    return half.replace(pattern=pattern, segment_ids=ids)


def in_neighborhood(
    half: Half,
    pattern: NeighborhoodPattern,
    rules: Preconditions,
    sizes: Any = None,
    relative_bias: Any = None,
) -> Half:
    """Returns the checked call, and adds to `rules`. Pass the result to `rules.guard`."""
    finer.ratios(half.queries, half.keys)
    check_periods(pattern, half.keys)
    _check_slots(half, pattern.kernel_size, "prod(kernel_size)")
    if relative_bias is not None:
        relative_bias = pattern.check_bias(
            checks.floats("relative_bias", relative_bias), half.heads
        )
    sizes = check_sizes(sizes, half.batch, half.keys, pattern.wrap, rules)
    return half.replace(pattern=pattern, sizes=sizes, relative_bias=relative_bias)


def _multiply(family: str, half: Half, anchors: Sequence[Anchor]) -> Array:
    grid = Grid(len(half.batch), half.queries, half.keys)
    geometry, dilations = grid.geometry(half.pattern, half.heads)
    spec = ProductSpec(geometry.axes, geometry.dilations, half.scale, half.fill or 0.0)
    by_query, by_key = grid.widen(half.by_query), grid.widen(half.by_key)
    data = ProductData(
        grid.anchors(anchors), grid.widen(half.token_mask), grid.widen(half.segment_ids), dilations
    )
    kernel = AV if half.fill is None else QK
    inputs = AvInputs(by_key, by_query) if half.fill is None else QkInputs(by_query, by_key)
    call = make_call(kernel, inputs, data, spec, f"{family}_{kernel.name}", half.backend)
    return grid.narrow(run_product(call))


@jax.jit
def run_in_window(half: Half) -> Array:
    return _multiply("windowed", half, [Anchor.whole(*half.queries, *half.keys)])


def _with_bias(scores: Array, table: Array, half: Half, anchors: Sequence[Anchor]) -> Array:
    """Adds the bias outside the kernel, which so stays bilinear."""
    # A product of ones tells which slots hold a key. Without masks, all examples share that.
    is_shared = half.token_mask is None and half.sizes is None
    batch = (1,) * len(half.batch) if is_shared else half.batch
    ones = [jnp.ones((*batch, *n, 1, 1), half.by_key.dtype) for n in (half.queries, half.keys)]
    counting = half.replace(by_query=ones[0], by_key=ones[1], scale=1.0, fill=0.0)
    holds_key = _multiply("neighborhood", counting, anchors) != 0

    def add(scores: Array, holds_key: Array, table: Array, anchors: Sequence[Anchor]) -> Array:
        dilations = [min(d, UNBOUNDED) for d in half.pattern.dilation]
        bias = bias_by_slot(table, half.pattern.axes(), dilations, anchors, half.queries)
        bias = jnp.expand_dims(bias, range(scores.ndim - bias.ndim))
        return jnp.where(holds_key, scores + bias, half.fill or 0.0)

    table = repeat_heads(table.astype(scores.dtype), -table.ndim, half.heads)
    with use_explicit_mesh(scores):
        return with_auto_axes(add, like=scores)(scores, holds_key, table, anchors)


@jax.jit
def run_in_neighborhood(half: Half) -> Array:
    rank, ratios, anchors = len(half.batch), finer.ratios(half.queries, half.keys), []
    half = half.replace(by_query=finer.fold(half.by_query, ratios, rank))
    for axis, length in enumerate(half.keys):
        anchor, margin = place_axis(half.pattern, axis, length, half.sizes, Shards())
        anchors.append(anchor)
        half = half.replace(
            by_key=Shards().attach(margin, half.by_key, rank + axis),
            token_mask=Shards().attach(margin, half.token_mask, rank + axis),
        )
    result = _multiply("neighborhood", half, anchors)
    if half.relative_bias is not None:
        result = _with_bias(result, half.relative_bias, half, anchors)
    return finer.unfold(result, ratios, rank)
