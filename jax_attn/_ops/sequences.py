"""The arguments that only attention on a sequence takes, and their checks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._core import checks
from jax_attn._core.checks import UNBOUNDED
from jax_attn._core.sharding import stack
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._ops.attention import Attention, SequenceOperands
from jax_attn._ops.masks import by_pair, check_masks

KeyRange = tuple[ArrayLike | None, ArrayLike | None]
BlockSize = int | tuple[int, int]


class SequenceOptions(NamedTuple):
    """The arguments that only attention on a sequence takes, not yet checked."""

    segment_ids: ArrayLike | None = None
    key_range: KeyRange | None = None
    mask: ArrayLike | None = None
    bias: ArrayLike | None = None
    global_mask: ArrayLike | None = None
    global_qkv: tuple[ArrayLike, ArrayLike, ArrayLike] | None = None
    query_offset: ArrayLike | None = None
    block_mask: ArrayLike | None = None
    block_size: BlockSize | None = None
    max_global_tokens: int | None = None

    @property
    def given_by_pair(self) -> list[str]:
        """Names the given arrays that have an axis of queries and one of keys."""
        arrays = {"mask": self.mask, "block_mask": self.block_mask, "bias": self.bias}
        return [name for name, x in arrays.items() if x is not None]

    def checked(self, call: Attention) -> SequenceOperands:
        """Checks and returns every array but `query_offset`, which becomes an anchor."""
        if self.global_qkv is not None and self.global_mask is None:
            raise ValueError("global_qkv needs global_mask, to say which queries use it.")
        tokens = (*call.batch, *call.keys)
        remedy = "Pass `mask != 0` for 0/1 flags, or `mask == 2` for Longformer's 0/1/2."
        return SequenceOperands(
            check_segment_ids(self.segment_ids, tokens),
            checks.mask("global_mask", self.global_mask, tokens, "[*batch, keys]", remedy),
            None if self.global_qkv is None else _check_global_qkv(self.global_qkv, call),
            check_key_range(self.key_range, call),
            *check_masks(self.mask, self.block_mask, self.block_size, call),
            None if self.bias is None else by_pair("bias", checks.floats("bias", self.bias), call),
        )


def check_key_range(key_range: Any, call: Attention) -> Array | None:
    """Checks `key_range`, and returns it as `[*batch, queries, 2]`. A batch axis may be 1."""
    if key_range is None:
        return None
    if not isinstance(key_range, tuple) or len(key_range) != 2:
        raise TypeError(
            "key_range must be a tuple (start, stop), each an array of integers or None; got "
            f"{key_range!r:.60}."
        )
    if all(end is None for end in key_range):
        return None
    ends = []
    for i, (end, default) in enumerate(zip(key_range, (0, UNBOUNDED), strict=True)):
        name, rows = f"key_range[{i}]", (*call.batch, *call.queries)
        end = checks.positions(name, default if end is None else end)
        end = checks.broadcastable(name, end, rows, "[*batch, queries]")
        ends.append(jnp.broadcast_to(end, (*end.shape[:-1], *call.queries)))
    return stack(ends, -1)


def check_segment_ids(segment_ids: Any, shape: checks.Shape) -> Array | None:
    if segment_ids is None:
        return None
    ids = checks.shaped(
        "segment_ids", checks.integers("segment_ids", segment_ids), shape, "[*batch, keys]"
    )
    if ids.dtype.itemsize <= 4:
        return jnp.asarray(ids.astype(np.int32))
    if jax.dtypes.canonicalize_dtype(ids.dtype) != ids.dtype:
        # JAX would cut these to 32 bits, which could make two ids equal. Their ranks cannot be.
        return jnp.asarray(np.searchsorted(np.sort(ids.ravel()), ids), jnp.int32)
    return jnp.asarray(ids)


def _check_global_qkv(global_qkv: Any, call: Attention) -> tuple[Array, ...]:
    if not isinstance(global_qkv, tuple | list) or len(global_qkv) != 3:
        raise TypeError(
            f"global_qkv must be a tuple of query, key and value, got {global_qkv!r:.60}."
        )
    checked = []
    for i, role in enumerate(("query", "key", "value")):
        name, like = f"global_qkv[{i}]", getattr(call, role)
        array = checks.floats_like(name, global_qkv[i], like)
        checked.append(checks.shaped(name, array, like.shape, f"{role}.shape"))
    return tuple(checked)


def check_query_offset(query_offset: Any, call: Attention, rules: Preconditions) -> Array:
    offset = checks.integers("query_offset", query_offset)
    if offset.shape not in ((), call.batch):
        raise ValueError(
            f"query_offset must be a scalar or have shape [*batch] = {call.batch}, "
            f"got {offset.shape}."
        )
    latest, wide = call.keys[0] - call.queries[0], checks.widened(offset)
    if not isinstance(latest, int):  # within `batched`, or in an export
        latest, wide = jnp.asarray(latest, jnp.int32), checks.positions("query_offset", offset)
    rule = "query_offset must be from 0 to keys - queries = {}, got {}."
    xp: Any = np if isinstance(wide, np.ndarray) else jnp
    wide = xp.broadcast_to(wide, call.batch)
    rules.require((wide >= 0) & (wide <= latest), rule, xp.broadcast_to(latest, call.batch), wide)
    return checks.positions("query_offset", offset)


def check_most_global(most: Any) -> int | None:
    return None if most is None else min(checks.positive("max_global_tokens", most), UNBOUNDED)


def require_few_global(rules: Preconditions, count: Any, most: int) -> None:
    rule = f"an example has {{}} global tokens, and max_global_tokens is {most}."
    rules.require(count <= most, rule, count)
