"""The demo's training loop."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from jax_attn._cli.demo.batches import Batch, Split

HELD_OUT_BATCHES = 8


class Outcome(NamedTuple):
    loss_before: float
    loss_after: float
    tokens_per_second: float


def train(model: nnx.Module, data: Split, steps: int, on_step: Callable[[float], None]) -> Outcome:
    graph, parameters = nnx.split(model)
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 10, steps, 5e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    moments = optimizer.init(parameters)

    @jax.jit
    def loss_of(parameters: Any, batch: Batch) -> jax.Array:
        merged: Any = nnx.merge(graph, parameters)
        return merged(*batch)

    def step(parameters: Any, moments: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(parameters, batch)
        with jax.numpy_dtype_promotion("standard"):  # which optax needs
            updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(parameters, updates), moments, loss

    rng = np.random.default_rng(0)
    held_out = [data.held_out(rng) for _ in range(HELD_OUT_BATCHES)]

    def held_out_loss(parameters: Any) -> float:
        return float(np.mean([loss_of(parameters, batch) for batch in held_out]))

    before = held_out_loss(parameters)
    compiled_step = jax.jit(step).lower(parameters, moments, held_out[0]).compile()
    start = time.perf_counter()
    for _ in range(steps):
        parameters, moments, loss = compiled_step(parameters, moments, data.training(rng))
        on_step(float(loss))
    seconds = time.perf_counter() - start

    tokens = math.prod(held_out[0][0].shape[:3])  # an image's last axis holds its colours
    return Outcome(before, held_out_loss(parameters), steps * tokens / seconds)
