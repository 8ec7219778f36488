"""Write code for one example, and run it on a batch of different sizes."""

from jax_attn._masked.batch import MaskedBatch
from jax_attn._masked.lift import batched
from jax_attn._masked.packing import Packed, pack, unpack

__all__ = ["MaskedBatch", "Packed", "batched", "pack", "unpack"]
