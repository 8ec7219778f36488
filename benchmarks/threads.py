"""The cpu back end's speed on two cores, as a multiple of its speed on one."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.processes import child
from benchmarks.workloads import WORKLOADS, Workload
from jax_attn._cli.bench import timing

COLUMNS = ["Workload", "Forward", "Training"]

_ALONE: dict[str, dict[str, Any]] = {
    "longformer": {},
    "nat": {"batch": 1, "grid": (224, 224)},
    "video": {},
}
PROBLEMS: dict[str, Callable[..., Workload]] = {
    **WORKLOADS,
    **{
        f"{name}, one example and one head": functools.partial(WORKLOADS[name], heads=1, **change)
        for name, change in _ALONE.items()
    },
}


def rows(rounds: int) -> Iterator[list[str]]:
    if not hasattr(os, "sched_setaffinity") or len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("this table needs Linux and two cores")
    with child(cores=1) as one, child(cores=2) as two:

        def speed_up(name: str, mode: str) -> float:
            for process in (one, two):
                process.compile(PROBLEMS[name], "cpu", mode)
            times = timing.race_queued({1: one.run, 2: two.run}, rounds)
            return times[1].median / times[2].median

        for name in PROBLEMS:
            yield [name, *(f"{speed_up(name, mode):.2f}" for mode in timing.MODES)]
