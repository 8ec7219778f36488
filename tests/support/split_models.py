"""Small models with dropout, and their training steps, for inputs that devices split."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_attn import models

LONG = ["LongformerForSequenceClassification", "LED", "NAT"]


def build(name, length, most, **options):
    text = {"vocab_size": 20, "window": 3, "max_length": length, "max_global_tokens": most}
    if name == "NAT":
        config = models.NATConfig(
            embed_dim=8,
            depths=(1, 1),
            num_heads=(1, 2),
            kernel_size=3,
            num_labels=3,
            attention_probs_dropout_prob=0.1,
        )
    elif name == "LED":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        config = models.LEDConfig(
            d_model=16, max_decoder_position_embeddings=8, attention_dropout=0.1, **sizes, **text
        )
    else:
        config = models.LongformerConfig(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, **text
        )
    return getattr(models, name)(config, **options, rngs=nnx.Rngs(0))


def state(model):
    return nnx.state(model, nnx.Param, ...)


def specs(arrays):
    return {name: P("data") if "decoder" in name else P("data", "tokens") for name in arrays}


def step(model):
    graph = nnx.graphdef(model)

    def loss(parameters, rest, arrays):
        outs = nnx.merge(graph, parameters, rest, copy=True)(**arrays)
        return sum(jnp.sin(x).mean() for x in jax.tree.leaves(outs))

    return jax.jit(jax.value_and_grad(loss))


def long_step(name, devices, length, **options):
    """Gives a step and its arguments' types. No parameter's size depends on the `length`."""
    model = nnx.eval_shape(lambda: build(name, 16384, None if "Sequence" in name else 4, **options))
    arrays = {"input_ids": ((1, length), "int32"), "attention_mask": ((1, length), "bool")}
    if name == "NAT":
        arrays = {"images": ((1, length, 64, 3), "float32")}
    elif name == "LED":
        arrays["global_attention_mask"] = arrays["attention_mask"]
        arrays["decoder_input_ids"] = ((1, 8), "int32")
    return step(model), types(devices, *state(model), arrays)


def types(devices, *arguments):
    """Places arrays that all devices hold, and then inputs that are each a shape and a dtype."""
    mesh = Mesh(np.reshape(devices, (1, -1)), ("data", "tokens"), (AxisType.Explicit,) * 2)

    def typed(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    *shared, arrays = arguments
    inputs = {name: typed(*arrays[name], spec) for name, spec in specs(arrays).items()}
    return *jax.tree.map(lambda x: typed(x.shape, x.dtype, P()), shared), inputs
