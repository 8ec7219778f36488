"""What could grow faster than its size, at some size and at ten times that."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_attn
from benchmarks import workloads
from jax_attn._cli.bench import timing
from jax_attn.models import LED, LEDConfig

COLUMNS = ["Problem", "Size", "Time, ms", "Ratio"]

Run = Callable[[], Any]


def packed_documents(backend: str, mode: str, tokens: int) -> timing.Program:
    """Segments of 100 tokens, of which 20 are global."""
    workload, at = (
        workloads.windowed(1, tokens, heads=2, dim=64, window=64),
        np.arange(tokens)[None],
    )

    def attend(ids: jax.Array, **qkv: jax.Array) -> Any:
        return workload.on(backend)(**qkv, segment_ids=ids // 100, global_mask=ids % 100 < 20)

    # As an argument, so that finding the segments is timed too.
    return timing.MODES[mode](attend, workload.inputs | {"ids": jnp.asarray(at)})


def _beams(backend: Any, room: int) -> Run:
    """Four beams that all end after 51 tokens."""
    sizes: Any = {"d_model": 256, "encoder_ffn_dim": 512, "decoder_ffn_dim": 512}
    layers: Any = {
        "encoder_layers": 1,
        "decoder_layers": 4,
        "max_decoder_position_embeddings": 1024,
    }
    config = LEDConfig(vocab_size=1000, window=16, max_length=64, **sizes, **layers)
    model = LED(config, backend=backend, rngs=nnx.Rngs(0))
    model.logits_bias[...] = model.logits_bias[...].at[config.eos_token_id].set(50)
    options: Any = {
        "num_beams": 4,
        "min_new_tokens": 50,
        "max_new_tokens": room,
        "early_stopping": True,
    }
    return lambda: model.generate(np.arange(3, 60)[None], **options).block_until_ready()


def _compiling_merges(parts: int) -> Run:
    outs, lses = ([workloads.normal(0, 256, 4, *last)] * parts for last in ((64,), ()))

    def compile_anew() -> Any:
        jax.clear_caches()
        total = jax.grad(lambda *parts: jax_attn.merge_attentions(*parts)[0].sum(), (0, 1))
        return jax.jit(total).lower(outs, lses).compile()

    return compile_anew


def _packing(count: int) -> Run:
    sequences = [np.zeros(n, np.int32) for n in np.random.default_rng(0).integers(1, 129, count)]
    return functools.partial(jax_attn.pack, sequences, 128)


PROBLEMS: dict[str, tuple[int, Callable[[int], Run]]] = {
    **{
        f'Packed documents with global tokens, {mode}, `"{backend}"`': (
            8000,
            functools.partial(packed_documents, backend, mode),
        )
        for backend in ("cpu", "xla")
        for mode in timing.MODES
    },
    **{
        f'`max_new_tokens` for beams that end after 51, `"{backend}"`': (
            100,
            functools.partial(_beams, backend),
        )
        for backend in ("cpu", "xla")
    },
    "Sequences for `pack`": (20_000, _packing),
    "Compiling the gradient of `merge_attentions`, by parts": (8, _compiling_merges),
}


def cells(size: int, make: Callable[[int], Run], rounds: int) -> list[str]:
    small, large = timing.race({n: make(n) for n in (size, 10 * size)}, rounds).values()
    return [f"{size:,} / {10 * size:,}", f"{small:.1f} / {large:.1f}", f"{large.over(small):.1f}"]


def rows(rounds: int) -> Iterator[list[str]]:
    return ([name, *cells(size, make, rounds)] for name, (size, make) in PROBLEMS.items())
