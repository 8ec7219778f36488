import argparse
import runpy
import sys
from pathlib import Path

import jax

from tools import emulator


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.emulator",
        description='Runs a script with backend="cuda" served by the emulator.',
    )
    parser.add_argument(
        "--architecture",
        type=int,
        default=90,
        choices=emulator.SHARED_LIMITS,
        help="whose limits and instructions to emulate (default: 90)",
    )
    parser.add_argument(
        "-m",
        dest="is_module",
        action="store_true",
        help="run a module instead, as on a machine whose default device is the emulator",
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    args = parser.parse_args()
    if not args.is_module and not args.script.is_file():
        parser.error(f"there is no file {args.script}")

    jax.config.update("jax_platforms", "cpu")
    sys.argv = [str(args.script), *args.arguments]
    if args.is_module:
        with emulator.as_the_gpu(args.architecture):
            runpy.run_module(str(args.script), run_name="__main__")
        return
    sys.path.insert(0, str(args.script.resolve().parent))
    with emulator.chip(args.architecture):
        runpy.run_path(str(args.script), run_name="__main__")


if __name__ == "__main__":
    main()
