"""40,960 tokens in segments of 128, with no window and with one that just holds a segment."""

from collections.abc import Iterator

import jax.numpy as jnp

from benchmarks.speed import check_agreement
from benchmarks.workloads import windowed
from jax_attn._cli.bench import timing

COLUMNS = ["Back end", "Pass", "`window=None`, ms", "`window=128`, ms", "Ratio"]

TOKENS, SEGMENT = 40_960, 128


def rows(rounds: int) -> Iterator[list[str]]:
    workload = windowed(batch=1, length=TOKENS, heads=2, dim=64, window=SEGMENT)
    # As an argument, so that finding the segments is timed too.
    inputs = {**workload.inputs, "segment_ids": jnp.arange(TOKENS)[None] // SEGMENT}
    for backend in ("cpu", "xla"):
        for mode, build in timing.MODES.items():
            programs = {w: build(workload.on(backend, window=w), inputs) for w in (None, SEGMENT)}
            if mode == "forward":
                check_agreement(f"{backend} with no window", *(run() for run in programs.values()))
            wide, narrow = timing.race(programs, rounds).values()
            yield [
                backend,
                mode,
                f"{wide:.1f}",
                f"{narrow:.1f}",
                f"{wide.median / narrow.median:.2f}",
            ]
