"""Local attention in bfloat16, beside the peers that are installed."""

import functools
from collections.abc import Iterator

from benchmarks import timing
from benchmarks.gpu.peers import PEERS
from benchmarks.gpu.problems import PROBLEMS
from benchmarks.gpu.rivals import compare, in_jax
from benchmarks.workloads import TRAINING_FLOPS, normal

COLUMNS = ["Problem", "Pass", "cuda, ms", "TFLOP/s", "Of a copy's bytes/s", "Peers, ms"]

COPY_BYTES = 2**29


def rows(rounds: int) -> Iterator[list[str]]:
    copy = in_jax(lambda x: -x, {"x": normal(0, COPY_BYTES // 4)}, "forward")
    for name, problem in PROBLEMS.items():
        pattern, inputs = problem.pattern, problem.inputs()
        for mode in timing.MODES:
            ours = in_jax(pattern.attention, inputs, mode)
            peers = {n: functools.partial(make, pattern, inputs, mode) for n, make in PEERS.items()}
            times, others = compare({"cuda": ours, "copy": copy}, peers, rounds)
            seconds, trains = times["cuda"].median, mode == "training"
            flops = problem.flops * (TRAINING_FLOPS if trains else 1)
            moved = inputs["query"].nbytes * (8 if trains else 4)
            yield [
                name,
                mode,
                f"{times['cuda']:.3f}",
                f"{flops / seconds / 1e12:.0f}",
                f"{moved / seconds / (2 * COPY_BYTES / times['copy'].median):.0%}",
                others,
            ]
