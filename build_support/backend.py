"""scikit-build-core, with NVIDIA's compiler from PyPI where CUDA needs it."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (the hooks that need no change)


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _wants_cuda() -> bool:
    native, cuda = (os.environ.get(f"JAX_ATTN_{name}", "").lower() for name in ("NATIVE", "CUDA"))
    asked = cuda == "on" or (cuda != "off" and bool(os.environ.get("JAX_ATTN_CUDA_ARCHS")))
    if native not in ("on", "off", ""):
        raise SystemExit(f"JAX_ATTN_NATIVE must be on, off or unset, and is {native!r}.")
    if native == "off" and asked:
        raise SystemExit("JAX_ATTN_NATIVE=off builds no kernels, but CUDA's were asked for.")
    return asked or ("off" not in (native, cuda) and "GPU" in _output("nvidia-smi", "--list-gpus"))


def _has_toolkit() -> bool:
    """Looks where cuda/settings.cmake does."""
    if os.environ.get("CUDACXX"):
        return True
    home = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    nvcc = shutil.which(
        "nvcc", path=os.pathsep.join([*home, *os.get_exec_path(), "/usr/local/cuda/bin"])
    )
    release = re.search(r"release (\d+)", _output(nvcc, "--version")) if nvcc else None
    return release is not None and int(release[1]) >= 12


def _needs_compiler() -> bool:
    return _wants_cuda() and not _has_toolkit()


def _compiler_packages() -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    return project["optional-dependencies"]["nvcc"] if _needs_compiler() else []


def _name_the_compiler() -> None:
    fetched = (Path(folder, "nvidia", "cu13", "bin", "nvcc") for folder in sys.path)
    if _needs_compiler() and (nvcc := next(filter(Path.exists, fetched), None)):
        os.environ["CUDACXX"] = str(nvcc)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _compiler_packages() + build.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _compiler_packages() + build.get_requires_for_build_editable(config_settings)


def build_wheel(*args: Any, **kwargs: Any) -> str:  # type: ignore[no-redef]
    _name_the_compiler()
    return build.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:  # type: ignore[no-redef]
    _name_the_compiler()
    return build.build_editable(*args, **kwargs)
