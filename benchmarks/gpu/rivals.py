"""Times programs that queue their work on a GPU, whichever library they are from."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import timing

# One run may take less time than waiting for it does, so runs are queued for about this long.
QUEUE_SECONDS = 0.02


@dataclass(frozen=True)
class Rival:
    """`start` queues one run and gives its results, and `wait` returns when the queue is empty."""

    start: Callable[[], Any]
    wait: Callable[[Any], Any]
    output: Callable[[], Array]

    def run(self, times: int) -> None:
        for _ in range(times):
            results = self.start()
        self.wait(results)

    def runs_to_queue(self) -> int:
        self.run(1)
        start = time.perf_counter()
        self.run(1)
        return max(int(QUEUE_SECONDS / (time.perf_counter() - start)), 1)


def in_jax(function: Callable[..., Array], inputs: Mapping[str, Array], mode: str) -> Rival:
    program = timing.MODES[mode](function, inputs)
    start = functools.partial(program.compiled, *program.arguments)
    return Rival(start, jax.block_until_ready, lambda: jax.tree.leaves(start())[0])


def _race(rivals: dict[str, Rival], rounds: int) -> dict[str, timing.Timing]:
    counts = {name: rival.runs_to_queue() for name, rival in rivals.items()}
    queues = {name: functools.partial(rival.run, counts[name]) for name, rival in rivals.items()}
    times = timing.race(queues, rounds)
    return {name: time._replace(median=time.median / counts[name]) for name, time in times.items()}


def compare(
    own: dict[str, Rival], peers: Mapping[str, Callable[[], Rival]], rounds: int
) -> tuple[dict[str, timing.Timing], str]:
    """Times `own` beside the peers that run, whose output must be that of `own["cuda"]`.

    Also gives each peer's time in words, or why it did not run.
    """
    want = own["cuda"].output().astype(jnp.float32).ravel()
    entered, words = {}, {}
    for name, make in peers.items():
        try:
            rival = make()
            error = jnp.linalg.norm(rival.output().ravel() - want) / jnp.linalg.norm(want)
        except Exception as failure:  # a peer that is absent or broken must not cost our figures
            words[name] = f"{failure!r:.80}"
            continue
        if not error < 0.02:
            raise SystemExit(f"{name} differs from the cuda back end by {error:.1e}")
        entered[name] = rival
    times = _race({**own, **entered}, rounds)
    for name in entered:
        words[name] = (
            f"{times[name]:.3f}, {times[name].median / times['cuda'].median:.1f} times ours"
        )
    return times, "; ".join(f"{name}: {words[name]}" for name in peers)
