"""Times programs against each other, whichever library they are from."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._cli.bench import timing


@dataclass(frozen=True)
class Rival:
    """`start` queues one run and gives its results, and `wait` returns when the queue is empty.

    `results` gives the output and, in training, the gradients in the order of their inputs' names.
    """

    start: Callable[[], Any]
    wait: Callable[[Any], Any]
    results: Callable[[], Sequence[Array]]

    def run(self, times: int) -> None:
        for _ in range(times):
            results = self.start()
        self.wait(results)


def in_jax(function: Callable[..., Array], inputs: Mapping[str, Array], mode: str) -> Rival:
    program = timing.MODES[mode](function, inputs)
    start = functools.partial(program.compiled, *program.arguments)
    return Rival(start, jax.block_until_ready, lambda: jax.tree.leaves(start()))


def largest_error(got: Sequence[Array], want: Sequence[Array]) -> float:
    """Relative, in L2 norm. NaN if any is."""
    errors = []
    for a, b in zip(got, want, strict=True):
        a, b = (x.astype(jnp.float32).ravel() for x in (a, b))
        errors.append(jnp.linalg.norm(a - b) / jnp.linalg.norm(b))
    return float(jnp.stack(errors).max())


def compare(
    own: dict[str, Rival], peers: Mapping[str, Callable[[], Rival]], rounds: int, tolerance: float
) -> tuple[dict[str, timing.Timing], dict[str, str]]:
    """Times `own` beside the peers that run, whose results must be those of the first of `own`.

    Also gives each peer's time in words, or why it did not run.
    """
    ours = next(iter(own))
    want = own[ours].results()
    entered, words = {}, {}
    for name, make in peers.items():
        try:
            rival = make()
            error = largest_error(rival.results(), want)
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
