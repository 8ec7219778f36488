"""Finds where a model has been changed from what its config builds."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from jax_attn._core.linear import linear_product

# These change no function that a checkpoint stands for: they say how to compute or to initialise,
# or hold what a run has reached. Dropout's rates are saved as the config has them.
_UNSAVED = {
    *("backend", "dtype", "param_dtype", "precision", "preferred_element_type", "axis_name"),
    *("deterministic", "rngs", "rate", "dropout_rate", "decode", "max_rewind", "config"),
    *("cached_key", "cached_value", "cached_mask", "cache_index", "cache_peak"),
}


def _is_saved(name: str) -> bool:
    return not (name in _UNSAVED or name.startswith("_") or name.endswith(("_init", "_metadata")))


def _options(module: Any) -> dict[str, Any]:
    """Returns a module's saved options, with one spelling for `window=2` and `window=(2, 2)`."""
    pattern = vars(module._pattern()) if hasattr(module, "_pattern") else {}
    spelt = ("window", "dilation", "kernel_size", "stride", "is_causal", "wrap") if pattern else ()
    return {k: x for k, x in vars(module).items() if _is_saved(k) and k not in spelt} | pattern


def _brief(value: Any) -> str:
    return type(value).__name__ if isinstance(value, nnx.Pytree) else f"{value!r:.40}"


def differences(own: Any, built: Any, path: str = "model") -> Iterator[str]:
    """Yields the first difference at each place. Only the whole model may be of a subclass."""
    if isinstance(built, nnx.Variable):
        shape = (
            jax.tree.map(lambda x: x.shape, own.get_value())
            if isinstance(own, nnx.Variable)
            else own
        )
        if shape != built.shape:
            yield f"{path} is {_brief(shape)}, and would load as {built.shape}"
    elif not isinstance(built, nnx.Module):
        is_plain_product = own is jax.lax.dot_general and built is linear_product
        if own != built and not is_plain_product:
            yield f"{path} is {_brief(own)}, and would load as {_brief(built)}"
    elif type(own) is not type(built) and path != "model":
        yield f"{path} is {_brief(own)}, and would load as {_brief(built)}"
    elif isinstance(built, nnx.List):
        if len(own) != len(built):
            yield f"{path} has {len(own)} entries, and would load with {len(built)}"
        for i, (ours, theirs) in enumerate(zip(own, built, strict=False)):
            yield from differences(ours, theirs, f"{path}[{i}]")
    else:
        options = _options(own)
        for name, value in _options(built).items():
            yield from differences(options.get(name), value, f"{path}.{name}")
