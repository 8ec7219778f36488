"""`python -m jax_attn doctor`: describes the installation, and checks it on this machine.

Each line is printed as soon as it is known, so that after a crash the last one says where.
"""

import collections
import functools
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib.version
import numpy as np

import jax_attn
from jax_attn._cli.doctor.probes import FLOAT32, NARROW, TF32, Arithmetic, Probe, probes
from jax_attn._cli.errors import CommandError
from jax_attn._dispatch import selection
from jax_attn._native import modules

Problems = Iterator[str]

_say = functools.partial(print, flush=True)


def _describe_versions() -> None:
    _say(f"jax_attn {jax_attn.__version__} in {Path(jax_attn.__file__).parent}")
    _say(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    modules = {"jax": jax, "jaxlib": jaxlib.version, "flax": flax, "numpy": np}
    _say(", ".join(f"{name} {module.__version__}" for name, module in modules.items()))


def _check_modules() -> Problems:
    for native in selection.natives():
        if native.failure is not None and not modules.is_left_out(native.name):
            yield native.failure
    loaded = {native.name: native.module for native in selection.natives()}
    cpu, cuda = loaded.get("cpu"), loaded.get("cuda")
    sets = cpu and ", ".join(cpu.instruction_sets())
    active = cpu and f"{cpu.active_instruction_set()} (this processor runs {sets})"
    _say(f"CPU instruction set: {active or 'no kernels'}")
    _say(f"CUDA architectures: {cuda.architectures if cuda else 'no kernels'}")


def _has_nvidia_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).stdout


def _devices(backend: str | None) -> list[Any]:
    try:
        return jax.local_devices(backend=backend)
    except (RuntimeError, AssertionError) as error:  # the second, where no platform is left
        if backend is None:
            raise CommandError(
                f"JAX itself cannot start ({error!r}). Unset JAX_PLATFORMS, or install JAX for "
                "the platform that it names."
            ) from None
        return []


def _compare(probe: Probe, backend: str, arithmetic: Arithmetic) -> Problems:
    error = probe.error(backend, arithmetic)
    agrees = error <= arithmetic.tolerance
    verdict = "agrees with the reference" if agrees else "DIFFERS from the reference"
    _say(f"    {arithmetic!s:9} {backend:5} {verdict} (error {error:.0e})")
    if not agrees:
        remedy = "try another version of jax" if backend == "xla" else "pass backend='xla'"
        yield (
            f"{probe.operation} on {backend!r} is wrong in {arithmetic}; {remedy}, and report "
            "this output"
        )


def _check_operation(probe: Probe, native: str | None) -> Problems:
    why = f"{native!r}, the fused kernel" if native else "'xla', for the reason above"
    _say(f"  {probe.operation} gets {why}")
    arithmetics = [FLOAT32, *([TF32] if native == "cuda" else []), *NARROW]
    runs = [(native, each) for each in arithmetics] if native else []
    for backend, arithmetic in [*runs, ("xla", FLOAT32)]:
        try:
            yield from _compare(probe, backend, arithmetic)
        except jax.errors.JaxRuntimeError as error:
            _say(f"    {arithmetic!s:9} {backend:5} FAILED")
            yield f"{probe.operation} on {backend!r} failed ({error}); pass another backend"
        except ValueError as error:
            if "cannot run" not in str(error):
                raise
            _say(f"    {arithmetic!s:9} gets 'xla', since {error}")


def _check_device(device: Any) -> Problems:
    place, name = selection.platform_of(device), None
    if not (natives := selection.natives(place)):
        _say("  There are fused kernels for CPUs and NVIDIA GPUs alone")
    elif (reason := natives[0].obstacle(place, "float16", None)) is None:
        name = natives[0].name
    else:
        _say(f"  Its kernels cannot run: {reason}")
        if not modules.is_left_out("cpu"):
            yield reason
    with jax.default_device(device):
        for probe in probes():
            yield from _check_operation(probe, name)


def _check_devices() -> Problems:
    devices = dict.fromkeys([*_devices(None), *_devices("cpu")])
    if not any(native.gpus() for native in selection.natives()) and _has_nvidia_gpu():
        _say(
            "\nJAX does not use this machine's GPU. Reinstall jax_attn with its cuda13 extra, or "
            "with cuda12 for a driver before 580."
        )
    kinds = collections.defaultdict(list)
    for device in devices:
        kinds[device.device_kind].append(device)
    for kind, (first, *others) in kinds.items():
        _say(f"\nDevice: {kind}" + (f", the first of {len(others) + 1}" if others else ""))
        yield from _check_device(first)


def run() -> None:
    _describe_versions()
    problems = dict.fromkeys([*_check_modules(), *_check_devices()])
    if problems:
        raise CommandError("something is wrong" + "".join(f"\n- {each}" for each in problems))
    _say("\nAll is well.")
