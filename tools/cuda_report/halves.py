"""How the halves of an attention move their slots, by the emulator's counts."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_attn
from tools import emulator, toolkit
from tools.cuda_report import costs, paths, tile_loops
from tools.cuda_report.schedule import BENCHMARKS, Problem
from tools.preferring import preferring

COLUMNS = [
    *("Problem", "Kernel", "Rows", "Columns", "Moves of each slot", "Sectors, over the fewest"),
    *("Instructions for each tile", "Warps", "Shared KiB"),
]

# With one head, and on a grid that the emulator can run whole.
PROBLEMS = {
    "longformer": Problem(1, (2048,), 1, 64, (513,), shifts=False),
    "nat": dataclasses.replace(BENCHMARKS["nat, batch 64"].problem, batch=1, heads=1),
    "kernel 33 x 33": Problem(1, (48, 64), 1, 64, (33, 33)),
}


def launches(problem: Problem) -> dict[str, Any]:
    """Of qk, av and avt in bfloat16, on the kernels for small windows where those apply."""
    family, argument = "neighborhood", problem.kernel
    if not problem.shifts:
        before = problem.before(problem.kernel[0])
        family, argument = "windowed", (before, problem.kernel[0] - 1 - before)
    qk, av = (getattr(jax_attn, f"{family}_{half}") for half in ("qk", "av"))

    def step(x: jax.Array) -> Any:
        scores = qk(x, x, argument, fill=0.0, backend="cuda")
        out, pull_back = jax.vjp(lambda v: av(scores, v, argument, backend="cuda"), x)
        return pull_back(out)

    x = jnp.zeros((problem.batch, *problem.grid, problem.heads, problem.dim), jnp.bfloat16)
    with (
        emulator.chip(counts_conflicts=True) as launched,
        preferring(emulator.backend().module, "mma_sync", "small"),
    ):
        jax.block_until_ready(jax.jit(step)(x))
        return {toolkit.short_name(x.kernel).split()[1]: x for x in launched() if x.row_tile}


def slots(problem: Problem, role: str, launch: Any) -> int:
    """Those that a launch moves. qk and the av for small windows also move those with no key."""
    every = problem.batch * problem.heads * math.prod((*problem.grid, *problem.kernel))
    return every if role == "qk" or (role == "av" and launch.warp_rows) else problem.useful_pairs


def _for_each_tile(kernel: str) -> paths.Count:
    flow = tile_loops.flow_of(kernel)
    return paths.instructions(flow, tile_loops.tile_loops(flow)["all"])


def rows() -> Iterator[tuple[object, ...]]:
    resources = toolkit.resources(toolkit.built_module())
    for name, problem in PROBLEMS.items():
        for role, launch in launches(problem).items():
            kernel, tiles = toolkit.short_name(launch.kernel), (launch.row_tile, launch.column_tile)
            yield (
                name,
                kernel,
                *(" x ".join(map(str, tile[-len(problem.grid) :])) for tile in tiles),
                f"{launch.words / slots(problem, role, launch):.2f}",
                f"{8 * launch.sectors / launch.words:.2f}",
                "" if launch.warp_rows else _for_each_tile(kernel),
                costs.resident_warps(launch.threads, resources[kernel]["REG"], launch.shared_bytes),
                f"{launch.shared_bytes / 1024:.1f}",
            )
