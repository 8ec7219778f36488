"""Loads the native modules and registers their handlers with XLA."""

import functools
import importlib.util
import re
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jax
import jaxlib.version

from jax_attn._backends import fingerprint, installation

_PACKAGE = Path(__file__).parents[1]

_REBUILD = {
    "cpu": "reinstall jax_attn with a C++ compiler",
    "cuda": "reinstall jax_attn with JAX_ATTN_CUDA=on",
}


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


class _UnusableError(Exception):
    """Finishes a sentence that starts with the kernels' name."""


def _spec(platform: str) -> ModuleSpec | None:
    return importlib.util.find_spec(f"jax_attn._{platform}")


def is_left_out(platform: str) -> bool:
    """Whether the build made no such kernels, which is not a fault."""
    if _spec(platform) is not None:
        return False
    return platform == "cuda" or installation.is_without_kernels(_PACKAGE)


def _why_missing(platform: str) -> str:
    if installation.is_without_kernels(_PACKAGE):
        return f"were left out by JAX_ATTN_NATIVE=off; {_REBUILD[platform]} and without that"
    if fingerprint.has_sources() and _spec("cpu") is None:
        return (
            f"are not in the source folder {fingerprint.ROOT}, from which jax_attn was imported; "
            "start Python in another folder, or run pip install -e . in that one"
        )
    return f"are not installed; {_REBUILD[platform]}"


def _import(platform: str) -> ModuleType:
    spec, rebuild = _spec(platform), _REBUILD[platform]
    if spec is None or spec.origin is None or not Path(spec.origin).exists():
        raise _UnusableError(_why_missing(platform))
    try:
        is_intact = not installation.differs_from_record(Path(spec.origin))
        module = importlib.import_module(spec.name) if is_intact else None
    except Exception as error:  # a module's initialisation can raise anything
        raise _UnusableError(f"did not load ({error}); {rebuild}") from None
    if module is None:
        raise _UnusableError(f"in {spec.origin} are damaged or from another version; {rebuild}")
    stamp = getattr(module, "fingerprint", None)
    if stamp is None or (fingerprint.has_sources() and stamp != fingerprint.fingerprint(platform)):
        raise _UnusableError(
            "are stale, since their sources have changed; run pip install -e . again"
        )
    # Registering a handler that is too new would break JAX itself, not just these kernels.
    built, installed = module.jaxlib_version, jaxlib.version.__version__
    if _release(built) > _release(installed):
        raise _UnusableError(
            f"were built for jaxlib {built} or newer, and {installed} is installed; "
            "upgrade jaxlib or reinstall jax_attn"
        )
    return module


def _load(platform: str, xla_name: str) -> Loaded:
    try:
        module = _import(platform)
    except _UnusableError as error:
        return Loaded(None, f"the {platform.upper()} kernels {error}", platform)
    for name, handler in module.targets.items():
        jax.ffi.register_ffi_target(name, handler, platform=xla_name)
        if not name.endswith("preconditions"):
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return Loaded(module, None, platform)


@functools.cache
def load_cpu() -> Loaded:
    return _load("cpu", "cpu")


@functools.cache
def load_cuda() -> Loaded:
    return _load("cuda", "CUDA")


def load(backend: str) -> Loaded:
    return load_cuda() if backend == "cuda" else load_cpu()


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
