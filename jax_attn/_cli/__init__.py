"""`python -m jax_attn`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from jax_attn._cli import bench, doctor
from jax_attn._cli.bench.options import add_operations
from jax_attn._cli.errors import CommandError
from jax_attn._cli.values import at_least
from jax_attn._core import extras
from jax_attn._dispatch.calls import BackendName


def _demo(args: argparse.Namespace) -> None:
    try:
        extras.require("demo", "optax", "PIL", *([] if args.image else ["matplotlib"]))
    except ModuleNotFoundError as error:
        raise CommandError(error) from None
    from jax_attn._cli import demo

    size = demo.batches.SMALL if args.small else demo.batches.FULL
    demo.run(args.steps, args.text, args.image, args.backend, size)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jax_attn")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train one small model with each kind of attention"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--steps", type=at_least(1), default=600, metavar="N", help="for each model (default: 600)"
    )
    demo.add_argument(
        "--text", type=Path, metavar="FILE", help="text to model (default: Python's manual)"
    )
    demo.add_argument(
        "--image", type=Path, metavar="FILE", help="picture to denoise (default: a photograph)"
    )
    demo.add_argument("--backend", choices=get_args(BackendName), help="(default: the fastest)")
    demo.add_argument("--small", action="store_true", help="tiny batches, for a slow device")
    demo.set_defaults(run=_demo)

    summary = "time a problem on each back end that runs on this device"
    timer = commands.add_parser("bench", help=summary, description=summary)
    add_operations(timer)
    timer.set_defaults(run=bench.run)

    summary = "describe this installation, and check its kernels on this machine's devices"
    checker = commands.add_parser("doctor", help=summary, description=summary)
    checker.set_defaults(run=lambda args: doctor.run())
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except CommandError as error:
        print(f"jax_attn {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
