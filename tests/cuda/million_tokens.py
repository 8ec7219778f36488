"""Prints the manual's table for a million tokens: `python -m tests.cuda.million_tokens`.

XLA compiles a training step of a base-size Longformer for H100s. Nothing is run.
"""

import collections

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jax_attn import models
from tests.cuda import h100
from tests.support import split_models

LENGTH = 2**20


def training_step(devices):
    def create():
        model = models.LongformerForSequenceClassification(
            models.LongformerConfig(), dtype=jnp.bfloat16, remat=True, rngs=nnx.Rngs(0)
        )
        return model, nnx.Optimizer(model, optax.adamw(1e-5), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(create))

    def step(state, arrays):
        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(
            lambda model: -jax.nn.log_softmax(model(**arrays).astype(jnp.float32)).mean()
        )(model)
        optimizer.update(model, gradients)
        return loss, nnx.state((model, optimizer))

    arrays = dict.fromkeys(["input_ids", "position_ids"], ((1, LENGTH), "int32"))
    arrays["attention_mask"] = ((1, LENGTH), "bool")
    arguments = split_models.types(h100.devices(devices), state, arrays)
    return h100.compile_for_h100(step, *arguments, donate_argnums=0)


def main():
    print("| H100s | Arguments, GiB | Temporaries, GiB | MiB exchanged |\n" + "|---" * 4 + "|")
    with h100.process() as process:
        for devices in (8, 64):
            program, sent = h100.call(process, training_step, devices), collections.Counter()
            for each in program.traffic:
                sent[f"{each.kind} of {each.dtype}"] += each.bytes / 2**20
            exchanged = ", ".join(f"{size:.2f} by {kind}" for kind, size in sent.most_common())
            memory = (f"{n / 2**30:.1f}" for n in (program.argument_bytes, program.scratch_bytes))
            print(f"| {devices} | {' | '.join(memory)} | {exchanged} |")


if __name__ == "__main__":
    main()
