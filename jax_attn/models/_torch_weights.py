"""Loading a PyTorch module's state dict into its counterpart."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from jax_attn._layers.neighborhood import NeighborhoodAttention
from jax_attn._layers.windowed import WindowedAttention
from jax_attn.models._checkpoints import state_dicts, weights
from jax_attn.models._srwm.model import SRWMBlock
from jax_attn.models._srwm.weights import block_slots


def _natten_slots(layer: Any) -> Iterator[weights.Slot]:
    yield from weights.fused_linear("qkv", [getattr(layer, name) for name in weights.QKV])
    yield from weights.linear("proj", layer.out)
    yield from weights.same("rpb", layer.relative_bias)
    yield from _other_slots(layer, {*weights.QKV, "out", "relative_bias"})


def _decoder_slots(layer: Any) -> Iterator[weights.Slot]:
    names = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
    for ours, theirs in names.items():
        yield from weights.linear(theirs, getattr(layer, ours))
    yield from _other_slots(layer, set(names))


def _other_slots(layer: Any, done: set[str]) -> Iterator[weights.Slot]:
    """These keep our names. A `qk_transform` is the user's own, and so is left to them."""
    for name, member in vars(layer).items():
        if isinstance(member, nnx.Param) and name not in done:
            yield from weights.same(name, member)
        elif isinstance(member, nnx.LinearGeneral) and name not in done:
            yield from weights.linear(name, member)


def load_torch_weights(
    module: WindowedAttention | NeighborhoodAttention | SRWMBlock, state_dict: Mapping[str, Any]
) -> None:
    """Fills `module` in place. If anything does not fit, it raises and changes nothing.

    Args:
        module: A `WindowedAttention`, for transformers' `q_proj`, `k_proj`, `v_proj` and `o_proj`;
            a `NeighborhoodAttention`, for NATTEN's `qkv`, `proj` and `rpb`; or an `SRWMBlock`, for
            modern-srwm's `SRWMlayer`. An attention's other parameters, such as `sinks`, go by
            their names here. Those of its `qk_transform` stay as they are.
        state_dict: Tensors or arrays by name, of any floating-point type. Torch is not needed.
            They may be as a training script saves them, with a wrapper's prefix such as `module.`.
    """
    if isinstance(module, WindowedAttention):
        slots = _decoder_slots(module)
    elif isinstance(module, NeighborhoodAttention):
        slots = _natten_slots(module)
    elif isinstance(module, SRWMBlock):
        slots = block_slots(module)
    else:
        raise TypeError(
            "module must be a WindowedAttention, a NeighborhoodAttention or an SRWMBlock, got "
            f"{type(module).__name__}. Longformer and NAT have from_pretrained."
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
