"""The layer that Longformer and LED's encoder share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_attn._core.sharding import split_over
from jax_attn._layers.windowed import WindowedAttention
from jax_attn.models._parts import Mlp, Parts
from jax_attn.models._tokens import Tokens


class Sizes(NamedTuple):
    width: int
    heads: int
    hidden: int
    activation: str
    dropout: float
    attention_dropout: float
    hidden_dropout: float = 0.0

    def attention(self, parts: Parts, **pattern: Any) -> WindowedAttention:
        options: Any = {"dropout_rate": self.attention_dropout, "deterministic": False}
        return WindowedAttention(
            self.heads, self.width, **pattern, **options, **parts.attention_options
        )

    def mlp(self, parts: Parts) -> Mlp:
        return Mlp(
            self.width, self.hidden, self.activation, self.dropout, parts, self.hidden_dropout
        )


class EncoderLayer(nnx.Module):
    def __init__(self, sizes: Sizes, window: int, dilation: tuple[int, ...], parts: Parts) -> None:
        self.attention = sizes.attention(
            parts, window=window, dilation=dilation, global_projections=True
        )
        self.dropout = parts.dropout(sizes.dropout)
        self.attention_norm = parts.norm(sizes.width)
        self.mlp = sizes.mlp(parts)
        self.mlp_norm = parts.norm(sizes.width)

    def __call__(self, x: Array, tokens: Tokens, max_global_tokens: int | None = None) -> Array:
        is_real = tokens.is_real
        options: Any = {} if tokens.segment_ids is None else {"segment_ids": tokens.segment_ids}
        # The model has checked the bound, which a layer needs only where its tokens are split.
        is_split = split_over(x, -2) or getattr(self.attention, "axis_name", None) is not None
        if is_split and max_global_tokens is not None:
            options["max_global_tokens"] = max_global_tokens
        attended = self.attention(x, token_mask=is_real, global_mask=tokens.is_global, **options)
        if is_real is not None:  # transformers zeroes padding ahead of the output's projection
            bias: Any = self.attention.out.bias
            bias = jax.lax.broadcast_to_rank(bias[...].astype(attended.dtype), attended.ndim)
            attended = jnp.where(is_real[..., None], attended, bias)
        x = self.attention_norm(x + self.dropout(attended))
        return self.mlp_norm(x + self.mlp(x))
