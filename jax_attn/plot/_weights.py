"""The attention weights of a few queries, from the fused kernels, which never store any.

An output is linear in the values, and its gradient with respect to them is its query's weights. So
each chosen query gets one element of made-up values, and one backward pass gives them all.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._layers.global_tokens import WithGlobalTokens
from jax_attn._ops.neighborhood import Neighborhood
from jax_attn._ops.windowed import Windowed
from jax_attn.plot._calls import at_layer


def check_queries(queries: Any, grid: Shape, name: str = "queries") -> np.ndarray:
    """Checks positions, and returns them as `[count, axes]`. Negative ones count from the end."""
    places = np.asarray(checks.integers(name, queries))
    places = places[:, None] if places.ndim == 1 and len(grid) == 1 else places
    if places.ndim != 2 or places.shape[1] != len(grid):
        raise ValueError(
            f"{name} must be a list of positions in {grid}, such as {[(0,) * len(grid)]}; got "
            f"{queries!r:.60}."
        )
    if (outside := ((places < -np.array(grid)) | (places >= grid)).any(-1)).any():
        raise ValueError(f"{name} must lie within {grid}, got {places[outside][0].tolist()}.")
    return places % grid


def weights_of(
    attend: Callable[..., Array],
    batch: Shape,
    key_sets: Sequence[Shape],
    heads: int,
    kv_heads: int,
    queries: np.ndarray,
) -> list[Array]:
    """Returns `[*batch, queries, heads, *keys]` for each key set. `attend` takes their values."""
    count, group = len(queries), heads // kv_heads
    values = [jnp.zeros((*batch, *keys, kv_heads, group * count), jnp.float32) for keys in key_sets]
    out, pull_back = jax.vjp(attend, *values)
    head, query = np.ogrid[:heads, :count]
    chosen = (..., *queries.T[:, None], head, head % group * count + query)
    return [
        jnp.moveaxis(x.reshape(*x.shape[:-2], heads, count), (-1, -2), (len(batch), len(batch) + 1))
        for x in pull_back(jnp.zeros_like(out).at[chosen].set(1))
    ]


def attention_weights(
    model: Any,
    *args: Any,
    queries: Any = None,
    global_queries: Any = None,
    layer: Any = None,
    return_context: bool = False,
    return_global: bool = False,
    **kwargs: Any,
) -> Any:
    """Returns the attention weights of a few queries in one layer of `model(*args, **kwargs)`.

    Memory is linear in the tokens. The layer's dropout is off, as is all of an NNX model's, and the
    model is unchanged. The model must call the layer outside any `jit` or `scan` of its own.

    Args:
        model: A `WindowedAttention` or `NeighborhoodAttention`, or a module that holds some. In
            Linen it is bound, or the first of `args` are its variables.
        queries: Positions among the layer's tokens: integers in a sequence, or tuples on a grid.
        global_queries: Indices among the layer's `global_tokens`, in place of `queries`.
        layer: Which of the model's layers, unless the model is one itself. In Linen, its path, such
            as `"block/attention"`. An LED's `cross_attention` gives weights on the document.
        return_context: Also return the weights on the layer's `context`.
        return_global: Also return the weights on the layer's `global_tokens`, last.

    Returns:
        `[*batch, len(queries), heads, *tokens]`, or a tuple of that and each
        `[*batch, len(queries), heads, m]` that is asked for. Together they sum to 1, less what goes
        to a sink, or to the zeros with which NAT pads a small map.
    """
    if (queries is None) == (global_queries is None):
        raise TypeError("attention_weights needs either queries or global_queries.")
    request = _Request(
        queries,
        global_queries,
        checks.flag("return_context", return_context),
        checks.flag("return_global", return_global),
    )
    return at_layer(functools.partial(_weights, request), model, layer, *args, **kwargs)


class _Request(NamedTuple):
    queries: Any
    global_queries: Any
    return_context: bool
    return_global: bool


def _with_values(call: Any, values: Mapping[str, Array]) -> Any:
    """Returns the call with other values for its `"own"`, `"context"` and `"global"` keys."""
    if isinstance(call, WithGlobalTokens):
        tokens = call.tokens._replace(value=values["global"])
        return dataclasses.replace(call, grid=_with_values(call.grid, values), tokens=tokens)
    additional = call.attention.additional._replace(values=values.get("context"))
    attention = call.attention.replace(value=values["own"], additional=additional)
    if isinstance(call, Windowed) and (theirs := call.sequence.global_qkv):
        sequence = call.sequence._replace(global_qkv=(*theirs[:2], values["own"]))
        return dataclasses.replace(call, attention=attention, sequence=sequence)
    return dataclasses.replace(call, attention=attention)


def _weights(
    request: _Request,
    call: Windowed | Neighborhood | WithGlobalTokens,
    run: Callable[..., Any],
    grid: Shape,
) -> Any:
    own = call.grid.attention if isinstance(call, WithGlobalTokens) else call.attention
    key_sets, from_global = {"own": own.keys}, request.queries is None
    if own.additional.keys is not None:
        key_sets["context"] = own.additional.keys.shape[-3:-2]
    elif request.return_context:
        raise ValueError("return_context needs a layer that is called with a context.")
    if isinstance(call, WithGlobalTokens):
        key_sets["global"] = call.tokens.key.shape[-3:-2]
    elif from_global or request.return_global:
        name = "global_queries" if from_global else "return_global"
        raise ValueError(f"{name} needs a layer that is called with global_tokens.")

    def attend(*made_up: Array) -> Array:
        values = {name: x.astype(own.key.dtype) for name, x in zip(key_sets, made_up, strict=True)}
        out = run(_with_values(call, values))
        return out[from_global] if "global" in key_sets else out

    if from_global:
        places = check_queries(request.global_queries, key_sets["global"], "global_queries")
    else:
        places = check_queries(request.queries, grid)
    found = weights_of(
        attend, own.batch, [*key_sets.values()], own.heads, own.key.shape[-2], places
    )
    weights = found[0] if grid == own.queries else found[0][..., *map(slice, grid)]  # NAT pads
    on_context = [found[1]] if request.return_context else []
    on_global = [found[-1]] if request.return_global else []
    return (weights, *on_context, *on_global) if on_context or on_global else weights
