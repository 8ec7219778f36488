"""The problems that are measured. Useful FLOPs count only the pairs that attend."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jax_attn
from benchmarks.peers import plain_jax


@dataclass(frozen=True)
class Workload:
    operation: Callable[..., Any]
    inputs: dict[str, jax.Array]
    flops: float  # forward
    make_peer: Callable[[], Callable[..., jax.Array]]

    def on(self, backend: str, **options: Any) -> Callable[..., Any]:
        return functools.partial(self.operation, backend=backend, **options)


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape)


def _qkv(*shape: int) -> dict[str, jax.Array]:
    return {name: normal(i, *shape) for i, name in enumerate(("query", "key", "value"))}


def windowed(batch: int, length: int, heads: int, dim: int, window: int) -> Workload:
    i = np.arange(length)
    pairs = int(np.sum(np.minimum(i, window) + 1 + np.minimum(length - 1 - i, window)))
    return Workload(
        functools.partial(jax_attn.windowed_attention, window=window),
        _qkv(batch, length, heads, dim),
        4 * dim * batch * heads * pairs,
        lambda: plain_jax.gathered_tiles((length,), 2 * window + 1, shifts=False),
    )


def neighborhood(batch: int, grid: tuple[int, ...], heads: int, dim: int, kernel: int) -> Workload:
    return Workload(
        functools.partial(jax_attn.neighborhood_attention, kernel_size=(kernel,) * len(grid)),
        _qkv(batch, *grid, heads, dim),
        4 * dim * batch * heads * math.prod(grid) * kernel ** len(grid),
        lambda: plain_jax.gathered_tiles(grid, kernel, shifts=True),
    )


def self_referential(batch: int, length: int, heads: int, dim: int) -> Workload:
    return Workload(
        jax_attn.self_referential_attention,
        {
            "x": jax.nn.softmax(normal(0, batch, length, heads, dim)),
            "weights": normal(1, heads, dim, 3 * dim + 4) * dim**-0.5,
        },
        6 * dim * (3 * dim + 4) * batch * length * heads,
        lambda: plain_jax.checkpointed_scan,
    )


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "longformer": functools.partial(windowed, batch=1, length=4096, heads=12, dim=64, window=256),
    "nat": functools.partial(neighborhood, batch=8, grid=(56, 56), heads=2, dim=32, kernel=7),
    "video": functools.partial(neighborhood, batch=1, grid=(16, 32, 32), heads=2, dim=64, kernel=7),
    "srwm-48": functools.partial(self_referential, batch=4, length=512, heads=16, dim=48),
    "srwm-96": functools.partial(self_referential, batch=4, length=512, heads=8, dim=96),
}
