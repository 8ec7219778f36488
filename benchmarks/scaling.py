"""Time and memory of training, at some length and at ten times that."""

import functools
from collections.abc import Callable, Iterator

from benchmarks import workloads
from benchmarks.processes import child
from benchmarks.workloads import Workload
from jax_attn._cli.bench import timing

COLUMNS = [
    "Operation",
    "Back end",
    "Tokens",
    "Time, ms",
    "Ratio",
    "Inputs, outputs and gradients, MiB",
    "XLA's temporaries, MiB",
    "Process's peak, MiB",
]


def _image(tokens: int) -> Workload:
    return workloads.neighborhood(1, (tokens // 128, 128), 2, 32, kernel=7)


PROBLEMS: dict[str, tuple[int, Callable[[int], Workload]]] = {
    "windowed": (16384, functools.partial(workloads.windowed, 1, heads=2, dim=64, window=256)),
    "neighborhood": (32768, _image),
    "self-referential": (4096, functools.partial(workloads.self_referential, 1, heads=4, dim=48)),
}


def rows(rounds: int) -> Iterator[list[str]]:
    for problem, (tokens, make) in PROBLEMS.items():
        for backend in ("cpu", "xla"):
            with child() as short, child() as long:
                short.compile(functools.partial(make, tokens), backend, "training")
                long.compile(functools.partial(make, 10 * tokens), backend, "training")
                times = timing.race({"short": short.run, "long": long.run}, rounds)
                sizes = zip(short.memory(), long.memory(), strict=True)
            yield [
                problem,
                backend,
                f"{tokens:,} / {10 * tokens:,}",
                f"{times['short']:.0f} / {times['long']:.0f}",
                f"{times['long'].median / times['short'].median:.1f}",
                *(f"{a / 2**20:.1f} / {b / 2**20:.1f}" for a, b in sizes),
            ]
