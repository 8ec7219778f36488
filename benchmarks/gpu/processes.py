"""Gives each problem a process, since a fault on a GPU spoils every later call of the same one.

Compiling takes far longer than timing. So as many as the GPU's memory holds prepare at once, and
when all of those are ready they are timed one after another.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple

import jax

from benchmarks.peers.comparison import FAILED
from jax_attn._cli.bench import timing

# Gives a row's cells after its problem and pass.
Timer = Callable[[], list[str]]

# For one answer of a process. A kernel that hangs would otherwise hold up the rest for ever.
PATIENCE_SECONDS = 130.0
# For a peer to compile one mode. Both modes together leave time for ours.
PEER_SECONDS = 50.0

# What CUDA, JAX and torch take in a process that holds no array.
_PROCESS_BYTES = 3e9


class Job(NamedTuple):
    prepare: Callable[[str], Timer]  # for a mode. It must be picklable
    bytes: float  # at most, on the GPU


def _failure(reason: str) -> list[str]:
    return [f"{FAILED}: {' '.join(reason.split()):.300}"]


def _or_failure(function: Timer) -> list[str]:
    try:
        return function()
    except Exception as error:
        return _failure(repr(error))


def _serve(prepare: Callable[[str], Timer], parent: Connection) -> None:
    timers: list[Timer] = []
    for mode in timing.MODES:
        try:
            timers.append(prepare(mode))
        except Exception as error:
            timers.append(_failure(repr(error)).copy)
    parent.send([])
    for timer in timers:
        parent.recv()
        parent.send(_or_failure(timer))


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job.prepare, theirs))
        self._process.start()
        theirs.close()
        self._last_words: list[str] | None = None

    def answer(self, asks: bool) -> list[str]:
        if self._last_words is None:
            try:
                if asks:
                    self._pipe.send(None)
                if self._pipe.poll(PATIENCE_SECONDS):
                    return self._pipe.recv()
                self._last_words = _failure(f"no answer in {PATIENCE_SECONDS:.0f} s")
            except (EOFError, OSError):
                self._process.join(1)
                self._last_words = _failure(f"its process ended with {self._process.exitcode}")
            self.stop()
        return self._last_words

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _batches(jobs: Mapping[str, Job]) -> Iterator[dict[str, Job]]:
    room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", float("inf"))
    batch: dict[str, Job] = {}
    for name, job in jobs.items():
        needed = sum(each.bytes + _PROCESS_BYTES for each in [*batch.values(), job])
        if batch and (needed > room or len(batch) == os.cpu_count()):
            yield batch
            batch = {}
        batch[name] = job
    yield batch


def rows_apart(jobs: Mapping[str, Job], columns: int) -> Iterator[list[str]]:
    """Two rows for each problem, whatever happens to it."""
    for batch in _batches(jobs):
        workers = {name: _Worker(job) for name, job in batch.items()}
        try:
            for worker in workers.values():
                worker.answer(asks=False)
            for name, worker in workers.items():
                for mode in timing.MODES:
                    row = [name, mode, *worker.answer(asks=True)]
                    yield row + [""] * (columns - len(row))
                worker.stop()
        finally:
            for worker in workers.values():
                worker.stop()
