"""Checks what a tokenizer gives, and looks up its embeddings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._core.counting import count_so_far
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._ops.sequences import require_few_global

_AXES = "input_ids.shape"


class Tokens(NamedTuple):
    ids: Array  # padding has the pad token's
    is_real: Array | None
    is_global: Array | None
    segment_ids: Array | None = None

    def first(self) -> Array:
        """True for the first real token of each example, or of each segment."""
        is_real = jnp.ones_like(self.ids, bool) if self.is_real is None else self.is_real
        return is_real & (count_so_far(is_real, self.segment_ids) == 1)

    def require_few_global(self, rules: Preconditions, most: int | None) -> None:
        if most is not None and self.is_global is not None:
            is_global = self.is_global if self.is_real is None else self.is_global & self.is_real
            require_few_global(rules, is_global.sum(-1, jnp.int32), most)


def check_ids(name: str, value: Any, shape: Shape | None = None) -> Any:
    """Checks integer ids. With a `shape`, it broadcasts leading axes that are missing or 1."""
    ids = checks.integers(name, value)
    if shape is None:
        if ids.ndim == 0:
            raise ValueError(f"{name} must be [*batch, length], got a scalar.")
        return ids
    if ids.shape in (shape[-1:], (*[1] * len(shape[:-1]), shape[-1])) and ids.shape != shape:
        ids = (jnp if isinstance(ids, jax.core.Tracer) else np).broadcast_to(ids, shape)
    return checks.shaped(name, ids, shape, _AXES)


def indices(
    rules: Preconditions, name: str, ids: Any, count: int, is_real: Any, padding: int
) -> Array:
    """Checks that `ids` index a table of `count` rows, and gives padding the id `padding`."""
    wide = checks.widened(ids)
    is_valid = (wide >= 0) & (wide < count)
    holds = is_valid if is_real is None else is_valid | ~is_real
    rules.require(holds, f"{name} must be 0 to {count - 1}, got {{}}.", wide)
    # Ids that devices split must stay split.
    xp: Any = jnp if any(isinstance(x, Array) for x in (ids, is_real)) else np
    is_used = is_valid if is_real is None else is_valid & is_real
    return jnp.asarray(xp.where(is_used, ids.astype(np.int32), padding), jnp.int32)


def check_flags(rules: Preconditions, name: str, value: Any, shape: Shape) -> Any:
    if value is None:
        return None
    axes = f"decoder_{_AXES}" if name.startswith("decoder_") else _AXES
    flags = checks.shaped(name, checks.as_array(name, value), shape, axes)
    if flags.dtype == bool:
        return flags
    field = "{:g}" if jnp.issubdtype(flags.dtype, jnp.floating) else "{}"
    rule = f"{name} must hold 0 and 1, got {field}. Global tokens are global_attention_mask's 1s."
    rules.require((flags == 0) | (flags == 1), rule, flags)
    return flags != 0


def check_length(rules: Preconditions, ids: Any, most: int, rule: str) -> None:
    """Requires at most `most` tokens. The message `rule` shows the length as {}."""
    length = ids.shape[-1]
    if not isinstance(length, int):  # within `batched`, or in an export
        length = jnp.full(ids.shape[:-1], jnp.asarray(length))
    rules.require(length <= most, rule, length)


def look_up(table: nnx.Embed, indices: Array, untrained: int | None = None) -> Array:
    """Embeds `indices`. The row `untrained` gets no gradient, as with PyTorch's `padding_idx`."""
    # On Explicit mesh axes, JAX must be told that the vectors are split as the indices are.
    sharding = jax.typeof(indices).sharding
    x = table(indices, out_sharding=sharding if any(sharding.spec) else None)
    if untrained is None:
        return x
    return jnp.where((indices != untrained)[..., None], x, jax.lax.stop_gradient(x))
