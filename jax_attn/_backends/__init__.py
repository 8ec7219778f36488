"""The two kernels, on whichever back end serves the call."""

from jax_attn._backends.dispatch import local_attention, self_referential_attention
from jax_attn._backends.selection import Backend

__all__ = ["Backend", "local_attention", "self_referential_attention"]
