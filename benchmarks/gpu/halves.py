"""`qk` and then `av` in bfloat16, with nothing between them, beside the fused operation."""

import functools
import math
from collections.abc import Iterator

from jax import Array

import jax_attn
from benchmarks.gpu import attention
from benchmarks.gpu.processes import Timer, in_both_modes, rows_apart
from benchmarks.peers.comparison import Comparison, in_jax
from benchmarks.problems import Pattern, Problem

COLUMNS = ["Problem", "Pass", "Both halves, ms", "Fused, ms", "Times fused", "Slots, GB/s"]

# Those whose scores take under a gigabyte.
_NAMES = ("longformer", "nat", "sequence")


def _both(pattern: Pattern, query: Array, key: Array, value: Array) -> Array:
    if pattern.shifts:
        scores = jax_attn.neighborhood_qk(query, key, pattern.kernel, backend="cuda")
        return jax_attn.neighborhood_av(scores, value, pattern.kernel, backend="cuda")
    scores = jax_attn.windowed_qk(query, key, pattern.window, backend="cuda")
    return jax_attn.windowed_av(scores, value, pattern.window, backend="cuda")


def _score_bytes(problem: Problem) -> int:
    pattern = problem.pattern
    return 4 * problem.batch * problem.heads * math.prod((*pattern.grid, *pattern.kernel))


def prepare(problem: Problem, rounds: int, mode: str) -> Timer:
    pattern, inputs = problem.pattern, problem.inputs()
    own = {
        "halves": in_jax(functools.partial(_both, pattern), inputs, mode, problem.calls),
        "fused": in_jax(pattern.attention, inputs, mode, problem.calls),
    }
    race = Comparison(own, {}, tolerance=0)

    def cells() -> list[str]:
        times, _ = race.run(rounds)
        halves, fused = times["halves"], times["fused"]
        moved = _score_bytes(problem) * (6 if mode == "training" else 2)
        return [
            *(f"{halves:.3f}", f"{fused:.3f}"),
            *(f"{halves.median / fused.median:.1f}", f"{moved / halves.median / 1e9:.0f}"),
        ]

    return cells


def rows(rounds: int, small: bool) -> Iterator[list[str]]:
    problems = attention.problems(small)
    jobs = [
        in_both_modes(
            (name,),
            functools.partial(prepare, problems[name], rounds),
            # XLA may keep the scores and their gradient for every call in a program.
            2 * problems[name].calls * _score_bytes(problems[name]),
        )
        for name in _NAMES
    ]
    return rows_apart(jobs, len(COLUMNS), small)
