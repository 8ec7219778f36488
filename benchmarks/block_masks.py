"""Random blocks, 1,024 keys for each of 16,384 queries, beside `window=512` and FlexAttention."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from benchmarks.peers import third_party
from benchmarks.peers.comparison import Comparison, in_jax
from benchmarks.peers.table import keep_freed_memory
from benchmarks.problems import Pattern, Problem
from jax_attn._cli.bench import timing
from jax_attn._dispatch.calls import BackendName

COLUMNS = ["Block", "Pass", "Window, ms", "Blocks, ms", "Over the window", "FlexAttention"]

PROBLEM = Problem(Pattern((16384,), (1025,), shifts=False), batch=1, heads=4, dim=64)
SIZES = [(128, 128), (64, 64), (32, 32), (16, 16), (8, 8), (1, 64)]


def random_blocks(problem: Problem, size: tuple[int, int]) -> Array:
    """Chooses as many keys for each query as the problem's window has, anew for each head."""
    (length,), (keys,) = problem.pattern.grid, problem.pattern.kernel
    shape = (problem.batch, problem.heads, length // size[0], length // size[1])
    first = np.broadcast_to(np.arange(shape[-1]) < max(keys // size[1], 1), shape)
    return jnp.asarray(np.random.default_rng(0).permuted(first, axis=-1))


def in_blocks(chosen: Array, size: tuple[int, int], backend: BackendName) -> Callable[..., Array]:
    def attention(query: Array, key: Array, value: Array) -> Array:
        mask = jax.lax.optimization_barrier(chosen)  # as if the model had just chosen it
        return jax_attn.windowed_attention(
            query, key, value, None, block_mask=mask, block_size=size, backend=backend
        )

    return attention


def rows(rounds: int) -> Iterator[list[str]]:
    keep_freed_memory()
    inputs, window = PROBLEM.inputs("float32"), functools.partial(PROBLEM.pattern.attention, "cpu")
    for size in SIZES:
        chosen = random_blocks(PROBLEM, size)
        for mode in timing.MODES:
            own = {
                "blocks": in_jax(in_blocks(chosen, size, "cpu"), inputs, mode),
                "window": in_jax(window, inputs, mode),
            }
            flex = functools.partial(third_party.flex_blocks, chosen, size[0], inputs, mode, 1)
            # On a CPU it has no backward pass.
            peers = {"flex": flex} if mode == "forward" and min(size) >= 16 else {}
            times, words = Comparison(own, peers, tolerance=1e-4).run(rounds)
            yield [
                " x ".join(map(str, size)),
                mode,
                f"{times['window']:.0f}",
                f"{times['blocks']:.0f}",
                f"{times['blocks'].over(times['window']):.2f}",
                words.get("flex", ""),
            ]
