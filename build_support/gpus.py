"""This machine's NVIDIA GPUs, and the CUDA that their driver runs.

As a program it prints the extra that installs JAX for them, or nothing. The Makefile runs it before
anything is installed, so it needs the standard library alone.
"""

import os
import re
import subprocess
import sys

# The oldest driver that runs each major version of CUDA.
OLDEST_DRIVERS = {12: 525, 13: 580}

# The oldest compute capability that CUDA 13 serves, and the kernels too.
TURING = 75


def output_of(*command: str) -> str | None:
    """None if it fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def _query(field: str) -> list[tuple[int, int]]:
    """A version, for each GPU."""
    listing = output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader") or ""
    return [(int(a), int(b)) for a, b in re.findall(r"^(\d+)\.(\d+)", listing, re.MULTILINE)]


def driver() -> int | None:
    return next((major for major, _ in _query("driver_version")), None)


def capabilities() -> list[int]:
    """As in "sm_90"."""
    return [10 * major + minor for major, minor in _query("compute_cap")]


def driver_cuda() -> int | None:
    """The newest major version that the driver runs, if it runs one that JAX has."""
    version = driver() or 0
    return max((cuda for cuda, oldest in OLDEST_DRIVERS.items() if version >= oldest), default=None)


def can_run_kernels() -> bool:
    return driver_cuda() is not None and any(gpu >= TURING for gpu in capabilities())


def _extra() -> str:
    settings = (os.environ.get(f"JAX_ATTN_{name}", "").lower() for name in ("NATIVE", "CUDA"))
    if "off" in settings or driver() is None:
        return ""
    cuda = driver_cuda()
    if cuda is None:
        reason = f"JAX needs NVIDIA's driver {OLDEST_DRIVERS[12]} or newer, and this is {driver()}"
    elif not can_run_kernels():
        reason = f"the kernels need sm_{TURING} or newer"
    else:
        return f"cuda{cuda if min(capabilities()) >= TURING else 12}"
    print(f"The GPU will not be used: {reason}.", file=sys.stderr)
    return ""


if __name__ == "__main__":
    print(_extra())
