"""Times programs against each other, whichever library they are from."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._cli.bench import timing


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


def in_jax(function: Callable[..., Array], inputs: Mapping[str, Array], mode: str) -> Rival:
    program = timing.MODES[mode](function, inputs)
    start = functools.partial(program.compiled, *program.arguments)
    return Rival(start, jax.block_until_ready, lambda: jax.tree.leaves(start())[0])


def compare(
    own: dict[str, Rival], peers: Mapping[str, Callable[[], Rival]], rounds: int, tolerance: float
) -> tuple[dict[str, timing.Timing], dict[str, str]]:
    """Times `own` beside the peers that run, whose output must be that of the first of `own`.

    Also gives each peer's time in words, or why it did not run.
    """
    ours = next(iter(own))
    want = own[ours].output().astype(jnp.float32).ravel()
    entered, words = {}, {}
    for name, make in peers.items():
        try:
            rival = make()
            error = jnp.linalg.norm(rival.output().ravel() - want) / jnp.linalg.norm(want)
        except Exception as failure:  # a peer that is absent or broken must not cost our figures
            words[name] = f"{failure!r:.100}"
            continue
        if not error < tolerance:
            raise SystemExit(f"{name} differs from {ours} by {error:.1e}")
        entered[name] = rival
    times = timing.race_queued({name: r.run for name, r in (own | entered).items()}, rounds)
    for name in entered:
        words[name] = f"{times[name]:.3f}, {times[name].median / times[ours].median:.1f} times ours"
    return times, {name: words[name] for name in peers}


def in_one_line(words: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {text}" for name, text in words.items())
