"""Runs the unchanged source of `cuda/` on the host, and checks every access that a kernel makes.

Within `chip()`, `backend="cuda"` works on XLA's CPU platform, through the real handlers.
"""

import contextlib
import dataclasses
import functools
import importlib.util
from unittest import mock

import jax

from jax_attn._backends import extension, selection
from jax_attn._cli import doctor
from tests.emulator.build import build

# Shared memory for one block, in KiB.
SHARED_LIMITS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@dataclasses.dataclass(frozen=True)
class Chip:
    """See `Settings` in `native/machine.h`. By default it is an H100."""

    architecture: int = 90
    code_architecture: int | None = None
    multiprocessors: int = 132
    counts_conflicts: bool = False
    last_blocks: int | None = None
    failing_call: int | None = None


@functools.cache
def _module(name):
    spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def controls():
    return _module("_emulator")


def _configure(chip):
    """Also forgets the launches so far."""
    settings = dataclasses.asdict(chip)
    if chip.code_architecture is None:
        settings["code_architecture"] = chip.architecture
    controls().configure(
        **settings,
        block_shared=SHARED_LIMITS.get(chip.architecture, 48) * 1024,
        reserved_shared=1024 if chip.architecture >= 80 else 0,
    )


@functools.cache
def load():
    """Takes the place of `extension.load_cuda`."""
    kernels = _module("_cuda")
    for name, handler in {**kernels.targets, "planted": controls().planted}.items():
        jax.ffi.register_ffi_target(name, controls().on_host(handler), platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return extension.Loaded(kernels, None, platform="cpu")


@contextlib.contextmanager
def chip(*args, **settings):
    """Gives a function that lists the block's launches. Results must be read before it ends."""
    load()
    _configure(Chip(*args, **settings))
    try:
        with mock.patch.multiple(extension, load_cuda=load, gpu_ordinals=lambda: [0]):
            yield controls().launches
    finally:
        _configure(Chip())


@contextlib.contextmanager
def as_the_gpu(*args, **settings):
    """Like `chip`, and `backend=None` and the doctor now take the CPU for that GPU."""
    choose, devices = selection.choose, doctor._devices

    def choose_as_on_a_gpu(backend, dtype, platform, inputs=None):
        with mock.patch.object(
            extension, "load_cuda", return_value=load()._replace(platform="cuda")
        ):
            return choose(backend, dtype, "cuda", inputs)

    jax.clear_caches()  # they hold what was chosen before
    try:
        with (
            chip(*args, **settings) as launches,
            mock.patch.object(selection, "choose", choose_as_on_a_gpu),
            mock.patch.object(doctor, "_devices", lambda name: devices(name and "cpu")),
        ):
            yield launches
    finally:
        jax.clear_caches()
