"""One softmax from attentions to disjoint sets of keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_attn._core import checks
from jax_attn._core.dtypes import sum_dtype


def merge_attentions(
    outs: Sequence[Float[ArrayLike, "*rows value_dim"]], lses: Sequence[Float[ArrayLike, "*rows"]]
) -> tuple[Array, Array]:
    """The attention of the same queries to all the keys of several calls.

    Gradients are right if the log-sum-exps have theirs, as those from `return_lse=True` do.

    Args:
        outs: Each call's output.
        lses: Each call's log-sum-exp.

    Returns:
        `(out, lse)`, which are 0 and -inf for a query that saw nothing in any call.

    Examples:
        >>> out, lse = jax_attn.merge_attentions([[1.0], [3.0]], [0.0, 0.0])
        >>> out.tolist()
        [2.0]
    """
    if not all(isinstance(x, tuple | list) for x in (outs, lses)):
        raise TypeError(
            f"outs and lses must be lists of arrays, got {type(outs).__name__} and "
            f"{type(lses).__name__}."
        )
    if not len(outs) == len(lses) > 0:
        raise ValueError(
            f"outs and lses must be equally long, and not empty; got {len(outs)} and {len(lses)}."
        )
    first, parts = checks.floats("outs[0]", outs[0]), []
    if first.ndim == 0:
        raise ValueError("outs[0] must be [*rows, value_dim], got a scalar.")
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        out = checks.floats_like(f"outs[{i}]", out, first, "outs[0]")
        out = checks.shaped(f"outs[{i}]", out, first.shape, "outs[0].shape")
        lse = checks.floats(f"lses[{i}]", lse)
        parts.append(
            (out, checks.shaped(f"lses[{i}]", lse, first.shape[:-1], "outs[0].shape[:-1]"))
        )
    return _merge(parts)


@jax.jit
def _merge(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    dtype = parts[0][0].dtype
    outs, lses = zip(*jax.tree.map(lambda x: x.astype(sum_dtype(dtype)), parts), strict=True)
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    sees = largest != -jnp.inf
    weights = [jnp.exp(lse - jnp.where(sees, largest, 0)) for lse in lses]
    total = jnp.where(sees, sum(weights), 1)
    # What a call gives where it saw nothing may be anything, if it is not one of ours.
    out = sum(
        (weight / total)[..., None] * jnp.where((lse == -jnp.inf)[..., None], 0, out)
        for weight, out, lse in zip(weights, outs, lses, strict=True)
    )
    return jnp.asarray(out, dtype), jnp.where(sees, largest + jnp.log(total), -jnp.inf)
