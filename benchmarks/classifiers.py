"""NAT-Tiny and DiNAT-Tiny on 8 images of 224 x 224, beside the same models in PyTorch."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import upstream
from benchmarks.workloads import normal
from jax_attn._cli.bench import timing
from jax_attn.models import NAT, NATConfig

COLUMNS = ["Model", "Pass", "jax_attn, ms", "PyTorch, ms", "Ratio", "Peer's versions"]
BATCH = 8


def ours(model: NAT, images: jax.Array, mode: str) -> timing.Program:
    """Gives the logits, or in training the gradients of the cross-entropy with class 0."""
    graph, parameters = nnx.split(model)

    def logits(parameters: Any, images: jax.Array) -> jax.Array:
        return nnx.merge(graph, parameters)(images)

    def loss(parameters: Any, images: jax.Array) -> jax.Array:
        return -jax.nn.log_softmax(logits(parameters, images))[:, 0].mean()

    def gradients(parameters: Any, images: jax.Array) -> Any:
        return jax.grad(loss)(parameters, images)

    step = gradients if mode == "training" else logits
    return timing.forward(step, {"parameters": parameters, "images": images})


def _theirs(model: NAT, images: jax.Array) -> dict[str, Callable[[], Any]]:
    torch, _ = upstream.libraries()
    from safetensors.torch import load_file

    from benchmarks.peers import nat_in_torch

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = load_file(f"{folder}/model.safetensors")
        weights = {name: x.clone().requires_grad_() for name, x in saved.items()}
    pixels = torch.tensor(np.asarray(images))

    def infer() -> Any:
        with torch.no_grad():
            return nat_in_torch.logits(model.config, weights, pixels)

    def train() -> Any:
        loss = -nat_in_torch.logits(model.config, weights, pixels).log_softmax(-1)[:, 0].mean()
        return torch.autograd.grad(loss, list(weights.values()))

    return {"forward": infer, "training": train}


def _norm(results: Any) -> float:
    return float(np.sqrt(sum(np.square(np.asarray(x)).sum() for x in jax.tree.leaves(results))))


def rows(rounds: int) -> Iterator[list[str]]:
    images = normal(0, BATCH, 224, 224, 3)
    for name in ("nat-tiny", "dinat-tiny"):
        model = NAT(NATConfig.published(name, drop_path_rate=0.0), rngs=nnx.Rngs(0))
        for stage, blocks in enumerate(model.stages):
            for block in blocks:  # large enough for the comparison to see it
                bias: Any = block.attention.relative_bias
                bias[...] = normal(stage, *bias.shape)
        programs = {mode: ours(model, images, mode) for mode in timing.MODES}
        peers = _theirs(model, images)
        logits = programs["forward"](), peers["forward"]().numpy()
        norms = _norm(programs["training"]()), _norm(peers["training"]())
        if not (jnp.allclose(*logits, atol=1e-4) and np.isclose(*norms, rtol=1e-3)):
            raise SystemExit(f"The two {name} differ.")
        for mode, program in programs.items():
            times = timing.race({"ours": program, "peer": peers[mode]}, rounds)
            ratio = times["peer"].over(times["ours"])
            yield [
                name,
                mode,
                *(f"{x:.0f}" for x in times.values()),
                f"{ratio:.2f}",
                upstream.versions(),
            ]
