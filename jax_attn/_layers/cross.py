"""Attention of one sequence to all of another, as an encoder-decoder has it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_attn._core.linear import linear_product
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._layers.watching import run_watched
from jax_attn._ops import slicing
from jax_attn._ops.across_devices import attend_to_all
from jax_attn._ops.attention import Attention, Extras, SequenceOperands, check_attention
from jax_attn._ops.dot_product import run_from_start
from jax_attn._ops.margins import Shards
from jax_attn._ops.patterns import WindowPattern
from jax_attn._ops.sequences import SequenceOptions
from jax_attn._ops.windowed import Windowed


class Memory(NamedTuple):
    """The other sequence's keys and values, projected once for any number of calls."""

    key: Array
    value: Array
    is_real: Array | None


class CrossAttention(nnx.Module):
    def __init__(
        self, num_heads: int, features: int, dropout_rate: float, backend: Any, **options: Any
    ) -> None:
        heads = (num_heads, features // num_heads)
        self.query, self.key, self.value = (
            nnx.LinearGeneral(features, heads, **options) for _ in range(3)
        )
        self.out = nnx.LinearGeneral(
            heads, features, axis=(-2, -1), dot_general=linear_product, **options
        )
        self.dropout_rate, self.deterministic, self.backend = dropout_rate, False, backend
        self.rngs = nnx.data(options["rngs"].dropout.fork() if dropout_rate else None)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Sets the layer's mode. `nnx.view` calls this method.

        Args:
            deterministic: True turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def remember(self, x: Array, is_real: Array | None) -> Memory:
        return Memory(self.key(x), self.value(x), is_real)

    def __call__(self, x: Array, *, memory: Memory) -> Array:
        rng = None if self.deterministic or self.rngs is None else self.rngs()
        scoring = Scoring(dropout_rate=0.0 if rng is None else self.dropout_rate)
        qkv = self.query(x), memory.key, memory.value
        attention = check_attention(qkv, 1, Extras(dropout_rng=rng), scoring, self.backend)
        mask = None if memory.is_real is None else jnp.expand_dims(memory.is_real, (-3, -2))
        sequence = SequenceOptions(mask=mask).checked(attention)
        call = Windowed(attention, sequence, WindowPattern.of(attention.heads, None))
        return self.out(run_watched(self, call, _attend, attention.queries))


@jax.jit
def _attend(call: Windowed) -> Any:
    """Keys that an Explicit axis splits stay where they are, and the queries go to them."""
    attention, mask, batch_rank = call.attention, call.sequence.mask, len(call.attention.batch)
    if not (split := slicing.token_axes(None, batch_rank, attention.key)):
        return run_from_start(call)

    def run(by_token: Any, shared: Attention, shards: Shards) -> tuple[None, Array]:
        key, value, is_real = by_token
        own, (queries,) = shared.replace(key=key, value=value), attention.queries
        hiding = SequenceOperands(mask=None if mask is None else jnp.expand_dims(is_real, (-3, -2)))
        homes = jnp.expand_dims(jnp.arange(queries, dtype=jnp.int32), range(batch_rank))
        return None, attend_to_all("dot_product_attention", own, hiding, shards, homes)[0]

    by_token = attention.key, attention.value, None if mask is None else mask[..., 0, 0, :]
    shared = attention.parted()[1].replace(query=attention.query)
    return slicing.in_slices(run, split, by_token, shared, (attention.query,) * 2, batch_rank)[1]
