"""The back ends under test. A missing native module is an error here, never a skip."""

import contextlib
import os

import jax

from jax_attn._backends import extension
from tests import emulator
from tests.support.compiling import compile_quickly

# `"cuda"` runs on the emulator, unless `make gpu-check` sets this. The rest stays on the CPU.
ON_GPU = os.environ.get("JAX_ATTN_TEST_GPU") == "1"
jax.config.update("jax_platforms", "cuda,cpu" if ON_GPU else "cpu")
jax.config.update("jax_num_cpu_devices", 4)
if not ON_GPU:
    compile_quickly()
HOST = jax.devices("cpu")[0]
jax.config.update("jax_default_device", HOST if ON_GPU else None)

NATIVE = extension.cpu()
CPU_TARGETS = [f"cpu-{name}" for name in NATIVE.instruction_sets()]
HOST_TARGETS = [*CPU_TARGETS, "xla"]
EXACT_TARGETS = [*HOST_TARGETS, "cuda-highest"]
CUDA_TARGETS = ["cuda-highest", "cuda-default"]
TARGETS = [*HOST_TARGETS, *CUDA_TARGETS]

# Small problems are split up on a large chip, and on a tiny one each block takes many items.
_CHIPS = {"highest": {"architecture": 90}, "default": {"architecture": 80, "multiprocessors": 1}}


@contextlib.contextmanager
def on_cuda(precision="default", **chip):
    """On the GPU, or else on such an emulated chip."""
    device = jax.default_device(jax.devices("cuda")[0]) if ON_GPU else emulator.chip(**chip)
    with device, jax.default_matmul_precision(precision):
        yield "cuda"


@contextlib.contextmanager
def _on_host(backend, instruction_set):
    previous = NATIVE.active_instruction_set()
    NATIVE.use_instruction_set(instruction_set or previous)
    try:
        yield backend
    finally:
        NATIVE.use_instruction_set(previous)


def selected(target):
    """Gives a `backend` argument. Results must be read before the block ends."""
    backend, _, variant = target.partition("-")
    return on_cuda(variant, **_CHIPS[variant]) if backend == "cuda" else _on_host(backend, variant)
