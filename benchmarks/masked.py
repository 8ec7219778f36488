"""`batched` against the same model masked by hand, on 64 sequences of 20 to 500 tokens."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jax_attn
from jax_attn import MaskedBatch
from jax_attn._cli.bench import timing

COLUMNS = ["Model", "Pass", "By hand, ms", "`batched`, ms", "Ratio"]
VOCABULARY, WIDTH, CLASSES = 1000, 128, 10


class Model(nnx.Module):
    """`encode` takes one example, or a padded batch with its mask."""

    def __init__(self, features: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.classify = nnx.Linear(features, CLASSES, rngs=rngs)

    def encode(self, x: Array, mask: Array | None) -> Array:
        raise NotImplementedError

    def __call__(self, ids: Array) -> Array:
        return self.classify(self.encode(self.embed(ids), None).mean(0))

    def by_hand(self, batch: MaskedBatch) -> Array:
        x = self.encode(self.embed(batch.data), batch.mask)
        return self.classify(jnp.where(batch.mask[..., None], x, 0).sum(1) / batch.sizes)


class Transformer(Model):
    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__(WIDTH, rngs)
        norm = functools.partial(nnx.LayerNorm, WIDTH, rngs=rngs)
        self.norms = nnx.List(norm() for _ in range(2))
        self.attentions = nnx.List(
            jax_attn.WindowedAttention(4, WIDTH, window=32, rngs=rngs) for _ in range(2)
        )
        self.mlps = nnx.List(
            nnx.Sequential(
                norm(),
                nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
                nnx.gelu,
                nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
            )
            for _ in range(2)
        )

    def encode(self, x: Array, mask: Array | None) -> Array:
        for norm, attention, mlp in zip(self.norms, self.attentions, self.mlps, strict=True):
            x += attention(norm(x), token_mask=mask)
            x += mlp(x)
        return x


class BidirectionalGru(Model):
    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__(2 * WIDTH, rngs)
        self.cells = nnx.List(nnx.GRUCell(WIDTH, WIDTH, rngs=rngs) for _ in range(2))

    def encode(self, x: Array, mask: Array | None) -> Array:
        def step(cell: nnx.GRUCell, h: Array, token: tuple[Array, Any]) -> tuple[Array, Array]:
            x, real = token
            new, y = cell(h, x)
            return new if real is None else jnp.where(real[:, None], new, h), y

        tokens = jnp.moveaxis(x, -2, 0), None if mask is None else mask.T
        first = jnp.zeros((*x.shape[:-2], WIDTH))
        outputs = [
            jax.lax.scan(functools.partial(step, cell), first, tokens, reverse=reverse)[1]
            for cell, reverse in zip(self.cells, (False, True), strict=True)
        ]
        return jnp.moveaxis(jnp.concatenate(outputs, -1), 0, -2)


class Convolutions(Model):
    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__(WIDTH, rngs)
        self.layers = nnx.List(nnx.Conv(WIDTH, WIDTH, (5,), rngs=rngs) for _ in range(2))

    def encode(self, x: Array, mask: Array | None) -> Array:
        for layer in self.layers:
            x = nnx.relu(layer(x if mask is None else jnp.where(mask[..., None], x, 0)))
        return x


MODELS = {
    "windowed transformer": Transformer,
    "bidirectional GRU": BidirectionalGru,
    "convolutions": Convolutions,
}
WAYS = {
    "by hand": lambda model, batch: model.by_hand(batch),
    "batched": lambda model, batch: jax_attn.batched(model)(batch),
}


def _program(way: str, mode: str, model: Model, batch: MaskedBatch) -> timing.Program:
    def loss(model: Model, batch: MaskedBatch) -> Array:
        return jnp.sum(WAYS[way](model, batch) ** 2)

    function = jax.jit(WAYS[way] if mode == "forward" else jax.grad(loss))
    return timing.Program(function.lower(model, batch).compile(), (model, batch))


def rows(rounds: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    lengths = [20, 500, *rng.integers(20, 501, 62)]
    batch = MaskedBatch.from_list(rng.integers(VOCABULARY, size=n) for n in lengths)
    for name, build in MODELS.items():
        model = build(nnx.Rngs(0))
        for mode in timing.MODES:
            programs = {way: _program(way, mode, model, batch) for way in WAYS}
            want, got = (jax.flatten_util.ravel_pytree(run())[0] for run in programs.values())
            np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
            hand, lifted = timing.race(programs, rounds).values()
            yield [name, mode, f"{hand:.0f}", f"{lifted:.0f}", f"{lifted.median / hand.median:.2f}"]
