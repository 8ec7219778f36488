"""`python -m jax_attn bench`: times one problem on each back end that runs on this device."""

import argparse
import functools
import json
from collections.abc import Iterator
from typing import Any

import jax
from rich.console import Console
from rich.table import Column, Table

from jax_attn._cli.bench import problems, timing
from jax_attn._cli.errors import CommandError

_CPU_MATMUL = (timing.MATMUL_SIDE, "float32")
_ACCELERATOR_SIDE = 8192  # a smaller matmul would not fill one


def _programs(
    problem: problems.Problem, backends: list[str], skipped: dict[str, str] | None
) -> Iterator[tuple[tuple[str, str], timing.Program]]:
    """A back end that cannot run is noted in `skipped`, or is an error if there is none."""
    for backend in backends:
        operation = functools.partial(problem.operation, backend=backend)
        try:
            built = {mode: make(operation, problem.inputs) for mode, make in timing.MODES.items()}
        except ValueError as error:
            if skipped is None or backend == "xla":
                raise
            skipped[backend] = str(error)
        else:
            yield from (((backend, mode), program) for mode, program in built.items())


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    device = jax.local_devices()[0]
    native = {"cpu": ["cpu"], "gpu": ["cuda"]}.get(device.platform, [])
    backends = [*dict.fromkeys(args.backend or [*native, "xla"])]
    problem = problems.BY_NAME[args.operation](args)
    skipped: dict[str, str] = {}
    programs = dict(_programs(problem, backends, None if args.backend else skipped))

    side, dtype = _CPU_MATMUL if device.platform == "cpu" else (_ACCELERATOR_SIDE, args.dtype)
    entrants: dict[Any, timing.Program] = {"matmul": timing.matmul(side, dtype), **programs}
    times = timing.race_queued({name: p.run for name, p in entrants.items()}, args.rounds)
    matmul_rate = 2 * side**3 / times["matmul"].median

    def result(backend: str, mode: str) -> dict[str, Any]:
        seconds, spread, _ = times[backend, mode]
        flops = problem.flops * (problems.TRAINING_FLOPS if mode == "training" else 1)
        return {
            "backend": backend,
            "pass": mode,
            "seconds": seconds,
            "spread": spread,
            "useful_flops": flops,
            "flops_per_second": flops / seconds,
            "share_of_matmul": flops / seconds / matmul_rate,
            "temporary_bytes": programs[backend, mode].temporary_bytes,
        }

    own = ("command", "run", "backend", "json")
    return {
        "device": device.device_kind,
        "jax": jax.__version__,
        "problem": {name: value for name, value in vars(args).items() if name not in own},
        "matmul": {"side": side, "dtype": dtype, "flops_per_second": matmul_rate},
        "results": [result(*key) for key in programs],
        "skipped": skipped,
    }


def _print_table(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    matmul = report["matmul"]
    console.print(
        f"On {report['device']}, where a {matmul['dtype']} matmul of side {matmul['side']} runs at "
        f"{matmul['flops_per_second'] / 1e9:,.0f} GFLOP/s"
    )
    numbers = ("Time, ms", "Useful GFLOP/s", "Of the matmul", "Temporaries, MiB")
    table = Table("Back end", "Pass", *(Column(name, justify="right") for name in numbers))
    for row in report["results"]:
        table.add_row(
            row["backend"],
            row["pass"],
            f"{timing.Timing(row['seconds'], row['spread']):,.3f}",
            f"{row['flops_per_second'] / 1e9:,.1f}",
            f"{row['share_of_matmul']:.0%}",
            f"{row['temporary_bytes'] / 2**20:,.1f}",
        )
    console.print(table)
    for reason in report["skipped"].values():
        console.print(reason)


def run(args: argparse.Namespace) -> None:
    try:
        report = _measure(args)
    except (ValueError, TypeError, MemoryError, jax.errors.JaxRuntimeError) as error:
        raise CommandError(error) from None
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print_table(report)
