"""What each feature costs on the cpu back end, as a multiple of the plain call's time."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import WORKLOADS, Workload, normal
from jax_attn._cli.bench import timing

COLUMNS = ["Workload", "Feature", "Forward", "Training"]

Variant = tuple[dict[str, Any], dict[str, Any]]  # differentiable inputs, other options


def variants(name: str, workload: Workload) -> dict[str, Variant]:
    inputs = workload.inputs
    first, *_ = inputs
    batch, *grid, heads, _ = inputs[first].shape
    half = np.indices((batch, *grid))[1] < grid[0] // 2
    narrow = {k: x if k == "weights" else x.astype(jnp.bfloat16) for k, x in inputs.items()}
    found: dict[str, Variant] = {
        "bfloat16": (narrow, {}),
        "half padding": (inputs, {"token_mask": half}),
    }
    if name.startswith("srwm"):
        return found

    table = [513] if name == "longformer" else [13] * len(grid)
    found["bias"] = ({**inputs, "relative_bias": normal(3, heads, *table)}, {})
    found["sinks"] = ({**inputs, "sinks": normal(4, heads)}, {})
    found["dilation 2"] = (inputs, {"dilation": 2})
    found["dropout"] = (inputs, {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)})
    if name == "longformer":
        position = np.arange(grid[0])[None]
        masks = {"token_mask": position < grid[0] - 8, "global_mask": position % 512 == 0}
        found["mask, 8 global tokens"] = (inputs, masks)
    return found


def rows(rounds: int) -> Iterator[list[str]]:
    for name, make in WORKLOADS.items():
        workload = make()
        features = variants(name, workload)
        programs = {
            (feature, mode): build(workload.on("cpu", **options), inputs)
            for mode, build in timing.MODES.items()
            for feature, (inputs, options) in {"plain": (workload.inputs, {}), **features}.items()
        }
        times = timing.race(programs, rounds)
        for feature in features:
            ratios = [times[feature, m].over(times["plain", m]) for m in timing.MODES]
            yield [name, feature, *(f"{ratio:.2f}" for ratio in ratios)]
