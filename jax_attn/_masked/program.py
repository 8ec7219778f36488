"""A function of one example, traced with symbolic sizes and run on a padded batch."""

import collections
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

import jax_attn._masked.rules  # noqa: F401
from jax_attn._backends import sharding
from jax_attn._masked.batch import MaskedBatch
from jax_attn._masked.interpreter import evaluate
from jax_attn._masked.sizes import Sizes, ragged_axes

Batch = MaskedBatch | Array


def _partitions(items: Sequence[int]) -> Iterator[dict[int, int]]:
    """Every way to group them, as each one's first fellow."""
    if not items:
        yield {}
        return
    for earlier in _partitions(items[:-1]):
        for leader in (items[-1], *sorted(set(earlier.values()))):
            yield earlier | {items[-1]: leader}


def size_sharings(batches: Sequence[Batch]) -> list[dict[int, int]]:
    """Whose sizes each ragged argument may be taken to have, from the fewest assumptions on."""
    ragged = {i: len(x.ragged_axes) for i, x in enumerate(batches) if isinstance(x, MaskedBatch)}
    if len(ragged) > 4:  # each attempt is a trace
        firsts = {i: min(j for j in ragged if ragged[j] == ragged[i]) for i in ragged}
        return [{i: i for i in ragged}, firsts]
    ways = (w for w in _partitions(list(ragged)) if all(ragged[i] == ragged[w[i]] for i in w))
    return sorted(ways, key=lambda way: -len(set(way.values())))


def _symbols(batches: Sequence[Any], index: int) -> list[str]:
    return [f"batch{index}_axis{axis}" for axis in batches[index].ragged_axes]


def _padded_sizes(batches: Sequence[Any], sharing: dict[int, int], first: int) -> dict[str, int]:
    """By symbol. `first` is where an example's axes start in each one's data."""
    return {
        name: batches[i].data.shape[first + axis]
        for i in sorted(set(sharing.values()))
        for name, axis in zip(_symbols(batches, i), batches[i].ragged_axes, strict=True)
    }


def example_types(batches: Sequence[Batch], sharing: dict[int, int]) -> list[ShapeDtypeStruct]:
    # With these bounds, `table[: x.shape[0]]` has the length of `x` if the table is long enough.
    bounds = [f"{name} <= {max(n, 1)}" for name, n in _padded_sizes(batches, sharing, 1).items()]
    scope, types = jax.export.SymbolicScope(bounds), []
    for i, batch in enumerate(batches):
        data = batch.data if isinstance(batch, MaskedBatch) else batch
        shape: list[Any] = list(data.shape[1:])
        if isinstance(batch, MaskedBatch):
            for axis, name in zip(batch.ragged_axes, _symbols(batches, sharing[i]), strict=True):
                (shape[axis],) = jax.export.symbolic_shape(name, scope=scope)
        types.append(ShapeDtypeStruct(shape, data.dtype, weak_type=jax.typeof(data).weak_type))
    return types


def _unmistakable(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min or jnp.iinfo(dtype).max
    return jnp.nan if jnp.issubdtype(dtype, jnp.inexact) else False


class Program(NamedTuple):
    """`jaxpr` maps an example's arrays and some counts to its results and, maybe, new counts."""

    jaxpr: Any
    sharing: dict[int, int]
    advances_counts: bool

    def _sizes(self, example: Sequence[Any]) -> tuple[Sizes, dict[str, Array]]:
        """Also gives whether the arguments that share their symbols do have the same sizes."""
        symbols: dict[str, Array] = {}
        agree = {}
        for i, leader in self.sharing.items():
            if i == leader:
                symbols.update(zip(_symbols(example, i), example[i].sizes, strict=True))
            else:
                message = f"batch{leader} and batch{i} must have the same sizes"
                agree[message] = (example[i].sizes == example[leader].sizes).all()
        padded = tuple(_padded_sizes(example, self.sharing, 0).items())
        return Sizes(symbols, padded, sharding.varying_axes(example), {}, {}), agree

    def _run_example(self, consts: Any, example: Sequence[Any], counts: Any) -> tuple[Any, Any]:
        sizes, checks = self._sizes(example)
        operands = [
            sizes.fill(sizes.fit(x.data, aval.shape), aval.shape) if i in self.sharing else x
            for i, (x, aval) in enumerate(
                zip([*example, *counts], self.jaxpr.in_avals, strict=True)
            )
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
            own = jnp.stack([sizes.true(shape[axis]) for axis in axes]).astype(jnp.int32)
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
        results, checks, ends = _compile_once(self._run, self.jaxpr.consts, batches, counts)
        for message, holds in checks.items():
            if not isinstance(holds, jax.core.Tracer) and not np.all(holds):
                index = int(np.argmin(np.asarray(holds)))
                sizes = {
                    name: int(size)
                    for i, batch in enumerate(batches)
                    if isinstance(batch, MaskedBatch)
                    for name, size in zip(_symbols(batches, i), batch.sizes[index], strict=True)
                }
                raise ValueError(f"batched: {message}, but example {index} has {sizes}.")
        return results, ends


_compiled: collections.OrderedDict[Any, Any] = collections.OrderedDict()
_MOST_COMPILED = 64


def _compile_once(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a new function, on the executable of any earlier one that lowered to the same text.

    `jit` alone knows functions by identity, and would miss a change to what they close over.
    """
    jitted = jax.jit(lambda *arguments: function(*arguments), keep_unused=True)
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
