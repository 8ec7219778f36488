"""Local attention in bfloat16, beside the peers that are installed."""

from collections.abc import Iterator

from benchmarks import libraries
from benchmarks.problems import Pattern, Problem
from benchmarks.rivals import compare, in_jax, in_one_line
from benchmarks.workloads import normal
from jax_attn._cli.bench import timing
from jax_attn._cli.bench.problems import TRAINING_FLOPS

COLUMNS = ["Problem", "Pass", "cuda, ms", "TFLOP/s", "Of a copy's bytes/s", "Peers, ms"]

PROBLEMS = {
    "sequence": Problem(Pattern((32768,), (2048,)), 1, 1, 128),
    "causal": Problem(Pattern((16384,), (4096,), shifts=False, is_causal=True), 1, 16, 128),
    "longformer": Problem(Pattern((4096,), (513,), shifts=False), 1, 12, 64),
    "nat": Problem(Pattern((56, 56), (7, 7)), 64, 2, 32),
    "image": Problem(Pattern((256, 256), (80, 80)), 1, 24, 128),
    "clip": Problem(Pattern((30, 48, 80), (18, 24, 24)), 1, 24, 128),
}
COPY_BYTES = 2**29


def rows(rounds: int) -> Iterator[list[str]]:
    copy = in_jax(lambda x: -x, {"x": normal(0, COPY_BYTES // 4)}, "forward")
    for name, problem in PROBLEMS.items():
        pattern, inputs = problem.pattern, problem.inputs()
        for mode in timing.MODES:
            ours = in_jax(pattern.attention, inputs, mode)
            peers = libraries.peers(libraries.ON_GPU, pattern, inputs, mode)
            times, others = compare({"cuda": ours, "copy": copy}, peers, rounds, tolerance=0.02)
            seconds, trains = times["cuda"].median, mode == "training"
            flops = problem.flops * (TRAINING_FLOPS if trains else 1)
            moved = inputs["query"].nbytes * (8 if trains else 4)
            yield [
                name,
                mode,
                f"{times['cuda']:.3f}",
                f"{flops / seconds / 1e12:.0f}",
                f"{moved / seconds / (2 * COPY_BYTES / times['copy'].median):.0%}",
                in_one_line(others),
            ]
