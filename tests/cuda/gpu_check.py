"""Builds, tests, sanitises and times the CUDA kernels on a real GPU, with no network.

It installs the project into the Python that runs it, which must have the dependencies, the build's
requirements, pytest and Hypothesis. Each stage may be run on its own once `build` has, and replaces
its part of build/gpu-check/report.md.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "gpu-check"
LIMIT_SECONDS = 570

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "--quiet", "--tb=short"]
# Most of a test's time is compiling, on the CPU.
HAS_XDIST = importlib.util.find_spec("xdist") is not None
PARALLEL = [*PYTEST, "--numprocesses=auto", "--maxprocesses=8"] if HAS_XDIST else PYTEST
SANITIZER = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
SMALL_CASES = [*PYTEST, "tests/cuda/test_on_a_gpu.py::test_small_cases"]


def sanitized(tool):
    ours = ["--kernel-name", "kernel_substring=jax_attn"]
    # XLA probes the driver with calls that it expects to fail.
    return [
        SANITIZER,
        "--tool",
        tool,
        *ours,
        "--report-api-errors",
        "no",
        "--error-exitcode",
        "1",
        *SMALL_CASES,
    ]


STAGES = {
    "build": [
        ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv"],
        [
            PYTHON,
            "-m",
            "pip",
            "install",
            "--no-index",
            "--no-deps",
            "--no-build-isolation",
            "-e",
            ".",
        ],
    ],
    "kernels": [[*PARALLEL, "tests/cuda/test_kernels.py", "tests/cuda/test_recurrence.py"]],
    "suite": [[*PARALLEL, "tests/ops", "tests/backends/test_frames.py", "-k", "cuda"]],
    "sweep": [[*PARALLEL, "tests/ops/test_sweep.py"]],
    "large": [[*PYTEST, "tests/cuda/test_on_a_gpu.py"]],
    "models": [[*PARALLEL, "tests/cuda/test_models_on_a_gpu.py"]],
    "sanitizer": [sanitized(tool) for tool in ("memcheck", "racecheck", "synccheck")],
    "attention-speed": [[PYTHON, "-m", "benchmarks", "--only", "gpu-attention"]],
    "recurrence-speed": [[PYTHON, "-m", "benchmarks", "--only", "gpu-recurrence"]],
}


def run(command, environment, seconds):
    """Gives whether it succeeded, and what it printed."""
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
    except FileNotFoundError:
        return False, f"{command[0]} is not installed.\n"
    try:
        output, _ = process.communicate(timeout=seconds)
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
        os.killpg(process.pid, signal.SIGKILL)
        if isinstance(reason, KeyboardInterrupt):
            raise
        return False, process.communicate()[0] + "\nStopped at the stage's time limit.\n"
    return process.returncode == 0, output


def run_stage(name):
    environment = {
        **os.environ,
        "JAX_ATTN_CUDA": "on",
        "JAX_ATTN_TEST_GPU": "1",
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # peers in torch need memory too
    }
    if name == "sanitizer":
        environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # or an overrun stays in XLA's pool
    start, log = time.monotonic(), ""
    for command in STAGES[name]:
        passed, output = run(command, environment, start + LIMIT_SECONDS - time.monotonic())
        log += f"$ {' '.join(command)}\n{output}"
        if not passed:
            break
    verdict = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    section = f"## {name}: {verdict}\n\n```text\n{log}```\n"
    (FOLDER / f"{name}.txt").write_text(section)
    print(section, flush=True)
    return passed


def write_report():
    parts = {name: FOLDER / f"{name}.txt" for name in STAGES}
    sections = [p.read_text() if p.exists() else f"## {n}: not run\n" for n, p in parts.items()]
    (FOLDER / "report.md").write_text("\n".join(["# The CUDA kernels on a GPU\n", *sections]))


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check STAGES=", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)} (default: all)")
    stages = parser.parse_args().stages or list(STAGES)
    if unknown := [name for name in stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; there are {', '.join(STAGES)}")

    # What was found of another build says nothing of this one.
    if "build" in stages:
        shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in (name for name in STAGES if name in stages and "build" not in failed):
        if not run_stage(name):
            failed.append(name)
        write_report()
    print(f"The report is {FOLDER / 'report.md'}.")
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
