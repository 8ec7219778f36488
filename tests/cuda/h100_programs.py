"""Programs for `h100.call`, in a module that its process can import without starting JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_attn
from benchmarks.gpu import attention as attention_table
from benchmarks.gpu import recurrence as recurrence_table
from tests.cuda import h100
from tests.cuda.h100 import compile_for_h100
from tests.support import split_models

NARROW = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


def array(*shape, dtype="bfloat16", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _training(function, *inputs, cotangent=None):
    def step(inputs, cotangent):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(cotangent)

    return compile_for_h100(step, inputs, cotangent or jax.eval_shape(function, *inputs))


def attention(tokens, heads, kv_heads=None, dtype="bfloat16", with_masks=False, **options):
    """A training step. `tokens` has the batch too."""
    query, key = (array(*tokens, n, 128, dtype=dtype) for n in (heads, kv_heads or heads))
    operation = "neighborhood" if "kernel_size" in options else "windowed"

    def attend(query, key, value):
        real = query[..., 0, 0] != 0
        masks = {"token_mask": real, "global_mask": ~real} if with_masks else {}
        return getattr(jax_attn, f"{operation}_attention")(query, key, value, **options, **masks)

    return _training(attend, query, key, key)


def sharded_attention():
    mesh = Mesh(np.reshape(h100.devices(4), (2, 2)), ("data", "model"))
    x = array(4, 4096, 8, 128, sharding=NamedSharding(mesh, PartitionSpec("data", None, "model")))
    attend = functools.partial(jax_attn.windowed_attention, window=256)
    return _training(attend, x, x, x, cotangent=x)


def split_model(name, devices, length):
    step, arguments = split_models.long_step(
        name, h100.devices(devices), length, dtype=jnp.bfloat16
    )
    return compile_for_h100(step, *arguments)


def recurrence(dtype):
    x, weights = array(20, 512, 8, 96, dtype=dtype), array(8, 96, 292, dtype="float32")
    return _training(jax_attn.self_referential_attention, x, weights)


def _flax_layer(**options):
    """cuDNN does not load without a GPU. To XLA it is a custom call, and so is its stand-in."""

    def attend(query, key, value, **_):
        return jax_attn.windowed_attention(query, key, value, None)

    return nnx.MultiHeadAttention(decode=False, attention_fn=attend, **options)


LAYERS = {
    "flax": _flax_layer,
    "windowed": functools.partial(jax_attn.WindowedAttention, window=256),
    "neighborhood": functools.partial(jax_attn.NeighborhoodAttention, kernel_size=(7, 7)),
}


def layer(name, shape, trains):
    x = array(*shape)
    if name == "linen":
        module = jax_attn.linen.NeighborhoodAttention(8, kernel_size=(7, 7), **NARROW)
        function, state = module.apply, jax.eval_shape(module.init, jax.random.key(0), x)
    else:
        options = {"num_heads": 8, "in_features": shape[-1], **NARROW}
        graph, state = nnx.split(nnx.eval_shape(lambda: LAYERS[name](**options, rngs=nnx.Rngs(0))))

        def function(state, x):
            return nnx.merge(graph, state)(x)

    return _training(function, state, x) if trains else compile_for_h100(function, state, x)


def stack():
    """A training step of one layer of each kind."""

    def build():
        options = {**NARROW, "rngs": nnx.Rngs(0)}
        return nnx.Sequential(
            jax_attn.WindowedAttention(2, 64, window=16, num_kv_heads=1, **options),
            jax_attn.NeighborhoodAttention(
                2, 64, kernel_size=(7,), use_relative_bias=True, **options
            ),
            jax_attn.SelfReferentialAttention(2, 64, **options),
        )

    graph, state = nnx.split(nnx.eval_shape(build))
    return _training(lambda state, x: nnx.merge(graph, state)(x), state, array(2, 128, 64))


def decoding(count, length=1, **changes):
    def build():
        options = {"window": 1023, "is_causal": True, "decode": True, **NARROW, **changes}
        layers = [
            jax_attn.WindowedAttention(2, 64, **options, rngs=nnx.Rngs(0)) for _ in range(count)
        ]
        for each in layers:
            each.init_cache((4, 1, 64))
        return nnx.Sequential(*layers)

    graph, caches, rest = nnx.split(nnx.eval_shape(build), nnx.Cache, ...)

    def step(caches, rest, x):
        model = nnx.merge(graph, caches, rest, copy=True)
        return model(x), nnx.state(model, nnx.Cache)

    return compile_for_h100(step, caches, rest, array(4, length, 64), donate_argnums=0)


def speed_tables():
    """The training step of each row that `make gpu-check` times, at its full size."""

    def step(function, inputs):
        return _training(lambda inputs: function(**inputs), inputs)

    programs = {}
    for name, problem in attention_table.PROBLEMS.items():
        inputs = jax.eval_shape(problem.inputs)
        programs[name] = step(problem.pattern.attention, inputs)
    for name, make in recurrence_table.problems(small=False).items():
        workload = make()
        programs[name] = step(workload.on("cuda"), workload.inputs)
    return programs
