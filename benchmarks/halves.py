"""An attention's two halves, beside the fused call and beside gathered tiles."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array

import jax_attn
from benchmarks.peers import plain_jax, third_party
from benchmarks.peers.comparison import Comparison, in_jax
from benchmarks.peers.table import keep_freed_memory
from benchmarks.problems import Pattern, Problem
from jax_attn._cli.bench import timing
from jax_attn._dispatch.calls import BackendName

COLUMNS = [
    "Workload",
    "Pass",
    "Fused, ms",
    "Both halves, ms",
    "Over fused",
    "With a softmax, ms",
    "Tiles in JAX",
    "Tiles in PyTorch",
]

PROBLEMS = {
    "nat": Problem(Pattern((56, 56), (7, 7)), batch=8, heads=2, dim=32),
    "video": Problem(Pattern((16, 32, 32), (7, 7, 7)), batch=1, heads=2, dim=64),
    "window=64": Problem(Pattern((4096,), (129,), shifts=False), batch=1, heads=12, dim=64),
}


def halves(
    pattern: Pattern, backend: BackendName, between: Callable[[Array], Array] = lambda x: x
) -> Callable[..., Array]:
    def both(query: Array, key: Array, value: Array) -> Array:
        if pattern.shifts:
            scores = jax_attn.neighborhood_qk(query, key, pattern.kernel, backend=backend)
            return jax_attn.neighborhood_av(between(scores), value, pattern.kernel, backend=backend)
        scores = jax_attn.windowed_qk(query, key, pattern.window, backend=backend)
        return jax_attn.windowed_av(between(scores), value, pattern.window, backend=backend)

    return both


def rows(rounds: int) -> Iterator[list[str]]:
    keep_freed_memory()
    for name, problem in PROBLEMS.items():
        pattern, inputs = problem.pattern, problem.inputs("float32")
        tiles = plain_jax.gathered_tiles(pattern.grid, pattern.kernel[0], pattern.shifts)
        for mode in timing.MODES:
            own = {
                "softmax": in_jax(halves(pattern, "cpu", jax.nn.softmax), inputs, mode),
                "halves": in_jax(halves(pattern, "cpu"), inputs, mode),
                "fused": in_jax(functools.partial(pattern.attention, "cpu"), inputs, mode),
            }
            peers: dict[str, Any] = {
                "jax": functools.partial(in_jax, tiles, inputs, mode),
                "torch": functools.partial(third_party.unfused_tiles, pattern, inputs, mode, 1),
            }
            times, words = Comparison(own, peers, tolerance=1e-4).run(rounds)
            yield [
                name,
                mode,
                f"{times['fused']:.1f}",
                f"{times['halves']:.1f}",
                f"{times['halves'].over(times['fused']):.2f}",
                f"{times['softmax']:.1f}",
                *words.values(),
            ]
