"""Trains a forecaster on a globe whose latitudes are split over every device of every process.

    python examples/train_on_a_globe.py                  # one process
    python examples/train_on_a_globe.py --processes 2    # two on this machine, joined on loopback
    python examples/train_on_a_globe.py --cluster        # on each host of a Slurm or MPI job

The weather is synthetic: waves that drift east. Each way gives the same losses.
"""

import argparse
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_attn

BATCH, LATITUDES, LONGITUDES, FIELDS, WIDTH = 2, 45, 32, 3, 32
ROWS = P(None, "rows")


class Forecaster(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(FIELDS, WIDTH, rngs=rngs)
        self.attention = jax_attn.NeighborhoodAttention(
            2,
            WIDTH,
            kernel_size=(5, 5),
            wrap=(False, True),
            use_relative_bias=True,
            axis_name="rows",
            rngs=rngs,
        )
        self.predict = nnx.Linear(WIDTH, FIELDS, rngs=rngs)

    def __call__(self, weather: jax.Array) -> jax.Array:
        x = self.embed(weather)
        x += self.attention(x, sizes=np.tile([LATITUDES, LONGITUDES], (BATCH, 1)))
        return self.predict(x)


def draw_weather(step: int, mesh: jax.sharding.Mesh) -> tuple[jax.Array, jax.Array]:
    """Today's and tomorrow's, padded to equal slices. A process keeps its own devices' rows."""
    latitude, longitude = np.indices((LATITUDES, LONGITUDES))[..., None]
    phases = np.random.default_rng(step).uniform(0, 2 * np.pi, (BATCH, 1, 1, FIELDS))

    def on_day(day: int) -> jax.Array:
        waves = np.sin(4 * np.pi * (longitude - day) / LONGITUDES + latitude / 7 + phases)
        waves = np.pad(waves.astype("f4"), [(0, 0), (0, -LATITUDES % mesh.size), (0, 0), (0, 0)])
        sharding = jax.NamedSharding(mesh, ROWS)
        return jax.make_array_from_callback(waves.shape, sharding, lambda rows: waves[rows])

    return on_day(0), on_day(1)


def loss(model: Forecaster, today: jax.Array, tomorrow: jax.Array) -> jax.Array:
    forecast = jax.shard_map(Forecaster.__call__, in_specs=(P(), ROWS), out_specs=ROWS)
    is_real = jnp.arange(today.shape[1])[:, None, None] < LATITUDES
    errors = jnp.where(is_real, forecast(model, today) - tomorrow, 0)
    return jnp.sum(errors**2) / (BATCH * LATITUDES * LONGITUDES * FIELDS)


@nnx.jit
def train_step(
    model: Forecaster, optimizer: nnx.Optimizer, today: jax.Array, tomorrow: jax.Array
) -> jax.Array:
    value, gradients = jax.value_and_grad(loss)(model, today, tomorrow)
    optimizer.update(model, gradients)
    return value


@nnx.jit
def create() -> tuple[Forecaster, nnx.Optimizer]:
    model = Forecaster(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)


def train(steps: int) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    is_first = jax.process_index() == 0
    if is_first:
        print(f"processes {jax.process_count()}, devices {mesh.size}")
    with jax.set_mesh(mesh):
        model, optimizer = create()
        for step in range(steps):
            value = float(train_step(model, optimizer, *draw_weather(step, mesh)))
            if is_first:
                print(f"step {step}: loss {value:.7f}", flush=True)


def launch(processes: int, steps: int) -> int:
    """Runs this script once for each process, and gives the first failure's status."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--steps={steps}", f"--processes={processes}"]
    children = [
        subprocess.Popen([*command, f"--coordinator={address}", f"--rank={rank}"])
        for rank in range(processes)
    ]
    try:
        return next(filter(None, (child.wait() for child in children)), 0)
    finally:
        for child in children:
            child.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=30)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--processes", type=int, default=1, help="each with two CPU devices")
    where.add_argument("--cluster", action="store_true", help="let JAX find the other hosts")
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.processes < 1:
        parser.error("--processes must be at least 1")

    if options.cluster:
        jax.distributed.initialize()
    elif options.coordinator:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    elif options.processes > 1:
        sys.exit(launch(options.processes, options.steps))
    train(options.steps)


if __name__ == "__main__":
    main()
