"""The encoder and the decoder."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_attn._core.counting import places, places_from_first
from jax_attn._core.sharding import split_like
from jax_attn._layers.cross import CrossAttention, Memory
from jax_attn.models._encoder_layer import Sizes
from jax_attn.models._led.config import LEDConfig
from jax_attn.models._parts import Parts
from jax_attn.models._remat import run_block
from jax_attn.models._tokens import look_up


class DecoderLayer(nnx.Module):
    def __init__(self, sizes: Sizes, parts: Parts) -> None:
        self.attention = sizes.attention(parts, window=None, is_causal=True)
        self.attention_norm = parts.norm(sizes.width)
        self.cross_attention = CrossAttention(
            sizes.heads, sizes.width, sizes.attention_dropout, **parts.attention_options
        )
        self.cross_attention_norm = parts.norm(sizes.width)
        self.dropout = parts.dropout(sizes.dropout)
        self.mlp = sizes.mlp(parts)
        self.mlp_norm = parts.norm(sizes.width)

    def __call__(self, x: Array, is_real: Array | None, document: Array, mask: Any) -> Array:
        attended = self.attention(x, token_mask=is_real, decode=False)
        return self._finish(x, attended, self.cross_attention.remember(document, mask))

    def step(self, x: Array, memory: Memory) -> Array:
        """Decodes each beam's next tokens, `x`, which is `[batch, beams, count, width]`.

        Each beam has its own cache. All attend to the document in one call, which reads it once.
        """
        attended = jax.lax.collapse(self.attention(x, decode=True), 1, 3)
        return self._finish(jax.lax.collapse(x, 1, 3), attended, memory).reshape(x.shape)

    def _finish(self, x: Array, attended: Array, memory: Memory) -> Array:
        x = self.attention_norm(x + self.dropout(attended))
        x = self.cross_attention_norm(x + self.dropout(self.cross_attention(x, memory=memory)))
        return self.mlp_norm(x + self.mlp(x))


class Stack(nnx.Module):
    def __init__(
        self,
        config: LEDConfig,
        layers: Sequence[nnx.Module],
        length: int,
        layerdrop: float,
        parts: Parts,
    ) -> None:
        self.position = parts.embedding(length, config.d_model)
        self.norm = parts.norm(config.d_model)
        self.dropout = parts.dropout(config.dropout)
        self.layerdrop = parts.dropout(layerdrop)
        self.layers: Any = nnx.List(layers)

    def embed(self, words: Array, positions: Array) -> Array:
        vectors = look_up(self.position, positions)
        vectors = jnp.expand_dims(vectors, range(words.ndim - vectors.ndim))
        return self.dropout(self.norm(words + vectors))

    def __call__(self, remat: bool, words: Array, is_real: Array | None, *args: Any) -> Array:
        """Runs the layers, which get `args`. Positions count from the first real token."""
        at = places(words[..., 0]) if is_real is None else places_from_first(is_real, None)
        x = self.embed(words, split_like(at, words, words.ndim - 1))
        for layer in self.layers:
            out = run_block(remat, layer, x, *args)
            x = jnp.where(self.layerdrop(jnp.ones(())) > 0, out, x) if self.layerdrop.rate else out
        return x
