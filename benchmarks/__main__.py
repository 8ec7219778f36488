import argparse
import os

import jax

from benchmarks import features, scaling, speed
from jax_attn._backends import extension

TABLES = {"speed": speed, "features": features, "scaling": scaling}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Prints Markdown tables. Run it on an otherwise idle machine.",
    )
    parser.add_argument("--only", choices=TABLES, help="one table instead of all")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each program")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    instruction_set = extension.cpu().active_instruction_set()
    print(f"jax {jax.__version__}, {os.cpu_count()} CPUs, {instruction_set}")
    for name in [args.only] if args.only else TABLES:
        table = TABLES[name]
        print(f"\n{table.__doc__}\n\n| {' | '.join(table.COLUMNS)} |")
        print("|---" * len(table.COLUMNS) + "|")
        for row in table.rows(args.rounds):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
