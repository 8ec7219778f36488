import argparse
import os

import jax

from benchmarks import (
    block_masks,
    chat,
    classifiers,
    decoding,
    drop_in,
    encoder,
    features,
    forward_mode,
    growth,
    halves,
    masked,
    packed,
    scaling,
    shapes,
    small_windows,
    speed,
    summary,
    threads,
)
from benchmarks.gpu import attention, choices, recurrence, tangents
from benchmarks.gpu import block_masks as gpu_block_masks
from benchmarks.gpu import decoding as gpu_decoding
from benchmarks.gpu import growth as gpu_growth
from benchmarks.gpu import halves as gpu_halves
from benchmarks.gpu import peers as gpu_peers
from benchmarks.peers import table as peers
from benchmarks.peers.comparison import FAILED
from jax_attn._dispatch import selection

CPU_TABLES = {
    "speed": speed,
    "drop-in": drop_in,
    "decoding": decoding,
    "features": features,
    "forward-mode": forward_mode,
    "packed": packed,
    "shapes": shapes,
    "small-windows": small_windows,
    "scaling": scaling,
    "growth": growth,
    "masked": masked,
    "threads": threads,
}
GPU_TABLES = {
    "gpu-attention": attention,
    "gpu-peers": gpu_peers,
    "gpu-block-masks": gpu_block_masks,
    "gpu-choices": choices,
    "gpu-decoding": gpu_decoding,
    "gpu-growth": gpu_growth,
    "gpu-halves": gpu_halves,
    "gpu-recurrence": recurrence,
    "gpu-tangents": tangents,
}
TABLES = {
    **CPU_TABLES,
    "peers": peers,
    "halves": halves,
    "block-masks": block_masks,
    "encoder": encoder,
    "classifiers": classifiers,
    "chat": chat,
    "summary": summary,
    **GPU_TABLES,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Prints Markdown tables. Run it on an otherwise idle machine.",
    )
    parser.add_argument(
        "--only", choices=TABLES, help="one table (default: all that need neither torch nor a GPU)"
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each program")
    parser.add_argument("--small", action="store_true", help="a GPU table at an emulator's sizes")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    if args.small and args.only not in GPU_TABLES:
        parser.error(f"--small is for {', '.join(GPU_TABLES)}")

    if args.only in GPU_TABLES:
        # Several processes share the GPU, and as many prepare at once as that fraction holds.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names together
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
        if selection.choose(None, selection.platform_of(), "float16").name != "cuda":
            parser.error("JAX finds no GPU that the kernels run on")
        hardware = jax.devices()[0].device_kind
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that some tables start
        jax.config.update("jax_platforms", "cpu")
        if selection.CPU.failure:
            parser.error(selection.CPU.failure)
        hardware = f"{os.cpu_count()} CPUs, {selection.CPU.module.active_instruction_set()}"
    print(f"jax {jax.__version__}, {hardware}")
    failures = 0
    for name in [args.only] if args.only else CPU_TABLES:
        table = TABLES[name]
        print(f"\n{table.__doc__}\n\n| {' | '.join(table.COLUMNS)} |")
        print("|---" * len(table.COLUMNS) + "|")
        for row in table.rows(args.rounds, *([args.small] if name in GPU_TABLES else [])):
            print(f"| {' | '.join(row)} |", flush=True)
            failures += any(FAILED in cell for cell in row)
    if failures:
        raise SystemExit(f"{failures} of the rows failed.")


if __name__ == "__main__":
    main()
