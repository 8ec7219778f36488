"""Each workload beside the peers that are installed, whose results are checked first."""

import ctypes
import functools
import platform
from collections.abc import Callable, Iterator

from benchmarks.peers import third_party
from benchmarks.peers.comparison import Comparison, Implementation, in_jax
from benchmarks.problems import Pattern
from benchmarks.workloads import WORKLOADS
from jax_attn._cli.bench import timing

COLUMNS = ["Workload", "Pass", "Program", "Time, ms"]

PATTERNS = {
    "longformer": Pattern((4096,), (513,), shifts=False),
    "nat": Pattern((56, 56), (7, 7)),
    "video": Pattern((16, 32, 32), (7, 7, 7)),
}


def keep_freed_memory() -> None:
    """Peers make large temporaries, and faulting those in on every call can double their time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never


def rows(rounds: int) -> Iterator[list[str]]:
    keep_freed_memory()
    for name, make in WORKLOADS.items():
        workload = make()
        for mode in timing.MODES:
            plain = "tiles in plain JAX" if name in PATTERNS else "lax.scan"
            peers: dict[str, Callable[[], Implementation]] = {
                plain: functools.partial(in_jax, workload.make_peer(), workload.inputs, mode)
            }
            if name in PATTERNS:
                peers |= third_party.peers(
                    third_party.ON_CPU, PATTERNS[name], workload.inputs, mode
                )
            ours = {"jax_attn": in_jax(workload.on("cpu"), workload.inputs, mode)}
            times, others = Comparison(ours, peers, tolerance=1e-4).run(rounds)
            for program, time in {"jax_attn": f"{times['jax_attn']:.3f}", **others}.items():
                yield [name, mode, program, time]
