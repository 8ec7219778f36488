"""The `"xla"` back end: tiled pure JAX in linear memory, with derivatives of every order."""

from jax_attn._backends.xla.local import local_attention
from jax_attn._backends.xla.loops import can_tile
from jax_attn._backends.xla.self_referential import self_referential_attention

__all__ = ["can_tile", "local_attention", "self_referential_attention"]
