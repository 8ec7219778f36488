import argparse
import os

import jax

from benchmarks import against_peers, encoder, features, masked, scaling, shapes, speed, threads
from benchmarks.gpu import attention, recurrence
from jax_attn._backends import extension

CPU_TABLES = {
    "speed": speed,
    "features": features,
    "shapes": shapes,
    "scaling": scaling,
    "masked": masked,
    "threads": threads,
}
GPU_TABLES = {"gpu-attention": attention, "gpu-recurrence": recurrence}
TABLES = {**CPU_TABLES, "peers": against_peers, "encoder": encoder, **GPU_TABLES}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Prints Markdown tables. Run it on an otherwise idle machine.",
    )
    parser.add_argument(
        "--only", choices=TABLES, help="one table (default: all that need neither torch nor a GPU)"
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each program")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    if args.only in GPU_TABLES:
        if jax.default_backend() != "gpu":
            parser.error("JAX finds no GPU")
        hardware = jax.devices()[0].device_kind
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that some tables start
        jax.config.update("jax_platforms", "cpu")
        hardware = f"{os.cpu_count()} CPUs, {extension.cpu().active_instruction_set()}"
    print(f"jax {jax.__version__}, {hardware}")
    for name in [args.only] if args.only else CPU_TABLES:
        table = TABLES[name]
        print(f"\n{table.__doc__}\n\n| {' | '.join(table.COLUMNS)} |")
        print("|---" * len(table.COLUMNS) + "|")
        for row in table.rows(args.rounds):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
