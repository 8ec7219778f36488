"""Builds the emulator, or brings it up to date."""

import fcntl
import functools
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import jaxlib.version
import pybind11

from tools import ROOT


@functools.cache
def build() -> Path:
    version = jaxlib.version.__version__
    folder = Path("build", f"emulator-{sys.implementation.cache_tag}-jaxlib-{version}")
    (ROOT / folder).mkdir(parents=True, exist_ok=True)
    jaxlib_headers = Path(jaxlib.version.__file__).parent / "include"
    includes = [jaxlib_headers, pybind11.get_include(), sysconfig.get_path("include")]
    command = [
        *("make", "--silent", "--file", "tools/emulator/Makefile"),
        *(f"OUT={folder}", f"JAXLIB_VERSION={version}"),
        "INCLUDES=" + " ".join(f'-isystem "{path}"' for path in includes),
    ]
    run = functools.partial(
        subprocess.run, cwd=ROOT, stdout=sys.__stderr__, env={**os.environ, "MAKEFLAGS": ""}
    )
    # Test workers all come here at once.
    with open(ROOT / folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if run([*command, "--question"]).returncode != 0:
            print("Building the CUDA emulator. This takes a minute or two.", file=sys.stderr)
            run([*command, f"--jobs={os.cpu_count()}"], check=True)
    return ROOT / folder / "emulator.so"
