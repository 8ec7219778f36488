"""Trains a Longformer on a long document, with its examples and their tokens split over devices.

    python examples/train_on_a_long_document.py FOLDER              # on this host's devices
    python examples/train_on_a_long_document.py FOLDER --cluster    # on each host of a Slurm job

It learns to restore hidden bytes, of Python's manual unless `--text` names a file. FOLDER gets
Orbax checkpoints, and a second run resumes from the last, on any number of devices. Every way gives
the same losses. Without a cluster, join processes with `--coordinator`, `--processes` and `--rank`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_attn.models import LongformerConfig, LongformerForMaskedLM

BATCH, GLOBAL_TOKENS, SAVE_EVERY = 2, 4, 50
PAD, HIDDEN = 256, 257  # the ids after the bytes'
PERIOD = 512  # positions repeat, so that their table does not grow with the document
CONFIG = LongformerConfig(
    vocab_size=258,
    pad_token_id=PAD,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=256,
    window=32,
    max_length=PERIOD,
    max_global_tokens=GLOBAL_TOKENS,
)


def draw_batch(document: np.ndarray, length: int, step: int) -> dict[str, jax.Array]:
    """Every process draws the same batch, and keeps its own devices' parts."""
    rng = np.random.default_rng(step)
    starts = rng.integers(len(document) - length, size=(BATCH, 1), endpoint=True)
    at = np.tile(np.arange(length, dtype=np.int32), (BATCH, 1))
    batch = {
        "text": document[starts + at].astype(np.int32),
        "is_hidden": rng.random(at.shape) < 0.15,
        "is_global": at < GLOBAL_TOKENS,
        "positions": PAD + 1 + at % PERIOD,
    }
    split = jax.NamedSharding(jax.sharding.get_mesh(), P("data", "tokens"))
    return {
        n: jax.make_array_from_callback(x.shape, split, x.__getitem__) for n, x in batch.items()
    }


def loss(model: LongformerForMaskedLM, batch: dict[str, jax.Array]) -> jax.Array:
    """Nothing here knows of the devices."""
    logits = model(
        jnp.where(batch["is_hidden"], HIDDEN, batch["text"]),
        global_attention_mask=batch["is_global"],
        position_ids=batch["positions"],
    )
    is_right = batch["text"][..., None] == jnp.arange(CONFIG.vocab_size)
    errors = -jnp.where(is_right, jax.nn.log_softmax(logits), 0).sum(-1)
    return errors.mean(where=batch["is_hidden"])


@nnx.jit
def train_step(
    model: LongformerForMaskedLM, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]
) -> jax.Array:
    value, gradients = nnx.value_and_grad(loss)(model, batch)
    optimizer.update(model, gradients)
    return value


@nnx.jit
def create() -> tuple[LongformerForMaskedLM, nnx.Optimizer]:
    model = LongformerForMaskedLM(CONFIG, remat=True, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)


def report(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


def train(document: np.ndarray, folder: Path, length: int, steps: int) -> None:
    both = create()
    settings = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder.resolve(), options=settings) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            # The state has dropout's counters too, so the run goes on as if it had never stopped.
            like = ocp.args.StandardRestore(nnx.state(both))
            nnx.update(both, checkpoints.restore(done, args=like))
            report(f"resumed after step {done}")
        for step in range(done + 1, steps + 1):
            value = train_step(*both, draw_batch(document, length, step))
            report(f"step {step}: loss {float(value):.6f}")
            if step % SAVE_EVERY == 0 or step == steps:
                checkpoints.save(step, args=ocp.args.StandardSave(nnx.state(both)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the checkpoints, which all hosts must share")
    parser.add_argument("--text", type=Path, help="any file, which is read as bytes")
    parser.add_argument("--length", type=int, default=16384, help="tokens in an example")
    parser.add_argument("--steps", type=int, default=200, help="in all, earlier runs included")
    parser.add_argument("--cluster", action="store_true", help="let JAX find the other hosts")
    parser.add_argument("--coordinator", help="HOST:PORT, at which the first process listens")
    parser.add_argument("--processes", type=int, help="how many join the coordinator")
    parser.add_argument("--rank", type=int, help="this process's number among them")
    options = parser.parse_args()

    joining = (options.coordinator, options.processes, options.rank)
    if options.cluster or joining != (None, None, None):
        jax.distributed.initialize(*joining, coordinator_bind_address=options.coordinator)
    try:
        text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    rows = BATCH if jax.device_count() % (2 * BATCH) == 0 else 1
    slices = jax.device_count() // rows
    if not 0 < options.length <= len(text) or options.length % slices:
        parser.error(f"--length must be a multiple of {slices}, from 1 to the text's {len(text)}")

    report(f"processes {jax.process_count()}, devices {rows} x {slices}")
    with jax.set_mesh(jax.make_mesh((rows, slices), ("data", "tokens"))):
        train(np.frombuffer(text, np.uint8), options.folder, options.length, options.steps)


if __name__ == "__main__":
    main()
