"""The self-referential recurrence in float32, beside a checkpointed `lax.scan`."""

import functools
from collections.abc import Iterator

from benchmarks.rivals import compare, in_jax, in_one_line
from benchmarks.workloads import self_referential
from jax_attn._cli.bench import timing

COLUMNS = ["Batch x length x heads x D", "Pass", "cuda, ms", "Peer, ms"]
PROBLEMS = [(20, 512, 8, 96), (20, 512, 16, 48)]


def rows(rounds: int) -> Iterator[list[str]]:
    for shape in PROBLEMS:
        workload = self_referential(*shape)
        for mode in timing.MODES:
            ours = in_jax(workload.on("cuda"), workload.inputs, mode)
            scan = functools.partial(in_jax, workload.make_peer(), workload.inputs, mode)
            times, others = compare({"cuda": ours}, {"lax.scan": scan}, rounds, tolerance=0.02)
            yield [" x ".join(map(str, shape)), mode, f"{times['cuda']:.3f}", in_one_line(others)]
