"""Times this build beside another, such as an earlier commit's, in turns on one machine.

Each build runs in a process of its own, which compiles a problem and then times it on request. The
problems are this clone's, so they use only what both builds have.
"""

import argparse
import dataclasses
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from benchmarks import classifiers
from benchmarks.workloads import WORKLOADS, Workload, normal
from jax_attn._cli.bench import timing
from jax_attn.models import NAT, NATConfig

SECONDS = 0.2  # of runs, in each turn
_MODULE = "benchmarks.builds"


def _with_mask() -> Workload:
    nat = WORKLOADS["nat"]()
    real = np.random.default_rng(0).random(nat.inputs["query"].shape[:-2]) < 0.95
    return dataclasses.replace(nat, operation=functools.partial(nat.operation, token_mask=real))


def _with_additional_keys() -> Workload:
    nat = WORKLOADS["nat"]()
    batch, *_, heads, dim = nat.inputs["query"].shape
    keys, values = normal(3, 2, batch, 5, heads, dim)
    additional = {"additional_keys": keys, "additional_values": values}
    return dataclasses.replace(nat, inputs=nat.inputs | additional)


def _operation(make: Callable[[], Workload], mode: str) -> timing.Program:
    workload = make()
    return timing.MODES[mode](workload.on("cpu"), workload.inputs)


def _nat_tiny(mode: str) -> timing.Program:
    model = NAT(NATConfig.published("nat-tiny", drop_path_rate=0.0), rngs=nnx.Rngs(0))
    return classifiers.ours(model, normal(0, classifiers.BATCH, 224, 224, 3), mode)


_OPERATIONS: dict[str, Callable[[], Workload]] = WORKLOADS | {
    "nat-7x7": functools.partial(WORKLOADS["nat"], grid=(7, 7), heads=16),
    "nat-masked": _with_mask,
    "nat-additional": _with_additional_keys,
    "window-16": functools.partial(WORKLOADS["longformer"], window=16),
}
PROBLEMS: dict[str, Callable[[str], timing.Program]] = {
    **{name: functools.partial(_operation, make) for name, make in _OPERATIONS.items()},
    "nat-tiny": _nat_tiny,
}


def _seconds(program: timing.Program, runs: int) -> float:
    start = time.perf_counter()
    program.run(runs)
    return (time.perf_counter() - start) / runs


def serve() -> None:
    """Answers each line that names a problem and a pass with the seconds of one run."""
    jax.config.update("jax_platforms", "cpu")
    compile_once = functools.lru_cache(1)(lambda name, mode: PROBLEMS[name](mode))
    for line in sys.stdin:
        program = compile_once(*line.split())
        program()  # the other process has emptied the caches
        print(_seconds(program, max(int(SECONDS / _seconds(program, 1)), 1)), flush=True)


def _start(python: str) -> subprocess.Popen[str]:
    # Each Python imports the jax_attn that it has installed, and only then finds this clone.
    root = str(Path(__file__).parents[1])
    code = (
        f"import jax_attn, sys; sys.path.insert(0, {root!r}); import {_MODULE}; {_MODULE}.serve()"
    )
    return subprocess.Popen(
        [python, "-I", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _ask(build: subprocess.Popen[str], name: str, mode: str) -> float:
    assert build.stdin
    assert build.stdout
    print(name, mode, file=build.stdin, flush=True)
    if not (answer := build.stdout.readline()):
        raise SystemExit(f"One of the builds could not run {name}.")
    return float(answer)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.builds", description=__doc__)
    parser.add_argument("python", help="that of an environment in which the other is installed")
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=PROBLEMS, help="problems")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each build")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(
        "| Problem | Pass | This build, ms | The other, ms | Times as fast |\n" + "|---" * 5 + "|"
    )
    with _start(sys.executable) as ours, _start(args.python) as theirs:
        for name in args.only:
            for mode in timing.MODES:
                turns = [[_ask(x, name, mode) for x in (ours, theirs)] for _ in range(args.rounds)]
                own, other = np.median(turns, 0) * 1e3
                gain = statistics.median(b / a for a, b in turns)
                print(f"| {name} | {mode} | {own:.4g} | {other:.4g} | {gain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
