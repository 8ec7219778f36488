"""Loads the native modules and registers their handlers with XLA."""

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
    platform: str  # on which its handlers run

    def unwrap(self) -> ModuleType:
        """The module, for callers that `selection` has let through."""
        if self.module is None:
            raise RuntimeError(self.failure)
        return self.module


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _load(platform: str, xla_name: str, remedy: str) -> Loaded:
    kernels = f"the {platform.upper()} kernels"
    try:
        module = importlib.import_module(f"jax_attn._{platform}")
    except ImportError as error:
        return Loaded(None, f"{kernels} did not load ({error}); {remedy}", platform)
    # Registering a handler that is too new would break JAX itself, not just these kernels.
    built, installed = module.jaxlib_version, jaxlib.version.__version__
    if _release(built) > _release(installed):
        return Loaded(
            None,
            f"{kernels} were built for jaxlib {built} or newer, and {installed} is "
            "installed; upgrade jaxlib or reinstall jax_attn",
            platform,
        )
    for name, handler in module.targets.items():
        jax.ffi.register_ffi_target(name, handler, platform=xla_name)
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return Loaded(module, None, platform)


@functools.cache
def load_cpu() -> Loaded:
    remedy = "reinstall jax_attn with a C++ compiler, and import it from outside its source folder"
    return _load("cpu", "cpu", remedy)


@functools.cache
def load_cuda() -> Loaded:
    return _load("cuda", "CUDA", "reinstall jax_attn with nvcc on PATH and JAX_ATTN_CUDA=on")


def cpu() -> ModuleType:
    return load_cpu().unwrap()


def cuda() -> ModuleType:
    return load_cuda().unwrap()


def gpu_ordinals() -> list[int]:
    """Of this process's NVIDIA GPUs. There are none when it only lowers a program for them."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []
