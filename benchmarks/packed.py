"""Three ways to attend within runs of 128 tokens, and two to attend within a window."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp

from benchmarks.speed import check_agreement
from benchmarks.workloads import Workload, windowed
from jax_attn._cli.bench import timing

COLUMNS = ["With `window=None`", "Beside", "Back end", "Forward", "Training"]

TOKENS, REACH = 40_960, 128


def _with_range(workload: Workload, backend: str) -> Callable[..., Any]:
    def attend(start: Any, stop: Any, **qkv: Any) -> Any:
        return workload.on(backend, window=None, key_range=(start, stop))(**qkv)

    return attend


def rows(rounds: int) -> Iterator[list[str]]:
    workload, at = windowed(1, TOKENS, heads=2, dim=64, window=REACH), jnp.arange(TOKENS)[None]
    # As arguments, so that finding the segments is timed too.
    qkv, ids, start = workload.inputs, {"segment_ids": at // REACH}, at // REACH * REACH
    for backend in ("cpu", "xla"):
        segments, ranged = (workload.on(backend), qkv | ids), _with_range(workload, backend)
        pairs = {
            ("`segment_ids`", "the same with `window=128`"): (
                (workload.on(backend, window=None), qkv | ids),
                segments,
            ),
            ("`key_range` of those segments", "`segment_ids` with `window=128`"): (
                (ranged, qkv | {"start": start, "stop": start + REACH}),
                segments,
            ),
            ("`key_range` of a window", "`window=128`"): (
                (ranged, qkv | {"start": at - REACH, "stop": at + REACH + 1}),
                (workload.on(backend), qkv),
            ),
        }
        for names, calls in pairs.items():
            ratios = []
            for mode, build in timing.MODES.items():
                programs = {i: build(*call) for i, call in enumerate(calls)}
                if mode == "forward":
                    check_agreement(names[0], *(run() for run in programs.values()))
                first, second = timing.race(programs, rounds).values()
                ratios.append(f"{first.over(second):.2f}")
            yield [*names, backend, *ratios]
