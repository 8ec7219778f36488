"""NVIDIA's compiler and binary tools. One that is missing is an error, never a skip."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tests.emulator.build import ROOT

PYPI_TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")


def find(tool):
    folders = [
        str(PYPI_TOOLKIT / "bin"),
        sysconfig.get_path("scripts"),
        os.environ["PATH"],
        "/usr/local/cuda/bin",
    ]
    if path := shutil.which(tool, path=os.pathsep.join(folders)):
        return Path(path)
    raise FileNotFoundError(f"{tool} is not installed. `make test` installs it.")


def run(tool, *arguments, stdin=None):
    # cuobjdump finds nvdisasm by PATH.
    path = os.pathsep.join([str(find(tool).parent), os.environ["PATH"]])
    done = subprocess.run(
        [find(tool), *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        env={**os.environ, "PATH": path},
        check=False,
    )
    if done.returncode != 0:
        raise RuntimeError(f"{tool} failed:\n{done.stderr}")
    return done.stdout


def cute_includes():
    (package,) = importlib.util.find_spec("cutlass_library").submodule_search_locations
    cuda = find("nvcc").resolve().parents[1] / "include"
    return [Path(package, "source", "include"), cuda, cuda / "cccl"]


def built_module():
    spec = importlib.util.find_spec("jax_attn._cuda")
    if spec is None:
        raise FileNotFoundError("jax_attn was installed without its CUDA kernels.")
    return spec.origin


def compile_cubin(source, architecture, cubin, *flags):
    run(
        "nvcc",
        "-std=c++17",
        f"-I{ROOT}",
        f"-arch=sm_{architecture}",
        "-cubin",
        "-x",
        "cu",
        *flags,
        source,
        "-o",
        cubin,
    )


def short_name(kernel):
    """From a demangled name to such as `Float16 forward plain 128`."""
    kernel = re.sub(r"PlannedCall<.*", "", kernel)
    name, arguments = re.match(
        r"(?:void )?(\w+)(?:<(.*)>)?\(", re.sub(r"\w+::", "", kernel)
    ).groups()
    if name != "tiled":
        return f"{name} {arguments or ''}".replace(",", "").strip()
    math, role, variant, dim = re.fullmatch(
        r"(\w+), \(Role\)(\d), \(Variant\)(\d), (\d+)", arguments
    ).groups()
    roles, variants = ("forward", "dQ", "dKV"), ("plain", "wide", "general")
    return f"{math} {roles[int(role)]} {variants[int(variant)]} {dim}"


def resources(binary):
    """By kernel: REG, and bytes of STACK (which holds any spills), LOCAL and static SHARED."""
    listing = run("c++filt", stdin=run("cuobjdump", "--dump-resource-usage", binary))
    return {
        short_name(kernel): {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
        for kernel, usage in re.findall(r"Function (.*):\n(.*)", listing)
    }


def machine_code(binary, *flags):
    """Each function's instructions, by its symbol."""
    _, *functions = run("cuobjdump", "--dump-sass", *flags, binary).split("Function : ")
    return {f.split()[0]: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", f) for f in functions}


def named_machine_code(binary, name):
    """The instructions of the kernel with this short name."""
    symbols = re.findall(r"Function (.*):", run("cuobjdump", "--dump-resource-usage", binary))
    names = map(short_name, run("c++filt", *symbols).splitlines())
    symbol = dict(zip(names, symbols, strict=True))[name]
    return machine_code(binary, "--function", symbol)[symbol]
