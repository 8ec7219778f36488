"""Where the pickled configs of format version 1 look for their classes."""

from jax_attn.models import LongformerConfig, NATConfig

__all__ = ["LongformerConfig", "NATConfig"]
