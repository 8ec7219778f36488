"""Runs the CPU handlers in a program of their own: with sanitizers, or built for another processor.

Within `detour()`, `backend="cpu"` sends each custom call to the program that `serving` names.
"""

import contextlib
import dataclasses
import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import jax
import jaxlib.version
import numpy as np

from tools import ROOT
from tools.toolkit import find

_SANITIZING = "-O1 -g1 -fno-sanitize-recover=all -fsanitize="
_BUILDS = {
    "address": {"CMAKE_CXX_FLAGS": _SANITIZING + "address,undefined"},
    "thread": {"CMAKE_CXX_FLAGS": _SANITIZING + "thread"},
    "x86_64": {"CMAKE_BUILD_TYPE": "Release"},
    "aarch64": {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_EXE_LINKER_FLAGS": "-static",
    },
}

# The numbers of xla/ffi/api/c_api.h.
_DTYPES = {"bool": 1, "int32": 4, "int64": 5, "uint32": 8, "float16": 10, "float32": 11}
_DTYPES["bfloat16"] = 16
_ARRAY, _DICTIONARY, _SCALAR, _STRING = 1, 2, 3, 4


def require(tool):
    if shutil.which(tool) is None:
        raise FileNotFoundError(f"{tool} is not installed. `.ci/slow` installs it.")
    return tool


@functools.cache
def build(name):
    folder = ROOT / "build" / f"standalone-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    settings = {**_BUILDS[name], "JAXLIB_DIR": Path(jaxlib.version.__file__).parent}
    require(settings.get("CMAKE_CXX_COMPILER", "c++"))
    run = functools.partial(subprocess.run, check=True, env={**os.environ, "MAKEFLAGS": ""})
    with open(folder / "lock", "w") as lock:  # test workers come here at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        definitions = (f"-D{key}={value}" for key, value in settings.items())
        run([find("cmake"), "-S", Path(__file__).parent, "-B", folder, *definitions])
        run([find("cmake"), "--build", folder, f"--parallel={os.cpu_count()}"])
    return folder / "standalone"


def _number(value):
    return np.int64(value).tobytes()


def _sized(content):
    return _number(len(content)) + content


def _array(x):
    x = np.asarray(x)
    return (
        _number(_DTYPES[x.dtype.name]) + _sized(np.int64(x.shape).tobytes()) + _sized(x.tobytes())
    )


def _attributes(attributes):
    parts = [_number(len(attributes))]
    for name, value in sorted(attributes.items()):
        if isinstance(value, dict):
            parts += [_sized(name.encode()), _number(_DICTIONARY), _attributes(value)]
        elif isinstance(value, str):
            parts += [_sized(name.encode()), _number(_STRING), _sized(value.encode())]
        else:
            kind = _ARRAY if np.ndim(value) else _SCALAR
            parts += [_sized(name.encode()), _number(kind), _array(value)]
    return b"".join(parts)


@dataclasses.dataclass
class Program:
    command: list
    instruction_set: str
    threads: int = 4
    fails_allocations: bool = False
    logs: list = dataclasses.field(default_factory=list)  # each call's standard error

    def call(self, target, types, attributes, *operands):
        results = [np.zeros(t.shape, t.dtype) for t in types]
        request = [
            *(_sized(text.encode()) for text in (target, self.instruction_set)),
            *map(_number, (self.threads, self.fails_allocations)),
            *(_number(len(each)) + b"".join(map(_array, each)) for each in (operands, results)),
            _attributes(attributes),
        ]
        done = subprocess.run(
            self.command, input=b"".join(request), capture_output=True, timeout=600
        )
        self.logs.append(done.stderr.decode())
        if done.returncode != 0:
            raise RuntimeError(f"{self.command} ended with {done.returncode}:\n{self.logs[-1]}")
        starts = np.cumsum([0, *(x.nbytes for x in results)])
        return [
            np.frombuffer(done.stdout, x.dtype, x.size, start).reshape(x.shape)
            for x, start in zip(results, starts, strict=False)
        ]


def programs(name, *launcher):
    """One for each instruction set that the build runs under `launcher`, the fastest first."""
    command = [*launcher, build(name)]
    listing = subprocess.run([*command, "--list"], capture_output=True, text=True, check=True)
    return [Program(command, instruction_set) for instruction_set in listing.stdout.split()]


_serving = []


@contextlib.contextmanager
def serving(program):
    """Results must be read before the block ends."""
    _serving.append(program)
    try:
        yield "cpu"
    finally:
        _serving.pop()


@contextlib.contextmanager
def detour():
    def ffi_call(target, types):
        def call(*operands, **attributes):
            def run(*operands):
                return _serving[-1].call(target, types, attributes, *operands)

            return jax.pure_callback(run, list(types), *operands)

        return call

    jax.clear_caches()
    with mock.patch.object(jax.ffi, "ffi_call", ffi_call):
        yield
    jax.clear_caches()
