"""Loads the native module and registers its handlers with XLA, on first use."""

import functools
import importlib
import re
from types import ModuleType
from typing import NamedTuple

import jax
import jaxlib.version


class Loaded(NamedTuple):
    module: ModuleType | None
    failure: str | None  # the cause and its remedy


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


@functools.cache
def load_cpu() -> Loaded:
    try:
        module = importlib.import_module("jax_attn._cpu")
    except ImportError as error:
        return Loaded(
            None,
            f"the CPU kernels did not load ({error}); reinstall jax_attn with a C++ compiler, "
            "and import it from outside its source folder",
        )
    # Registering a handler that is too new would break JAX itself, not just these kernels.
    built, installed = module.jaxlib_version, jaxlib.version.__version__
    if _release(built) > _release(installed):
        return Loaded(
            None,
            f"the CPU kernels were built for jaxlib {built} or newer, and {installed} is "
            "installed; upgrade jaxlib or reinstall jax_attn",
        )
    for name, handler in module.targets.items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return Loaded(module, None)


def cpu() -> ModuleType:
    """The module, for callers that `selection` has let through."""
    module, failure = load_cpu()
    if module is None:
        raise RuntimeError(failure)
    return module
