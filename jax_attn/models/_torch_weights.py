"""Loading a PyTorch module's state dict into its counterpart."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from jax_attn._layers.neighborhood import NeighborhoodAttention
from jax_attn.models._checkpoints import state_dicts, weights
from jax_attn.models._srwm.model import SRWMBlock
from jax_attn.models._srwm.weights import block_slots


def _natten_slots(layer: Any) -> Iterator[weights.Slot]:
    yield from weights.fused_linear("qkv", [getattr(layer, name) for name in weights.QKV])
    yield from weights.linear("proj", layer.out)
    yield from weights.same("rpb", layer.relative_bias)


def load_torch_weights(
    module: NeighborhoodAttention | SRWMBlock, state_dict: Mapping[str, Any]
) -> None:
    """Fills `module` in place. If anything does not fit, it raises and changes nothing.

    Args:
        module: A `NeighborhoodAttention`, for NATTEN's `qkv`, `proj` and `rpb`, or an `SRWMBlock`,
            for the weights of modern-srwm's `SRWMlayer`.
        state_dict: Tensors or arrays by name, of any floating-point type. Torch is not needed.
            They may be as a training script saves them, with a wrapper's prefix such as `module.`.
    """
    if isinstance(module, NeighborhoodAttention):
        slots = _natten_slots(module)
    elif isinstance(module, SRWMBlock):
        slots = block_slots(module)
    else:
        raise TypeError(
            f"module must be a NeighborhoodAttention or an SRWMBlock, got {type(module).__name__}. "
            "Longformer and NAT have from_pretrained."
        )
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must map names to tensors, got {type(state_dict).__name__}. Pass "
            "module.state_dict(), or safetensors.numpy.load_file(path)."
        )
    tensors, unused = state_dicts.unwrap(state_dict)
    weights.fill(slots, tensors, "state_dict", type(module).__name__)
    if unused:
        warnings.warn(f"These weights are left unused: {', '.join(unused)}.", stacklevel=2)
