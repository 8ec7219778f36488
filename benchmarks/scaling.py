"""Time and memory of training, at some length and at ten times that."""

import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterator

from benchmarks import workloads
from benchmarks.workloads import Workload
from jax_attn._cli.bench import timing

COLUMNS = [
    "Operation",
    "Back end",
    "Tokens",
    "Time, ms",
    "Inputs, outputs and gradients, MiB",
    "XLA's temporaries, MiB",
    "Process's peak, MiB",
]

PROBLEMS: dict[str, tuple[int, Callable[[int], Workload]]] = {
    "windowed": (16384, lambda n: workloads.windowed(1, n, 2, 64, window=256)),
    "neighborhood": (32768, lambda n: workloads.neighborhood(1, (n // 128, 128), 2, 32, kernel=7)),
    "self-referential": (4096, lambda n: workloads.self_referential(1, n, 4, 48)),
}


def measure(problem: str, backend: str, tokens: int, rounds: int) -> list[str]:
    workload = PROBLEMS[problem][1](tokens)
    program = timing.training(workload.on(backend), workload.inputs)
    time = timing.race({"only": program}, rounds)["only"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    sizes = (program.argument_and_result_bytes, program.temporary_bytes, peak)
    return [f"{time:.1f}", *(f"{size / 2**20:.1f}" for size in sizes)]


def rows(rounds: int) -> Iterator[list[str]]:
    # XLA does not count a kernel's scratch. The peak of a fresh process does, if it is forked from
    # a small server: one that is spawned from here would start with this process's peak.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for problem, (shortest, _) in PROBLEMS.items():
            for backend in ("cpu", "xla"):
                for tokens in (shortest, 10 * shortest):
                    figures = pool.apply(measure, (problem, backend, tokens, rounds))
                    yield [problem, backend, f"{tokens:,}", *figures]
