"""What goes wrong in one row of a GPU's speed table stays there."""

import os
import signal

import jax.numpy as jnp

from benchmarks.gpu import processes
from benchmarks.peers.comparison import Comparison, Implementation


def implementation(value):
    return Implementation(lambda: None, lambda _: None, lambda: [jnp.full(3, value)])


def test_a_peer_that_differs_breaks_or_hangs_loses_its_own_figure_alone():
    peers = {
        "differs": lambda: implementation(1.5),
        "breaks": lambda: 1 / 0,
        "hangs": signal.pause,
        "agrees": lambda: implementation(1.0),
    }
    Comparison({"ours": implementation(1.0)}, {"warms up": peers["agrees"]}, 0.02)
    times, words = Comparison({"ours": implementation(1.0)}, peers, 0.02, peer_seconds=1).run(2)
    assert [*times] == ["ours", "agrees"]
    assert words["differs"] == "FAILED, since it differs from ours by 5.0e-01"
    assert "ZeroDivisionError" in words["breaks"]
    assert "not ready in 1 s" in words["hangs"]
    assert words["agrees"].endswith("times ours")


def ends(mode):
    os._exit(3)


def raises(mode):
    return ["1"].copy if mode == "training" else 1 / 0


def works(mode):
    return ["2", "3"].copy


def test_a_problem_that_fails_or_ends_its_process_loses_its_own_rows_alone():
    jobs = {prepare.__name__: processes.Job(prepare, 0) for prepare in (ends, raises, works)}
    assert list(processes.rows_apart(jobs, 4)) == [
        ["ends", "forward", "FAILED: its process ended with 3", ""],
        ["ends", "training", "FAILED: its process ended with 3", ""],
        ["raises", "forward", "FAILED: ZeroDivisionError('division by zero')", ""],
        ["raises", "training", "1", ""],
        ["works", "forward", "2", "3"],
        ["works", "training", "2", "3"],
    ]
