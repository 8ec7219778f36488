"""The time of `jax.nn.dot_product_attention` as a multiple of ours, with no window."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

import jax_attn
from benchmarks.speed import check_agreement
from benchmarks.workloads import normal, windowed
from jax_attn._cli.bench import timing

COLUMNS = ["Arguments", "Forward", "Training"]

BATCH, TOKENS, HEADS, DIM = 2, 1024, 12, 64


def rows(rounds: int) -> Iterator[list[str]]:
    qkv = windowed(BATCH, TOKENS, HEADS, DIM, TOKENS).inputs
    # The arrays, of which the floats get gradients, and the static options.
    variants: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "None": ({}, {}),
        "`is_causal`": ({}, {"is_causal": True}),
        "A random `mask` for each example": (
            {"mask": normal(3, BATCH, 1, TOKENS, TOKENS) > -1},
            {},
        ),
        "A `bias` for each head": ({"bias": normal(4, 1, HEADS, TOKENS, TOKENS)}, {}),
    }
    for name, (arrays, options) in variants.items():
        ratios = []
        for build in timing.MODES.values():
            programs = {
                module: build(
                    functools.partial(module.dot_product_attention, **options), qkv | arrays
                )
                for module in (jax.nn, jax_attn)
            }
            floats = (
                [x for x in jax.tree.leaves(run()) if x.dtype != jax.float0]
                for run in programs.values()
            )
            check_agreement(f"jax.nn with {name}", *floats)
            theirs, ours = timing.race(programs, rounds).values()
            ratios.append(f"{theirs.over(ours):.2f}")
        yield [name, *ratios]
