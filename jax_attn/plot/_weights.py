"""The attention weights of a few queries, from the fused kernels, which never store any.

An output is linear in the values, and its gradient with respect to them is its query's weights. So
each chosen query gets one element of made-up values, and one backward pass gives them all.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._layers.masked import data_of
from jax_attn._layers.neighborhood import NeighborhoodAttention
from jax_attn._layers.windowed import WindowedAttention

Layer = WindowedAttention | NeighborhoodAttention


def check_queries(queries: Any, grid: Shape) -> np.ndarray:
    """As `[count, axes]`. Negative positions count from the end."""
    places = np.asarray(checks.integers("queries", queries))
    places = places[:, None] if places.ndim == 1 and len(grid) == 1 else places
    if places.ndim != 2 or places.shape[1] != len(grid):
        raise ValueError(
            f"queries must be a list of positions in {grid}, such as {[(0,) * len(grid)]}; got "
            f"{queries!r:.60}."
        )
    if (outside := ((places < -np.array(grid)) | (places >= grid)).any(-1)).any():
        raise ValueError(f"queries must lie within {grid}, got {places[outside][0].tolist()}.")
    return places % grid


def weights_of(
    attend: Callable[[Array], Array], like: Array, heads: int, queries: np.ndarray
) -> Array:
    """`attend` maps values, shaped `like` but for the last axis, to the output of `heads`."""
    *tokens, kv_heads, _ = like.shape
    (count, axes), group = queries.shape, heads // kv_heads
    out, pull_back = jax.vjp(attend, jnp.zeros((*tokens, kv_heads, group * count), like.dtype))
    head, query = np.ogrid[:heads, :count]
    chosen = (..., *queries.T[:, None], head, head % group * count + query)
    (weights,) = pull_back(jnp.zeros_like(out).at[chosen].set(1))
    weights = weights.reshape(*tokens, heads, count).astype(jnp.float32)
    return jnp.moveaxis(weights, (-1, -2), (-2 - axes, -1 - axes))


class _Reached(Exception):
    """Carries a layer's arguments out of the model, whose rest then need not run."""


def _call_of(model: nnx.Module, layer: Layer, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    """A copy of `layer` with dropout off, and the arguments with which `model` first calls it."""
    if not any(module is layer for _, module in nnx.iter_modules(model)):
        raise ValueError("layer must be one of model's own modules.")
    model, layer = nnx.clone((model, layer))
    model.eval()
    kind = type(layer)

    def stop(self: Layer, x: Any, **options: Any) -> None:
        raise _Reached(x, options)

    layer.__class__ = type(kind.__name__, (kind,), {"__call__": stop})
    try:
        model(*args, **kwargs)
    except _Reached as reached:
        layer.__class__ = kind
        return layer, reached.args[0], reached.args[1]
    raise ValueError("model does not call layer.")


def attention_weights(
    model: nnx.Module, *args: Any, queries: Any, layer: Layer | None = None, **kwargs: Any
) -> Array:
    """Where some queries look within `model(*args, **kwargs)`, in memory linear in the tokens.

    Dropout is off, and the model is left as it is. It must call the layer outside any `jit` or
    `scan` of its own.

    Args:
        model: A `WindowedAttention` or `NeighborhoodAttention`, or a module that holds some.
        queries: Positions among the layer's tokens: integers in a sequence, or tuples on a grid.
        layer: Which of the model's layers, unless the model is one itself.

    Returns:
        `[*batch, len(queries), heads, *tokens]`. Each sums to 1, less what goes to `context`, or to
        the zeros with which NAT pads a small map.
    """
    chosen = model if layer is None else layer
    if not isinstance(chosen, Layer):
        raise TypeError(
            "layer must be a WindowedAttention or a NeighborhoodAttention within the model, got "
            f"{type(chosen).__name__}."
        )
    probe, x, options = _call_of(model, chosen, *args, **kwargs)
    options |= {"deterministic": True}
    if options.get("decode", getattr(probe, "decode", False)):
        raise ValueError("attention_weights needs the whole sequence, and so decode=False.")

    axes, tokens = 1, jnp.asarray(data_of(x))
    if isinstance(probe, NeighborhoodAttention):
        axes, tokens = len(probe.kernel_size), jnp.moveaxis(tokens, probe._feature_axis(), -1)
    like = jax.eval_shape(probe.value.__call__, tokens)
    places = check_queries(queries, tokens.shape[-1 - axes : -1])
    return weights_of(
        lambda values: _before_projection(probe, x, options, values), like, probe.num_heads, places
    )


def _before_projection(layer: Layer, x: Any, options: dict[str, Any], values: Array) -> Array:
    """The heads' outputs, with `values` in place of the tokens' own."""
    outputs, unused = [], [values]

    def value(x: Array) -> Array:
        # The tokens come first, which NAT's layers may have padded, and then any context.
        zeros = jnp.zeros((*x.shape[:-1], *values.shape[-2:]), values.dtype)
        return zeros.at[*map(slice, values.shape)].set(unused.pop()) if unused else zeros

    def out(heads: Array) -> Array:
        outputs.append(heads)
        return heads[..., 0]

    layer = nnx.clone(layer)
    for name, stand_in in {"value": value, "global_value": lambda _: values, "out": out}.items():
        setattr(layer, name, stand_in)
    layer(x, **options)
    return outputs[0]
