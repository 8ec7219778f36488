"""Windowed, neighborhood and self-referential attention for JAX."""

from jax_attn import linen, masked, models, plot, reference
from jax_attn._dispatch.differentiation import forward_mode
from jax_attn._layers.adapters import merge_adapters, with_adapters
from jax_attn._layers.neighborhood import NeighborhoodAttention
from jax_attn._layers.self_referential import SelfReferentialAttention
from jax_attn._layers.state import SelfReferentialState
from jax_attn._layers.windowed import WindowedAttention
from jax_attn._ops.cache import Cache
from jax_attn._ops.dot_product import dot_product_attention
from jax_attn._ops.export import export_checks
from jax_attn._ops.flax_attention import attention_fn
from jax_attn._ops.halves import neighborhood_av, neighborhood_qk, windowed_av, windowed_qk
from jax_attn._ops.merging import merge_attentions
from jax_attn._ops.neighborhood import neighborhood_attention
from jax_attn._ops.rotary import rotary
from jax_attn._ops.self_referential import self_referential_attention
from jax_attn._ops.windowed import windowed_attention
from jax_attn.masked import MaskedBatch, Packed, batched, pack, unpack
from jax_attn.models._adapter_files import load_adapters, save_adapters
from jax_attn.models._torch_weights import load_torch_weights, to_torch_weights

__version__ = "0.3.0"

__all__ = [
    "Cache",
    "MaskedBatch",
    "NeighborhoodAttention",
    "Packed",
    "SelfReferentialAttention",
    "SelfReferentialState",
    "WindowedAttention",
    "attention_fn",
    "batched",
    "dot_product_attention",
    "export_checks",
    "forward_mode",
    "linen",
    "load_adapters",
    "load_torch_weights",
    "masked",
    "merge_adapters",
    "merge_attentions",
    "models",
    "neighborhood_attention",
    "neighborhood_av",
    "neighborhood_qk",
    "pack",
    "plot",
    "reference",
    "rotary",
    "save_adapters",
    "self_referential_attention",
    "to_torch_weights",
    "unpack",
    "windowed_attention",
    "windowed_av",
    "windowed_qk",
    "with_adapters",
]
