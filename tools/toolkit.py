"""NVIDIA's compiler and binary tools. One that is missing is an error, never a skip."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tools import ROOT

PYPI_TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
TRAINING_ROLES = ("forward", "dQ", "dKV")
HALVES = ("qk", "av", "avt")
ROLES = (*TRAINING_ROLES, "tangent", *HALVES)


def find(tool: str) -> Path:
    folders = [
        str(PYPI_TOOLKIT / "bin"),
        sysconfig.get_path("scripts"),
        os.environ["PATH"],
        "/usr/local/cuda/bin",
    ]
    if path := shutil.which(tool, path=os.pathsep.join(folders)):
        return Path(path)
    raise FileNotFoundError(f"{tool} is not installed. `make test` installs it.")


def run(tool: str, *arguments: str | Path, stdin: str | None = None) -> str:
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


def cute_includes() -> list[Path]:
    package = Path(sysconfig.get_path("purelib"), "cutlass_library")
    cuda = find("nvcc").resolve().parents[1] / "include"
    return [package / "source" / "include", cuda, cuda / "cccl"]


def built_module() -> str:
    spec = importlib.util.find_spec("jax_attn._cuda")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("jax_attn was installed without its CUDA kernels.")
    return spec.origin


def compile_cubin(source: Path, architecture: int | str, cubin: Path, *flags: str) -> None:
    options = ["-std=c++17", f"-I{ROOT}", f"-arch=sm_{architecture}", "-cubin", "-x", "cu"]
    run("nvcc", *options, *flags, source, "-o", cubin)


def short_name(kernel: str) -> str:
    """From a demangled name to such as `Float16 forward plain 128`, with `wgmma` after it."""
    family = " wgmma" if "::wgmma::" in kernel else ""
    kernel = re.sub(r"PlannedCall<.*", "", kernel)
    name, arguments = re.findall(r"^(?:void )?(\w+)(?:<(.*)>)?\(", re.sub(r"\w+::", "", kernel))[0]
    if name == "persistent":
        math, role, is_biased, dim = arguments.replace("(Role)", "").split(", ")
        return f"{math} {ROLES[int(role)]} small {dim}" + " biased" * (is_biased == "true")
    if name != "tiled":
        return f"{name} {arguments}".replace(",", "").strip()
    math, role, variant, dim = re.findall(
        r"^(\w+), \(Role\)(\d), \(Variant\)(\d), (\d+)$", arguments
    )[0]
    variants = ("plain", "wide", "general")
    return f"{math} {ROLES[int(role)]} {variants[int(variant)]} {dim}{family}"


def resources(binary: str | Path) -> dict[str, dict[str, int]]:
    """By kernel: REG, and bytes of STACK (which holds any spills), LOCAL and static SHARED."""
    listing = run("c++filt", stdin=run("cuobjdump", "--dump-resource-usage", binary))
    return {
        short_name(kernel): {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
        for kernel, usage in re.findall(r"Function (.*):\n(.*)", listing)
    }


def machine_code(binary: str | Path, *flags: str) -> dict[str, list[str]]:
    """Each function's instructions, by its symbol."""
    _, *functions = run("cuobjdump", "--dump-sass", *flags, binary).split("Function : ")
    return {f.split()[0]: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", f) for f in functions}


def named_machine_code(binary: str | Path, name: str) -> list[str]:
    """The instructions of the kernel with this short name."""
    symbols = re.findall(r"Function (.*):", run("cuobjdump", "--dump-resource-usage", binary))
    names = map(short_name, run("c++filt", *symbols).splitlines())
    symbol = dict(zip(names, symbols, strict=True))[name]
    return machine_code(binary, "--function", symbol)[symbol]
