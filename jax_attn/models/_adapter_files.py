"""Saves and loads adapters alone, as one safetensors file."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
from flax import nnx

from jax_attn._core import extras
from jax_attn._layers.adapters import Module, adapt, adapters_of, name_of
from jax_attn.models._checkpoints import weights
from jax_attn.models._checkpoints.files import Name

# In the file's metadata, it holds the arguments of `adapt`.
_KEY = "jax_attn.adapters"


def _slots(module: nnx.Module) -> dict[str, weights.Slot]:
    trained = ((name_of(p), x) for p, x in nnx.iter_graph(module) if isinstance(x, nnx.Param))
    return {name: weights.Slot(x, {name: x.shape}) for name, x in trained}


def save_adapters(module: nnx.Module, file: Name) -> None:
    """Writes all that trains in a module from `with_adapters` to a safetensors file.

    That is the adapters, and the parameters of `also_train`. An earlier file is replaced only once
    the new one is whole.
    """
    extras.require("models", "safetensors")
    from safetensors.numpy import save

    if not (adapters := adapters_of(module)):
        raise ValueError("module has no adapters. Pass the result of with_adapters.")
    settings = {(each.rank, each.alpha) for each in adapters.values()}
    if len(settings) > 1:
        raise ValueError(f"all adapters must have one rank and alpha, got {sorted(settings)}.")
    ((rank, alpha),), slots = settings, _slots(module)
    others = [name for name, slot in slots.items() if not isinstance(slot.parameter, nnx.LoRAParam)]
    # The path of an adapted layer's own parameter had no step `base` when it was chosen.
    moved = {f"{a}.base.{x}": f"{a}.{x}" for a in adapters for x in ("kernel", "bias")}
    training = [moved.get(name, name) for name in others]
    arguments = {"linear": [*adapters], "training": training, "rank": rank, "alpha": alpha}
    tensors = {name: np.asarray(slot.parameter[...]) for name, slot in slots.items()}
    path = Path(file).expanduser()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        (new := Path(folder, path.name)).write_bytes(save(tensors, {_KEY: json.dumps(arguments)}))
        os.replace(new, path)


def load_adapters(module: Module, file: Name) -> Module:
    """Returns a copy of `module` with the adapters that `save_adapters` wrote.

    `module` is the one to which they were added, with the same weights and no adapters.
    """
    extras.require("models", "safetensors")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(Path(file).expanduser(), "numpy") as opened:
            arguments = json.loads((opened.metadata() or {})[_KEY])
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"{file} is not a whole file from save_adapters.") from error
    adapted = adapt(module, **arguments, rngs=nnx.Rngs(0))
    weights.fill(_slots(adapted).values(), tensors, str(file), type(module).__name__)
    return adapted
