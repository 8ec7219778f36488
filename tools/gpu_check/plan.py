"""The stages of `make gpu-check`, in their order, and how the time is shared among them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tools import ROOT
from tools.gpu_check.stages import Stage

MINUTES = 9
CORES = len(os.sched_getaffinity(0))

# Starting, and stopping the last stage.
MARGIN_SECONDS = 5

# A process that runs tests holds a CUDA context and a few small arrays.
WORKER_MIB = 1536

# The package is installed here, since the host's own environment may be read-only.
WORK = ROOT / "build" / "gpu-check-work"
SITE = WORK / "site"

HEADLINES = ["peers", "attention-speed", "decoding-speed", "recurrence-speed"]

# An editable installation comes before PYTHONPATH.
_IS_OURS = """
import importlib.util, sys
found = importlib.util.find_spec("jax_attn").origin
if not found.startswith(sys.argv[1]):
    sys.exit(f"{found} hides the new build. Uninstall it, or check it with --installed.")
"""


class Phase(NamedTuple):
    """Stages that run at once. What is timed has a phase to itself."""

    share: float  # of the time: roughly its seconds on an H100 with 16 cores
    stages: dict[str, Stage]


def _tool(name: str) -> str:
    return shutil.which(name) or f"/usr/local/cuda/bin/{name}"


def _workers() -> int:
    query = "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits"
    listing = subprocess.getoutput(query).split()
    return min(CORES, int(listing[0]) // WORKER_MIB) if listing and listing[0].isdigit() else CORES


def _build(wheel: Path | None) -> Stage:
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--upgrade"]
    sources = ["--no-build-isolation", f"--config-settings=build-dir={WORK / 'native'}", str(ROOT)]
    return Stage(
        [
            ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv"],
            [*install, f"--target={SITE}", *([str(wheel)] if wheel else sources)],
            [sys.executable, "-c", _IS_OURS, str(SITE)],
        ],
        {"JAX_ATTN_CUDA": "on", "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES)},
        in_turn=True,
    )


def phases(rehearses: bool, wheel: Path | None = None) -> list[Phase]:
    """Right results come before times, which mean little without them."""
    python, workers = sys.executable, _workers()
    small = ["--small"] if rehearses else []
    for_tests = {
        "JAX_ATTN_TEST_GPU": "rehearsal" if rehearses else "1",
        # Some of a host's plugins warn, which would stop the run.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    def pytest(*arguments: str) -> list[str]:
        # With its own pythonpath, pytest would import the clone's package, which has no kernels.
        options = ["--tb=short", "-p", "no:cacheprovider", "-o", "pythonpath="]
        options += ["-m", "not slow or in_ci"]
        return [python, "-m", "pytest", *options, *arguments]

    def tests(*arguments: str, share: float, needs_wgmma: bool = False) -> Stage:
        """Most of a test's time is compiling, so each stage takes a `share` of the cores."""
        processes = [f"--numprocesses={max(round(share * workers), 1)}", "--dist=worksteal"]
        command = pytest("-p", "xdist.plugin", *processes, *arguments)
        return Stage([command], for_tests, needs_wgmma=needs_wgmma)

    def table(name: str, rounds: int = 5, needs_wgmma: bool = False) -> Stage:
        command = [python, "-m", "benchmarks", "--only", name, f"--rounds={rounds}", *small]
        return Stage([command], needs_wgmma=needs_wgmma)

    def sanitized(tool: str) -> list[str]:
        # XLA probes the driver with calls that it expects to fail.
        options = ["--kernel-name=kns=jax_attn", "--report-api-errors=no", "--error-exitcode=1"]
        cases = pytest("tests/cuda/test_on_a_gpu.py", "-k", "small_cases")
        return [_tool("compute-sanitizer"), f"--tool={tool}", *options, *cases]

    def on_a_gpu(seconds: float) -> float | None:
        return None if rehearses else seconds

    # A fault or a hang in one of these kernels ends every later result of its process.
    proof = pytest("--exitfirst", "tests/cuda/test_wgmma_on_a_gpu.py")
    demo = [python, "-m", "jax_attn", "demo", "--backend", "cuda", *small]
    profile = [
        _tool("ncu"),
        *("--kernel-name-base=demangled", "--kernel-name=regex:jax_attn", "--clock-control=none"),
        *(f"--section={name}" for name in ("SpeedOfLight", "Occupancy", "WarpStateStats")),
        *("--print-summary=per-kernel", python, "-m", "benchmarks.gpu.hot_kernels", *small),
    ]
    checks = {
        "doctor": Stage([[python, "-m", "jax_attn", "doctor"]]),
        "kernels": tests(
            *(f"tests/cuda/test_{name}.py" for name in ("kernels", "steps", "recurrence")),
            share=0.25,
        ),
        "wgmma-kernels": tests("tests/cuda/test_wgmma.py", share=0.2, needs_wgmma=True),
        "small-windows": tests("tests/cuda/test_small_windows.py", share=0.15),
        "tangents": tests("tests/cuda/test_tangent_kernels.py", share=0.15),
        "halves": tests("tests/cuda/test_halves.py", share=0.1),
        "suite": tests("tests/ops", "tests/backends/test_anchors.py", "-k", "cuda", share=0.6),
        "sweep": tests("tests/ops/test_sweep.py", "-k", "not steps", share=0.15),
        "models": tests("tests/cuda/test_models_on_a_gpu.py", share=0.1),
        "large": tests("tests/cuda/test_on_a_gpu.py", "-k", "not small_cases", share=0.05),
        "sanitizer": Stage(
            list(map(sanitized, ("memcheck", "racecheck", "synccheck"))),
            # In XLA's own pool, an overrun would land in valid memory.
            for_tests | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
            most_seconds=on_a_gpu(170),
        ),
        "demo": Stage([[*demo, "--steps", "5" if rehearses else "300"]]),
    }
    return [
        Phase(90, {"build": _build(wheel)}),
        Phase(20, {"wgmma": Stage([proof], for_tests, most_seconds=on_a_gpu(60))}),
        Phase(170, checks),
        Phase(30, {"attention-speed": table("gpu-attention")}),
        Phase(60, {"peers": table("gpu-peers")}),
        Phase(25, {"decoding-speed": table("gpu-decoding")}),
        Phase(25, {"recurrence-speed": table("gpu-recurrence")}),
        Phase(20, {"packed-speed": table("gpu-growth")}),
        Phase(20, {"tangent-speed": table("gpu-tangents")}),
        Phase(20, {"halves-speed": table("gpu-halves")}),
        Phase(20, {"blocks-speed": table("gpu-block-masks")}),
        Phase(30, {"kernel-choice": table("gpu-choices", rounds=2, needs_wgmma=True)}),
        Phase(40, {"profile": Stage([profile])}),
    ]


def time_limit(phase: Phase, later: list[Phase], seconds_left: float) -> float:
    """Twice its share of what is left, unless the later phases would then lose half of theirs."""
    later_shares = sum(each.share for each in later)
    own = seconds_left * phase.share / (phase.share + later_shares)
    # Half of their nominal seconds at least, or each stage that hangs would halve them again.
    kept = max(seconds_left - own, later_shares) / 2
    return max(own, min(2 * own, seconds_left - kept))
