"""A function of one example, traced with symbolic sizes and run on a padded batch."""

import collections
import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn._masked.rules  # noqa: F401
from jax_attn._backends import sharding
from jax_attn._masked.batch import MaskedBatch
from jax_attn._masked.interpreter import evaluate
from jax_attn._masked.sizes import Sizes, ragged_axes
from jax_attn._masked.symbols import Batch, Sharing


def _unmistakable(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min or jnp.iinfo(dtype).max
    return jnp.nan if jnp.issubdtype(dtype, jnp.inexact) else False


class Program(NamedTuple):
    """`jaxpr` maps an example's arrays and some counts to its results and, maybe, new counts."""

    jaxpr: Any
    sharing: Sharing
    scope: Any  # of the symbols
    advances_counts: bool

    def _sizes(self, example: Sequence[Any]) -> tuple[Sizes, dict[str, Array]]:
        """Also gives whether the axes that share a symbol do have the same size."""
        leaders = sorted(set(self.sharing.values()))
        symbols = {axis.name: axis.size(example) for axis in leaders}
        padded = tuple((axis.name, axis.padded) for axis in leaders)
        agree = {
            f"{leader.name} and {axis.name} must be equal": axis.size(example)
            == symbols[leader.name]
            for axis, leader in self.sharing.items()
            if axis != leader
        }
        return Sizes(symbols, padded, self.scope, sharding.varying_axes(example), {}, {}), agree

    def _run_example(self, consts: Any, example: Sequence[Any], counts: Any) -> tuple[Any, Any]:
        sizes, checks = self._sizes(example)
        operands = [
            sizes.fill(sizes.fit(x.data, t.shape), t.shape) if isinstance(x, MaskedBatch) else x
            for x, t in zip([*example, *counts], self.jaxpr.in_avals, strict=True)
        ]
        outputs = evaluate(self.jaxpr, sizes, operands, consts)
        checks |= {message: holds(sizes) for message, holds in list(sizes.requirements.items())}
        is_sound = functools.reduce(operator.and_, checks.values(), True)

        def finish(x: Any, shape: Sequence[Any]) -> Batch:
            x, axes = jnp.asarray(x), ragged_axes(shape)
            if not jnp.issubdtype(x.dtype, jax.dtypes.extended):
                x = jnp.where(is_sound, x, np.asarray(_unmistakable(x.dtype), x.dtype))
            if not axes:
                return x
            own = sharding.stack([sizes.true(shape[axis]) for axis in axes], 0).astype(jnp.int32)
            return MaskedBatch.tree_unflatten(tuple(axes), (sizes.fill(x, shape), own))

        return list(map(finish, outputs, [aval.shape for aval in self.jaxpr.out_avals])), checks

    def _run(self, consts: Any, batches: Sequence[Batch], counts: Sequence[Array]) -> Any:
        if not self.advances_counts:
            return *jax.vmap(self._run_example, (None, 0, None))(consts, batches, counts), None
        # As in a loop, each example takes up the random streams where the last one left them.
        # XLA removes all of this first pass but the counting.
        trial, _ = jax.vmap(self._run_example, (None, 0, None))(consts, batches, counts)
        used = [new - old for new, old in zip(trial[-len(counts) :], counts, strict=True)]
        starts = [old + n.cumsum(0, n.dtype) - n for old, n in zip(counts, used, strict=True)]
        outputs, checks = jax.vmap(self._run_example, (None, 0, 0))(consts, batches, starts)
        ends = [old + n.sum(0, n.dtype) for old, n in zip(counts, used, strict=True)]
        return outputs[: -len(counts)], checks, ends

    def __call__(self, batches: Sequence[Batch], counts: Sequence[Array]) -> tuple[Any, Any]:
        """The results, and the new counts or None."""

        def run(consts: Any, batches: Sequence[Batch], counts: Sequence[Array]) -> Any:
            with sharding.use_explicit_mesh(batches):
                return self._run(consts, sharding.split_alike(batches), counts)

        results, checks, ends = _compile_once(run, self.jaxpr.consts, batches, counts)
        for message, holds in checks.items():
            if not isinstance(holds, jax.core.Tracer) and not np.asarray(holds).all():
                index = int(np.argmin(np.asarray(holds)))
                sizes = {axis.name: int(axis.size(batches)[index]) for axis in self.sharing}
                raise ValueError(f"batched: {message}, but example {index} has {sizes}.")
        return results, ends


_compiled: collections.OrderedDict[Any, Any] = collections.OrderedDict()
_MOST_COMPILED = 64


def _compile_once(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a new function, on the executable of any earlier one that lowered to the same text.

    `jit` alone knows functions by identity, and would miss a change to what they close over.
    """
    jitted = jax.jit(function, keep_unused=True)
    leaves = jax.tree.leaves(arguments)
    if jax.config.values["jax_disable_jit"] or any(isinstance(x, jax.core.Tracer) for x in leaves):
        return jitted(*arguments)
    lowered = jitted.lower(*arguments)
    text = lowered.as_text()
    if "callback" in text:  # the text does not say which function is called back
        return jitted(*arguments)
    places = tuple(getattr(x, "sharding", None) for x in leaves)
    key = hashlib.sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree, places
    _compiled[key] = compiled = _compiled.pop(key, None) or lowered.compile()
    if len(_compiled) > _MOST_COMPILED:
        _compiled.popitem(last=False)
    return compiled(*arguments)
