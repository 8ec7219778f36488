"""Each workload on both back ends and in plain JAX, as a share of a matmul's FLOP/s."""

from collections.abc import Iterator

import jax

from benchmarks.peers.comparison import largest_error
from benchmarks.workloads import WORKLOADS
from jax_attn._cli.bench import timing
from jax_attn._cli.bench.problems import TRAINING_FLOPS

COLUMNS = [
    "Workload",
    "Pass",
    "cpu, ms",
    "xla, ms",
    "Plain JAX, ms",
    "Matmul, GFLOP/s",
    "cpu's share",
]


def check_agreement(name: str, got: object, want: object) -> None:
    error = largest_error(jax.tree.leaves(got), jax.tree.leaves(want))
    if not error < 1e-4:
        raise SystemExit(f"{name} differs from the cpu back end by {error:.1e}")


def rows(rounds: int) -> Iterator[list[str]]:
    matmul = timing.matmul()
    for name, make in WORKLOADS.items():
        workload = make()
        implementations = {
            "cpu": workload.on("cpu"),
            "xla": workload.on("xla"),
            "peer": workload.make_peer(),
        }
        for mode, build in timing.MODES.items():
            programs = {
                implementation: build(f, workload.inputs)
                for implementation, f in implementations.items()
            }
            for implementation in ("xla", "peer"):
                check_agreement(
                    f"{name} on {implementation}", programs[implementation](), programs["cpu"]()
                )
            times = timing.race({"matmul": matmul, **programs}, rounds)
            peak = timing.MATMUL_FLOPS / times["matmul"].median
            flops = workload.flops * (TRAINING_FLOPS if mode == "training" else 1)
            share = flops / times["cpu"].median / peak
            yield [
                name,
                mode,
                *(f"{times[r]:.1f}" for r in implementations),
                f"{peak / 1e9:.0f}",
                f"{share:.0%}",
            ]
