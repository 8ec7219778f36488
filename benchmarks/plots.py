"""Draws training's time and memory by length and by window: `python -m benchmarks.plots FILE`."""

import argparse
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks import workloads
from jax_attn._cli.bench import timing

HEADS, DIM, ROUNDS = 1, 64, 5
LENGTHS, WINDOW = [1024 * 4**i for i in range(5)], 256
WINDOWS, LENGTH = [16, 64, 256, 1024], 4096
DENSE, LONGEST_DENSE = "jax.nn.dot_product_attention", 4096
NAMES = {"cpu": 'jax_attn, "cpu"', "xla": 'jax_attn, "xla"', DENSE: DENSE}


def measure(length: int, window: int) -> dict[str, tuple[float, float]]:
    """Milliseconds, and the MiB of inputs, results and temporaries."""
    workload = workloads.windowed(1, length, HEADS, DIM, window)
    functions = {backend: workload.on(backend) for backend in ("cpu", "xla")}
    if length <= LONGEST_DENSE:
        functions[DENSE] = functools.partial(jax.nn.dot_product_attention, local_window_size=window)
    programs = {name: timing.training(f, workload.inputs) for name, f in functions.items()}
    times = timing.race(programs, ROUNDS)
    return {
        name: (times[name].median * 1e3, (p.argument_and_result_bytes + p.temporary_bytes) / 2**20)
        for name, p in programs.items()
    }


def draw(
    axes: Any, label: str, points: Sequence[tuple[int, dict[str, tuple[float, float]]]]
) -> None:
    for name, legend in NAMES.items():
        xs, *curves = np.transpose([(x, *found[name]) for x, found in points if name in found])
        for ax, unit, curve in zip(axes, ("ms", "MiB"), curves, strict=True):
            ax.loglog(xs, curve, "o-", label=legend)
            ax.set(xlabel=label, ylabel=unit)
    for ax in axes:
        ticks = [x for x, _ in points]
        ax.set_xticks(ticks, [f"{x // 1024}k" if x >= 1024 else str(x) for x in ticks])
        ax.xaxis.minorticks_off()
        ax.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plots", description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    jax.config.update("jax_platforms", "cpu")

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    axes = figure.subplots(1, 4)
    draw(axes[:2], f"tokens, with window={WINDOW}", [(n, measure(n, WINDOW)) for n in LENGTHS])
    draw(axes[2:], f"window, on {LENGTH:,} tokens", [(w, measure(LENGTH, w)) for w in WINDOWS])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(
        f"Windowed attention, forward and backward: {HEADS} head of {DIM} in float32, on "
        f"{os.cpu_count()} CPU cores"
    )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
