"""Errors in values, which under `jit` only the running program can find.

A program holds a *verdict* for each example: the number of the first rule that it breaks, or 0, and
the values that the message shows. A handler raises on any that is not 0 (`common/preconditions.h`).
Where none can run, the example's results and their gradients become NaN.
"""

import functools
import re
import traceback
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_attn._core.sharding import stack, varying_axes
from jax_attn._dispatch import selection

Tree = TypeVar("Tree")

MOST_VALUES = 3
_INT32 = np.iinfo(np.int32)


class Preconditions:
    """The rules of one call, on examples that have `batch_rank` leading axes."""

    def __init__(self, batch_rank: int) -> None:
        self.batch_rank = batch_rank
        self._messages: list[str] = []
        self._verdicts: Array | None = None

    def require(self, holds: Any, message: str, *values: Any) -> None:
        """Raises now if it can. `message` shows `values`, integers as {} and floats as {:g}.

        They are shaped like `holds`, and an example shows its largest among those that fail.
        """
        axes = tuple(range(self.batch_rank, np.ndim(holds)))
        if not isinstance(holds, jax.core.Tracer):
            fails = ~np.asarray(holds)
            if fails.any():
                first = tuple(np.argwhere(fails.any(axes))[0])
                shown = (np.asarray(x)[first][fails[first]].max().item() for x in values)
                raise ValueError(message.format(*shown))
            return
        self._messages.append(message)
        words = [
            jnp.where(holds, _INT32.min, _word(x)).max(axes, initial=_INT32.min) for x in values
        ]
        rule = jnp.where(holds.all(axes), np.int32(0), np.int32(len(self._messages)))
        verdicts = stack([rule, *words, *[rule] * (MOST_VALUES - len(words))], -1)
        if self._verdicts is not None:
            verdicts = jnp.where(self._verdicts[..., :1] != 0, self._verdicts, verdicts)
        self._verdicts = verdicts

    def guard(
        self, results: Tree, *, is_portable: bool, joins_graphs: bool = False, values: Any = None
    ) -> Tree:
        """Makes `results`, which start with the batch axes, wait for one check of all the rules.

        An export that `is_portable` needs no handler, and a call that `joins_graphs` must not wait
        for a GPU. Those get NaN, unless one of `values`, by default the results, has no NaN.
        """
        if self._verdicts is None:
            return results
        values = jax.tree.leaves(results if values is None else values)
        has_nan = all(jnp.issubdtype(x.dtype, jnp.inexact) for x in values)
        axes = () if joins_graphs else _axes_that_stop_together(self._verdicts)
        verdicts = check.bind(
            jax.lax.all_gather(self._verdicts, axes) if axes else self._verdicts,
            messages=tuple(self._messages),
            has_nan=has_nan,
            is_portable=is_portable,
            joins_graphs=joins_graphs,
        )
        verdicts = verdicts[jax.lax.axis_index(axes)] if axes else verdicts
        return jax.tree.map(functools.partial(_spoil, verdicts[..., 0] != 0), results)


def _axes_that_stop_together(verdicts: Array) -> tuple[Any, ...]:
    """Within `shard_map`, a device that raised alone would leave the others waiting for it.

    So they exchange their verdicts, except in a branch or loop that some of them may not enter.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual:
        return ()
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module == "jax._src.shard_map":
            break
        if module.startswith("jax.") and frame.f_code.co_name in ("cond", "switch", "while_loop"):
            return ()
    is_typed = jax.config.values["check_vma"]
    return tuple(axis for axis in manual if not is_typed or axis in varying_axes(verdicts))


def _word(x: Any) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jax.lax.bitcast_convert_type(jax.lax.stop_gradient(jnp.float32(x)), jnp.int32)
    limits = jnp.iinfo(x.dtype)
    return jnp.clip(x, max(limits.min, _INT32.min), min(limits.max, _INT32.max)).astype(jnp.int32)


def _spoil(is_broken: Array, x: Array) -> Array:
    is_broken = jnp.expand_dims(is_broken, range(is_broken.ndim, x.ndim))
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x * jnp.where(is_broken, jnp.nan, 1.0).astype(x.dtype)  # a product spoils gradients
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _spoil(is_broken, jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return jnp.where(is_broken, jnp.zeros((), x.dtype), x)  # never seen, since the check raises


def _enforce(verdicts: Any, *, messages: Sequence[str], **how: bool) -> Any:
    for rule, *words in np.asarray(verdicts).reshape(-1, 1 + MOST_VALUES):
        if rule != 0:
            fields = re.findall(r"{(:g)?}", message := messages[rule - 1])
            values = (w.view(np.float32) if g else w for w, g in zip(words, fields, strict=False))
            raise ValueError(message.format(*values))
    return verdicts


def _lower(
    platform: str | None,
    context: mlir.LoweringRuleContext,
    verdicts: Any,
    *,
    messages: Sequence[str],
    has_nan: bool,
    is_portable: bool,
    joins_graphs: bool,
) -> Any:
    native = next((b for b in selection.natives(platform) if platform and b.module), None)
    exports = context.module_context.lowering_parameters.for_export
    needs_nan = not platform or (exports and (is_portable or not native))
    if has_nan and (needs_nan or (joins_graphs and platform == "cuda")):
        return [verdicts]
    if native:
        # XLA cannot split this call, so every device sees all verdicts, and they stop together.
        lowering = jax.ffi.ffi_lowering(native.target("preconditions"))
        version = native.module.version
        return lowering(context, verdicts, messages="\n".join(messages), version=version)

    def on_host(verdicts: Array) -> Array:
        enforce = functools.partial(_enforce, messages=messages)
        return jax.pure_callback(enforce, jax.ShapeDtypeStruct(verdicts.shape, jnp.int32), verdicts)

    return mlir.lower_fun(on_host, multiple_results=False)(context, verdicts)


def _batch(operands: Sequence[Array], axes: Sequence[int], **params: Any) -> tuple[Array, int]:
    return check.bind(jnp.moveaxis(operands[0], axes[0], 0), **params), 0


check = Primitive("check_preconditions")
check.def_impl(_enforce)
check.def_abstract_eval(lambda verdicts, **params: verdicts)
batching.primitive_batchers[check] = _batch
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(check, functools.partial(_lower, _platform), platform=_platform)
