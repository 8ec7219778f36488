"""Runs one training step of a few of the tables' problems, for a profiler to watch."""

import argparse

from benchmarks.gpu import attention, recurrence
from jax_attn._cli.bench import timing


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu.hot_kernels", description=__doc__
    )
    parser.add_argument("--small", action="store_true", help="sizes that an emulator can run")
    small = parser.parse_args().small
    # Each has a head_dim of its own, and so kernels of its own.
    for name in ("causal", "longformer", "nat"):
        problem = attention.problems(small)[name]
        timing.training(problem.pattern.attention, problem.inputs())()
    for make in recurrence.problems(small).values():
        workload = make()
        timing.training(workload.on("cuda"), workload.inputs)()


if __name__ == "__main__":
    main()
