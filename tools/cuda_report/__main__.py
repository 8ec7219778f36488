"""What can be known of the CUDA kernels without a GPU. `make cuda-report` prints it as Markdown."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from tools import emulator, toolkit
from tools.cuda_report import costs, decoding, halves, small_windows, tile_loops
from tools.cuda_report.schedule import BENCHMARKS
from tools.preferring import preferring

Rows = Iterator[tuple[object, ...]]


def table(title: str, columns: list[str], rows: Iterable[Iterable[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def _run(step: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> None:
    rng = np.random.default_rng(0)
    jax.block_until_ready(jax.jit(step)(*(jnp.asarray(rng.normal(size=s), dtype) for s in shapes)))


def _train(operation: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> None:
    def step(*inputs: jax.Array) -> Any:
        out, pull_back = jax.vjp(operation, *inputs)
        return pull_back(out)

    _run(step, dtype, *shapes)


def _push_forward(operation: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> None:
    with jax_attn.forward_mode():
        _run(lambda *inputs: jax.jvp(operation, inputs, inputs), dtype, *shapes)


def _with_features(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array) -> jax.Array:
    return jax_attn.windowed_attention(
        q,
        k,
        v,
        20,
        relative_bias=bias,
        global_mask=np.arange(len(q)) == 7,
        dropout_rate=0.1,
        dropout_rng=jax.random.key(0),
        backend="cuda",
    )


def _train_preferring(family: str, variant: str, dtype: str, dim: int) -> None:
    attention = partial(jax_attn.windowed_attention, window=100, backend="cuda")
    with preferring(emulator.backend().module, family, variant):
        _train(attention, dtype, *[(128, 1, dim)] * 3)


def _train_small_windows(dtype: str, dim: int, has_bias: bool) -> None:
    def attention(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array) -> jax.Array:
        table = bias if has_bias else None
        return jax_attn.neighborhood_attention(q, k, v, (7, 7), relative_bias=table, backend="cuda")

    with preferring(emulator.backend().module, "mma_sync", "small"):
        _train(attention, dtype, *[(24, 24, 2, dim)] * 3, (2, 13, 13))


def _train_halves(variant: str, dtype: str, dim: int) -> None:
    def both(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        scores = jax_attn.neighborhood_qk(q, k, (7, 7), backend="cuda")
        return jax_attn.neighborhood_av(scores, v, (7, 7), backend="cuda")

    with preferring(emulator.backend().module, "mma_sync", variant):
        _train(both, dtype, *[(14, 14, 1, dim)] * 3)


def small_steps() -> Iterator[tuple[Callable[[], None], str]]:
    """With their precisions. Together they launch every kernel but a decoding step's."""
    windowed = partial(jax_attn.windowed_attention, window=20, backend="cuda")
    arithmetics = [(dtype, "default") for dtype in ("float32", "bfloat16", "float16")]
    for (dtype, precision), dim in itertools.product(
        [*arithmetics, ("float32", "highest")], (32, 64, 128, 256)
    ):
        head = (64, 1, dim)
        for way in (_train, _push_forward):
            yield partial(way, windowed, dtype, head, head, head), precision
            yield partial(way, _with_features, dtype, (64, 2, dim), head, head, (2, 41)), precision
        yield partial(_train_halves, "general", dtype, dim), precision
        if dtype != "float32" and dim in (32, 64):
            yield partial(_train_halves, "small", dtype, dim), precision
            for has_bias in (False, True):
                yield partial(_train_small_windows, dtype, dim, has_bias), precision
        if dtype != "float32" and dim in (64, 128):
            yield partial(_train_preferring, "mma_sync", "wide", dtype, dim), precision
            for variant in ("wide", "general"):
                yield partial(_train_preferring, "wgmma", variant, dtype, dim), precision
    recurrence = partial(jax_attn.self_referential_attention, backend="cuda")
    for dim in (32, 64, 96, 128):
        yield partial(_train, recurrence, "float32", (4, 1, dim), (1, dim, 3 * dim + 4)), "default"


def kernel_rows() -> Rows:
    launches = collections.defaultdict(list)
    for step, precision in small_steps():
        chip = emulator.chip(multiprocessors=1, counts_conflicts=True)
        with chip as launched, jax.default_matmul_precision(precision):
            step()
            for launch in launched():
                launches[toolkit.short_name(launch.kernel)].append(launch)

    resources = toolkit.resources(toolkit.built_module())
    for name in sorted(launches, key=lambda name: [word.zfill(3) for word in name.split()]):
        own, usage = launches[name], resources[name]
        passes, conflicts = (sum(getattr(x, n) for x in own) for n in ("wavefronts", "conflicts"))
        yield (
            name,
            max(launch.threads for launch in own),
            usage["REG"],
            usage["STACK"],
            f"{max(launch.shared_bytes for launch in own) / 1024:.1f}",
            f"{conflicts:,} of {passes:,}",
        )


def schedule_rows() -> Rows:
    resources = toolkit.resources(toolkit.built_module())
    for name, (problem, *_) in BENCHMARKS.items():
        for launch in problem.train(last_blocks=0):
            tiles = (launch.row_tile, launch.column_tile)
            kernel = toolkit.short_name(launch.kernel)
            yield (
                name,
                kernel,
                *(" x ".join(map(str, tile[-len(problem.grid) :])) for tile in tiles),
                f"{problem.issued_pairs(launch) / problem.useful_pairs:.2f}",
                costs.resident_warps(launch.threads, resources[kernel]["REG"], launch.shared_bytes),
                f"{problem.bytes_read(launch) / 2**20:,.0f}",
            )


def recurrence_rows() -> Rows:
    def places(architecture: int, dim: int, is_backward: bool) -> str:
        with emulator.chip(architecture):
            cells = emulator.controls().plan_recurrence(999, dim, is_backward)["cells"]
        return " / ".join(str(2 * count) for count in cells)

    for dim in (16, 32, 48, 64, 96, 128, 200, 256):
        yield dim, *(places(chip, dim, way) for chip in (90, 86, 75) for way in (False, True))


def main() -> None:
    table(
        "Registers are nvcc's. The rest is from an emulated H100, where the general kernels also "
        "sum a bias table's gradient.",
        ["Kernel", "Threads", "Registers", "Spilled bytes", "Shared KiB", "Conflicts, of passes"],
        kernel_rows(),
    )
    table(
        "The tiles that an H100 gets, the products that they issue for each useful one, "
        "the warps that a multiprocessor holds, and what the blocks "
        "read from the second-level cache or beyond.",
        ["Problem", "Kernel", "Rows", "Columns", "Issued", "Warps", "MiB read"],
        schedule_rows(),
    )
    table(
        "A warp's fewest and most instructions for each tile, and for each item outside that loop. "
        "An item is a block's tile of rows. Then the groups of wgmma products in flight at each "
        "barrier of the loop.",
        [
            *("Problem", "Kernel", "Tile", "Warps", "For each tile", "For each item", "In flight"),
            *("Registers", "Spilled bytes", "Shared KiB"),
        ],
        tile_loops.loop_rows(),
    )
    table(
        "Warp instructions for each query and head of nat, with the tiled kernels.",
        ["Kernel", "Tiles that a block walks", "That a warp multiplies", "For each query"],
        tile_loops.query_rows(),
    )
    table(
        "The same with the kernels for small windows, and a closer bound for the tiled ones.",
        ["Kernel", "Visits of a block", "Steps of a warp", "At most", "Tiled, at least"],
        small_windows.query_rows(),
    )
    table(
        "The halves of an attention. Sectors are those of global memory that each of a warp's "
        "instructions reaches, summed over the instructions that move slots.",
        halves.COLUMNS,
        halves.rows(),
    )
    table(
        "A decoding step of 32 heads x 128 on 4,096 keys, at batch 16. Warp instructions, of "
        f"which an H100 can issue {decoding.SLOTS_FOR_EACH_KIB:.0f} while a KiB arrives. Then a "
        "block's copies in flight, and bytes over the cache's.",
        decoding.COLUMNS,
        decoding.rows(),
    )
    table(
        "KiB of a head's matrix, and backwards its cotangent, in registers / shared / global.",
        ["D", *(f"sm_{chip} {way}" for chip in (90, 86, 75) for way in ("forward", "backward"))],
        recurrence_rows(),
    )


if __name__ == "__main__":
    main()
