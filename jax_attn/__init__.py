"""Windowed, neighborhood and self-referential attention for JAX."""

from jax_attn import reference
from jax_attn._ops.neighborhood import neighborhood_attention
from jax_attn._ops.self_referential import self_referential_attention
from jax_attn._ops.windowed import windowed_attention
