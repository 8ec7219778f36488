"""What can be known of the CUDA kernels without a GPU. `make cuda-report` prints it as Markdown."""

import collections
import itertools

import jax

from tests import emulator
from tests.cuda import costs, toolkit
from tests.cuda.schedule import BENCHMARKS
from tests.support import accuracy, cases


def table(title, columns, rows):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def small_cases():
    """With their precisions. Together they launch every kernel."""
    arithmetics = [(dtype, "default") for dtype in cases.DTYPES] + [("float32", "highest")]
    features = {"bias": True, "global_mask": 0.02, "kv_heads": 1, "dropout_rate": 0.1}
    for (dtype, precision), dim in itertools.product(arithmetics, (32, 64, 128, 256)):
        options = {"batch": (1,), "dim": dim, "dtype": dtype}
        yield cases.windowed(64, 20, heads=1, **options), precision
        yield cases.windowed(64, 20, **options, **features), precision
        if dtype != "float32" and dim in (64, 128):
            yield cases.windowed(128, None, heads=1, **options), precision
    for dim in (32, 64, 96, 128):
        yield cases.self_referential(4, dim, batch=(1,), heads=1), "default"


def kernel_rows():
    launches = collections.defaultdict(list)
    for case, precision in small_cases():
        chip = emulator.chip(multiprocessors=1, counts_conflicts=True)
        with chip as launched, jax.default_matmul_precision(precision):
            accuracy.run(case, "cuda")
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


def schedule_rows():
    module = toolkit.built_module()
    resources = toolkit.resources(module)
    for name, (problem, _) in BENCHMARKS.items():
        for launch in problem.train(last_blocks=0):
            tiles = (launch.row_tile, launch.column_tile)
            kernel = toolkit.short_name(launch.kernel)
            code = toolkit.named_machine_code(module, kernel)
            loop, always = costs.main_loop(code)
            yield (
                name,
                kernel,
                *(" x ".join(map(str, tile[-len(problem.grid) :])) for tile in tiles),
                f"{problem.issued_pairs(launch) / problem.useful_pairs:.2f}",
                " to ".join(f"{len(x) / costs.products(x):.1f}" for x in (always, loop)),
                "{:,} ({:.0%})".format(*costs.before_first_product(code, problem.passes(launch))),
                costs.resident_warps(launch.threads, resources[kernel]["REG"], launch.shared_bytes),
                f"{problem.bytes_read(launch) / 2**20:,.0f}",
            )


def recurrence_rows():
    def places(architecture, dim, is_backward):
        with emulator.chip(architecture):
            cells = emulator.controls().plan_recurrence(999, dim, is_backward)["cells"]
        return " / ".join(str(2 * count) for count in cells)

    for dim in (16, 32, 48, 64, 96, 128, 200, 256):
        yield dim, *(places(chip, dim, way) for chip in (90, 86, 75) for way in (False, True))


def main():
    table(
        "Registers are nvcc's. The rest is from an emulated H100, where the general kernels also "
        "sum a bias table's gradient.",
        ["Kernel", "Threads", "Registers", "Spilled bytes", "Shared KiB", "Conflicts, of passes"],
        kernel_rows(),
    )
    table(
        "The tiles that an H100 gets, the products that they issue for each useful one, the main "
        "loop's instructions for each product, the instructions before a block's first product "
        "with their share of its all, the warps that a multiprocessor holds, and what the blocks "
        "read from the second-level cache or beyond.",
        [
            "Problem",
            "Kernel",
            "Rows",
            "Columns",
            "Issued",
            "Instructions",
            "Before the first product",
            "Warps",
            "MiB read",
        ],
        schedule_rows(),
    )
    table(
        "KiB of a head's matrix, and backwards its cotangent, in registers / shared / global.",
        ["D", *(f"sm_{chip} {way}" for chip in (90, 86, 75) for way in ("forward", "backward"))],
        recurrence_rows(),
    )


if __name__ == "__main__":
    main()
