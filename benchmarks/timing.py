"""Times compiled programs against each other."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Program:
    compiled: Any
    arguments: tuple[Any, ...]

    def __call__(self) -> Any:
        return jax.block_until_ready(self.compiled(*self.arguments))

    @property
    def temporary_bytes(self) -> int:
        return self.compiled.memory_analysis().temp_size_in_bytes

    @property
    def argument_and_result_bytes(self) -> int:
        sizes = self.compiled.memory_analysis()
        return sizes.argument_size_in_bytes + sizes.output_size_in_bytes


def forward(function: Callable[..., Any], inputs: Mapping[str, Any]) -> Program:
    return Program(jax.jit(lambda inputs: function(**inputs)).lower(inputs).compile(), (inputs,))


def training(function: Callable[..., Any], inputs: Mapping[str, Any]) -> Program:
    """The output, and the gradient of every input for a random cotangent."""

    def step(inputs: Mapping[str, Any], cotangent: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda inputs: function(**inputs), inputs)
        return out, pull_back(cotangent)

    out = jax.eval_shape(lambda inputs: function(**inputs), inputs)
    cotangent = jax.random.normal(jax.random.key(1), out.shape, out.dtype)
    return Program(jax.jit(step).lower(inputs, cotangent).compile(), (inputs, cotangent))


MODES = {"forward": forward, "training": training}

MATMUL_SIDE = 2048
MATMUL_FLOPS = 2 * MATMUL_SIDE**3


def matmul() -> Program:
    """The yardstick for FLOP/s."""
    a, b = jax.random.normal(jax.random.key(0), (2, MATMUL_SIDE, MATMUL_SIDE))
    return forward(lambda a, b: jnp.matmul(a, b), {"a": a, "b": b})


class Timing(NamedTuple):
    median: float  # seconds
    spread: float  # the interquartile range, as a share of the median

    def __format__(self, milliseconds: str) -> str:
        return f"{self.median * 1e3:{milliseconds}} ±{self.spread / 2:.0%}"


def race(programs: Mapping[Name, Callable[[], Any]], rounds: int) -> dict[Name, Timing]:
    """Takes turns among the programs, so that a drifting machine slows them all alike."""
    samples: dict[Name, list[float]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, program in programs.items():
            program()  # the one before has left the caches and the allocator in another state
            start = time.perf_counter()
            program()
            samples[name].append(time.perf_counter() - start)
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        timings[name] = Timing(median, (high - low) / median)
    return timings
