"""Programs that live in processes of their own, and can still take turns."""

import contextlib
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple

from benchmarks.workloads import Workload
from jax_attn._cli.bench import timing

_program: timing.Program  # in a child


class Memory(NamedTuple):
    """Bytes. XLA does not count a kernel's scratch, and the process's peak does."""

    arguments_and_results: int
    temporaries: int
    peak: int


def _keep_to(cores: Sequence[int]) -> None:
    """XLA sizes its pool of threads by this when it starts."""
    os.sched_setaffinity(0, cores)


def _compile(make: Callable[[], Workload], backend: str, mode: str) -> None:
    global _program
    workload = make()
    _program = timing.MODES[mode](workload.on(backend), workload.inputs)


def _run(times: int) -> None:
    for _ in range(times):
        _program()


def _rate(seconds: float) -> float:
    _program()
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        _program()
        runs += 1
    return runs / elapsed


def _memory() -> Memory:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return Memory(_program.argument_and_result_bytes, _program.temporary_bytes, peak)


class Child(NamedTuple):
    process: ProcessPoolExecutor

    def compile(self, make: Callable[[], Workload], backend: str, mode: str) -> None:
        self.process.submit(_compile, make, backend, mode).result()

    def run(self, times: int = 1) -> None:
        self.process.submit(_run, times).result()

    def rate(self, seconds: float) -> Future[float]:
        """Runs a second, over at least so long."""
        return self.process.submit(_rate, seconds)

    def memory(self) -> Memory:
        return self.process.submit(_memory).result()


@contextlib.contextmanager
def child(cores: Sequence[int] | None = None) -> Iterator[Child]:
    # Forked from a small server: a process that is spawned from here would start with our peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        if cores is not None:
            process.submit(_keep_to, cores).result()
        yield Child(process)
