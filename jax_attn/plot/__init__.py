"""Pictures of attention. Drawing needs matplotlib, and `attention_weights` does not."""

from jax_attn.plot._drawing import image, pattern, text
from jax_attn.plot._weights import attention_weights

__all__ = ["attention_weights", "image", "pattern", "text"]
