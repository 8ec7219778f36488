"""The examples train alike on one device, and on two processes joined by `jax.distributed`."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.compiling import QUICK_FLAGS

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_on_a_globe.py"


def train(processes):
    done = subprocess.run(
        [sys.executable, EXAMPLE, "--steps=12", f"--processes={processes}"],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": QUICK_FLAGS},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@pytest.mark.slow
def test_two_processes_have_the_losses_of_one():
    (alone, want), (joined, got) = train(1), train(2)
    assert "processes 1, devices 1" in alone
    assert "processes 2, devices 4" in joined
    assert len(want) == 12
    assert want[-1] < want[0] / 2
    np.testing.assert_allclose(got, want, rtol=1e-5, equal_nan=False)


def read(folder, steps, processes, devices):
    """Runs the example of a long document. Gives what it prints, and the losses."""
    command = [sys.executable, EXAMPLE.with_stem("train_on_a_long_document"), folder]
    command += [f"--steps={steps}", "--length=512"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        joining = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", f"--processes={processes}"]
    settings = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": QUICK_FLAGS,
        "JAX_NUM_CPU_DEVICES": str(devices),
    }
    children = [
        subprocess.Popen(
            command + [*joining, f"--rank={rank}"] * (processes > 1),
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(processes)
    ]
    try:
        printed = "".join(child.communicate(timeout=300)[0] for child in children)
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0] * processes
    return printed, [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


@pytest.mark.slow
def test_a_long_document_on_two_processes_that_stop_and_resume(tmp_path):
    _, want = read(tmp_path / "alone", 12, processes=1, devices=1)
    joined, first = read(tmp_path / "split", 4, processes=2, devices=2)
    resumed, second = read(tmp_path / "split", 8, processes=2, devices=2)
    _, third = read(tmp_path / "split", 12, processes=1, devices=2)
    assert "processes 2, devices 2 x 2" in joined
    assert "resumed after step 4" in resumed
    assert want[-1] < 0.75 * want[0]
    np.testing.assert_allclose(first + second + third, want, rtol=1e-4, equal_nan=False)
