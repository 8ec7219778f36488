"""Local attention in bfloat16, beside the peers that are installed."""

import functools
import math
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from benchmarks import timing
from benchmarks.gpu.rivals import compare, in_jax
from benchmarks.gpu.torch_peers import PEERS, Pattern
from benchmarks.workloads import TRAINING_FLOPS, normal

COLUMNS = ["Problem", "Pass", "cuda, ms", "TFLOP/s", "Of a copy's bytes/s", "Peers, ms"]

# With the batch, the heads and head_dim.
PROBLEMS = {
    "32768 tokens, kernel 2048": (Pattern((32768,), (2048,)), 1, 1, 128),
    "longformer": (Pattern((4096,), (513,), shifts=False), 1, 12, 64),
    "nat, batch 64": (Pattern((56, 56), (7, 7)), 64, 2, 32),
    "256 x 256, kernel 80 x 80": (Pattern((256, 256), (80, 80)), 1, 24, 128),
    "30 x 48 x 80, kernel 18 x 24 x 24": (Pattern((30, 48, 80), (18, 24, 24)), 1, 24, 128),
}
COPY_BYTES = 2**29


def operation(pattern: Pattern) -> tuple[Callable[..., Array], int]:
    """With the pairs that attend in one head."""
    if pattern.shifts:
        attention = functools.partial(jax_attn.neighborhood_attention, kernel_size=pattern.kernel)
        return attention, math.prod(pattern.grid) * math.prod(pattern.kernel)
    window, i = pattern.kernel[0] // 2, np.arange(pattern.grid[0])
    pairs = int(np.sum(2 * np.minimum(i, window) + 1))
    return functools.partial(jax_attn.windowed_attention, window=window), pairs


def rows(rounds: int) -> Iterator[list[str]]:
    copy = in_jax(lambda x: -x, {"x": normal(0, COPY_BYTES // 4)}, "forward")
    for name, (pattern, batch, heads, dim) in PROBLEMS.items():
        shape = (batch, *pattern.grid, heads, dim)
        names = ("query", "key", "value")
        inputs = {key: normal(i, *shape).astype(jnp.bfloat16) for i, key in enumerate(names)}
        attention, pairs = operation(pattern)
        for mode in timing.MODES:
            ours = in_jax(functools.partial(attention, backend="cuda"), inputs, mode)
            peers = {n: functools.partial(make, pattern, inputs, mode) for n, make in PEERS.items()}
            times, others = compare({"cuda": ours, "copy": copy}, peers, rounds)
            seconds, trains = times["cuda"].median, mode == "training"
            flops = 4 * dim * batch * heads * pairs * (TRAINING_FLOPS if trains else 1)
            moved = inputs["query"].nbytes * (8 if trains else 4)
            yield [
                name,
                mode,
                f"{times['cuda']:.3f}",
                f"{flops / seconds / 1e12:.0f}",
                f"{moved / seconds / (2 * COPY_BYTES / times['copy'].median):.0%}",
                others,
            ]
