"""Random blocks in bfloat16, beside a window with as many pairs and beside FlexAttention."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Iterator

from benchmarks import block_masks
from benchmarks.gpu.processes import PEER_SECONDS, Timer, in_both_modes, rows_apart
from benchmarks.peers import third_party
from benchmarks.peers.comparison import Comparison, in_jax
from benchmarks.problems import Pattern, Problem

COLUMNS = ["Block", "Pass", "Blocks, ms", "Over the window", "FlexAttention, ms", "Over ours"]

PROBLEM = dataclasses.replace(block_masks.PROBLEM, heads=16, dim=128)
SMALL = Problem(Pattern((256,), (129,), shifts=False), batch=1, heads=1, dim=16, most_calls=2)

# Of the queries' size: each side's inputs and results in both modes, and float32 copies to compare.
_ARRAYS = 50


def prepare(problem: Problem, size: int, rounds: int, mode: str) -> Timer:
    inputs, chosen = problem.inputs(), block_masks.random_blocks(problem, (size, size))
    blocks = block_masks.in_blocks(chosen, (size, size), "cuda")
    own = {
        "blocks": in_jax(blocks, inputs, mode, problem.calls),
        "window": in_jax(problem.pattern.attention, inputs, mode, problem.calls),
    }
    flex = functools.partial(third_party.flex_blocks, chosen, size, inputs, mode, problem.calls)
    peers = {"flex": flex} if importlib.util.find_spec("torch") else {}
    race = Comparison(own, peers, tolerance=0.02, peer_seconds=PEER_SECONDS)

    def cells() -> list[str]:
        times, words = race.run(rounds)
        ours = [f"{times['blocks']:.3f}", f"{times['blocks'].over(times['window']):.2f}"]
        if "flex" not in times:
            return [*ours, words.get("flex", "not run, since torch is not installed")]
        return [*ours, f"{times['flex']:.3f}", f"{times['flex'].over(times['blocks']):.2f}"]

    return cells


def rows(rounds: int, small: bool) -> Iterator[list[str]]:
    # Each process would otherwise start as many compilers as there are cores.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    problem = SMALL if small else PROBLEM
    jobs = [
        in_both_modes(
            (str(size),),
            functools.partial(prepare, problem, size, rounds),
            _ARRAYS * problem.query_bytes,
        )
        for size in (64, 128)
    ]
    return rows_apart(jobs, len(COLUMNS), small, peer_seconds=2 * PEER_SECONDS)
