"""Training needs memory in proportion to the tokens. These programs are compiled, and not run."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_attn

CALLS = {
    "window": lambda x, mask, **kw: jax_attn.windowed_attention(x, x, x, 256, **kw),
    "no bound": lambda x, mask, **kw: jax_attn.windowed_attention(x, x, x, None, **kw),
    "global tokens": lambda x, mask, **kw: jax_attn.windowed_attention(
        x, x, x, 8, global_mask=mask, **kw
    ),
    "ranges": lambda x, mask, **kw: jax_attn.windowed_attention(
        x, x, x, None, key_range=(mask.cumsum(), None), **kw
    ),
    "blocks": lambda x, mask, **kw: jax_attn.windowed_attention(
        x, x, x, None, block_mask=mask[::512, None] ^ mask[None, ::512], block_size=512, **kw
    ),
    "image": lambda x, mask, **kw: jax_attn.neighborhood_attention(
        *[x.reshape(-1, 128, 2, 32)] * 3, (7, 7), **kw
    ),
    "recurrence": lambda x, mask, **kw: jax_attn.self_referential_attention(
        x, jnp.ones((2, 32, 100)), reset=mask, **kw
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ten_times_the_tokens_take_at_most_eleven_times_the_memory(call):
    """XLA cannot see the CPU kernels' scratch. A slow test measures their process instead."""

    def temporaries(tokens):
        x = jax.ShapeDtypeStruct((tokens, 2, 32), jnp.float32)
        mask = jax.ShapeDtypeStruct((tokens,), bool)
        step = jax.grad(lambda x, mask: jnp.sum(call(x, mask, backend="xla") ** 2))
        return jax.jit(step).lower(x, mask).compile().memory_analysis().temp_size_in_bytes

    assert 0 < temporaries(81920) <= 11 * temporaries(8192)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(3, 512, 1, 64), (3, 32, 16, 2, 64), (2, 8, 8, 8, 1, 64)])
def test_the_cpu_kernels_need_no_copy_of_an_operand_or_gradient(shape, dtype):
    def attend(*qkv):
        return jax_attn.neighborhood_attention(*qkv, (3,) * (len(shape) - 3), backend="cpu")

    def step(q, k, v, cotangent):
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(cotangent)

    x = jax.ShapeDtypeStruct(shape, dtype)
    memory = jax.jit(step).lower(x, x, x, x).compile().memory_analysis()
    remainder = 0 if dtype == "float32" else 2 * x.size
    assert 0 < memory.temp_size_in_bytes - remainder < x.size * x.dtype.itemsize / 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dim", [32, 48, 96])
def test_the_recurrence_needs_at_most_twice_its_inputs_outputs_and_gradients(dim, dtype):
    attend = functools.partial(jax_attn.self_referential_attention, backend="cpu")

    def step(x, weights, cotangent):
        out, pull_back = jax.vjp(attend, x, weights)
        return out, pull_back(cotangent)

    x = jax.ShapeDtypeStruct((2, 40960, 2, dim), dtype)
    weights = jax.ShapeDtypeStruct((2, dim, 3 * dim + 4), jnp.float32)
    memory = jax.jit(step).lower(x, weights, x).compile().memory_analysis()
    own = memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert 0 < memory.temp_size_in_bytes <= 2 * own
