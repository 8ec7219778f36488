"""Converts between a PyTorch module's state dict and its counterpart here."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_attn._layers.adapters import adapters_of, merge_adapters
from jax_attn._layers.neighborhood import NeighborhoodAttention
from jax_attn._layers.self_referential import SelfReferentialAttention
from jax_attn._layers.windowed import WindowedAttention
from jax_attn.models._checkpoints import state_dicts, weights
from jax_attn.models._nat.model import NAT
from jax_attn.models._nat.weights import authors_slots
from jax_attn.models._srwm.model import SRWM, SRWMBlock
from jax_attn.models._srwm.weights import block_slots, layer_slots, model_slots

# The names of an attention's projections: the inputs', as one or as three, and then the output's.
_FUSED = ("qkv", "proj")
_SEPARATE = [("q_proj", "k_proj", "v_proj", out) for out in ("o_proj", "out_proj", "proj")]


def _known_names(layer: Any, tensors: Collection[str]) -> Sequence[str]:
    """Returns the names of which `tensors` has the most. On a tie they are the layer's default."""
    is_grid = isinstance(layer, NeighborhoodAttention)
    known = [_FUSED, *_SEPARATE] if is_grid else [*_SEPARATE, _FUSED]
    return max(known, key=lambda names: sum(f"{name}.weight" in tensors for name in names))


def _check_names(names: Any) -> Sequence[str]:
    are_strings = isinstance(names, tuple | list) and all(isinstance(n, str) for n in names)
    if not are_strings or len(names) not in (2, 4) or len({*names}) != len(names):
        raise ValueError(
            f"names must be two different names, such as {_FUSED}, or four, such as "
            f"{_SEPARATE[0]}; got {names!r:.80}."
        )
    return names


def _attention_slots(layer: Any, names: Sequence[str]) -> Iterator[weights.Slot]:
    inputs, done = [getattr(layer, name) for name in weights.QKV], {*weights.QKV, "out"}
    if len(names) == len(_FUSED):
        yield from weights.fused_linear(names[0], inputs)
    else:
        for name, projection in zip(names, inputs, strict=False):
            yield from weights.linear(name, projection)
    yield from weights.linear(names[-1], layer.out)
    if isinstance(layer, NeighborhoodAttention):
        yield from weights.same("rpb", layer.relative_bias)
        done.add("relative_bias")
    yield from _other_slots(layer, done)


def _other_slots(layer: Any, done: set[str]) -> Iterator[weights.Slot]:
    """Yields the remaining slots, under our names. A `qk_transform` is left to the user."""
    for name, member in vars(layer).items():
        if isinstance(member, nnx.Param) and name not in done:
            yield from weights.same(name, member)
        elif name.startswith(("global_", "context_")) and isinstance(member, nnx.Module):
            yield from weights.linear(name, member)


_ATTENTIONS = (WindowedAttention, NeighborhoodAttention)
_SLOTS: dict[type, Callable[[Any], Iterator[weights.Slot]]] = {
    SelfReferentialAttention: layer_slots,
    SRWMBlock: block_slots,
    SRWM: model_slots,
    NAT: authors_slots,
}


def _slots(module: nnx.Module, names: Any, tensors: Collection[str] = ()) -> list[weights.Slot]:
    if isinstance(module, _ATTENTIONS):
        names = _known_names(module, tensors) if names is None else _check_names(names)
        return [*_attention_slots(module, names)]
    for kind, slots in _SLOTS.items():
        if isinstance(module, kind):
            if names is not None:
                raise ValueError(f"names is for the two attention layers, got a {kind.__name__}.")
            return [*slots(module)]
    kinds = ", ".join(kind.__name__ for kind in (*_ATTENTIONS, *_SLOTS))
    raise TypeError(
        f"module must be one of {kinds}; got {type(module).__name__}. Other models have "
        "from_pretrained and save_pretrained."
    )


def load_torch_weights(
    module: nnx.Module, state_dict: Mapping[str, Any], *, names: Sequence[str] | None = None
) -> None:
    """Loads a PyTorch state dict into `module`, or raises and changes nothing if it does not fit.

    Args:
        module: A `WindowedAttention` or a `NeighborhoodAttention`; an `SRWMBlock` or a
            `SelfReferentialAttention`, for modern-srwm's `SRWMlayer` with or without its norm; an
            `SRWM`; or a `NAT`, for the files of its authors. A neighborhood's relative bias is
            NATTEN's `rpb`. Other parameters, such as `sinks`, go by their names here. Those of a
            `qk_transform` stay as they are.
        state_dict: Tensors or arrays by name, of any floating-point type. Torch is not needed.
            They may be as a training script saves them, with a wrapper's prefix such as `module.`.
        names: PyTorch's names for an attention's query, key, value and output projections, or for
            its joint input projection and its output projection. By default they are `q_proj`,
            `k_proj` and `v_proj` with `o_proj`, `out_proj` or `proj`, or else NATTEN's and timm's
            `qkv` and `proj`, whichever `state_dict` has.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must map names to tensors, got {type(state_dict).__name__}. Pass "
            "module.state_dict(), or safetensors.numpy.load_file(path)."
        )
    tensors, unused = state_dicts.unwrap(state_dict)
    if isinstance(module, nnx.Module) and adapters_of(module):
        raise ValueError("module has adapters. Load its weights first, and add them afterwards.")
    weights.fill(_slots(module, names, tensors), tensors, "state_dict", type(module).__name__)
    if unused:
        warnings.warn(f"These weights are left unused: {', '.join(unused)}.", stacklevel=2)


def to_torch_weights(
    module: nnx.Module, *, names: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Returns `module`'s weights as the state dict that `load_torch_weights` takes, without Torch.

    Each array is a copy that `torch.from_numpy` accepts, so bfloat16 comes as float32. Adapters
    are merged. A warning names the parameters that are left out, such as those of a `qk_transform`.

    Args:
        module: Any module that `load_torch_weights` takes.
        names: As in `load_torch_weights`. The default is `("qkv", "proj")` for a
            `NeighborhoodAttention`, and `("q_proj", "k_proj", "v_proj", "o_proj")` for a
            `WindowedAttention`.
    """
    module = merge_adapters(module) if isinstance(module, nnx.Module) else module
    slots = _slots(module, names)
    if left := weights.without_slots(module, slots):
        warnings.warn(f"These parameters are left out: {weights.listed(left)}.", stacklevel=2)
    tensors = weights.tensors_of(slots).items()
    return {name: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for name, x in tensors}
