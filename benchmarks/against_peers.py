"""Each workload beside the peers that are installed, whose outputs are checked first."""

import functools
from collections.abc import Callable, Iterator

from benchmarks import libraries
from benchmarks.problems import Pattern
from benchmarks.rivals import Rival, compare, in_jax
from benchmarks.workloads import WORKLOADS
from jax_attn._cli.bench import timing

COLUMNS = ["Workload", "Pass", "Program", "Time, ms"]

PATTERNS = {
    "longformer": Pattern((4096,), (513,), shifts=False),
    "nat": Pattern((56, 56), (7, 7)),
    "video": Pattern((16, 32, 32), (7, 7, 7)),
}


def rows(rounds: int) -> Iterator[list[str]]:
    for name, make in WORKLOADS.items():
        workload = make()
        for mode in timing.MODES:
            plain = "tiles in plain JAX" if name in PATTERNS else "lax.scan"
            peers: dict[str, Callable[[], Rival]] = {
                plain: functools.partial(in_jax, workload.make_peer(), workload.inputs, mode)
            }
            if name in PATTERNS:
                peers |= libraries.peers(libraries.ON_CPU, PATTERNS[name], workload.inputs, mode)
            ours = {"jax_attn": in_jax(workload.on("cpu"), workload.inputs, mode)}
            times, others = compare(ours, peers, rounds, tolerance=1e-4)
            for program, time in {"jax_attn": f"{times['jax_attn']:.3f}", **others}.items():
                yield [name, mode, program, time]
