"""Runs DINOv2 on jax_attn's layers, and shows how its time and features change with the kernel.

    python examples/dinov2.py
    python examples/dinov2.py photo.jpg --patches 96 --kernels 49 25

A kernel that covers the grid of patches gives the original model. It needs the `notebooks` extra.
"""

import argparse
import json
import statistics
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import rich
from flax import nnx
from PIL import Image, ImageOps
from rich.table import Table
from safetensors.flax import load_file
from sklearn.datasets import load_sample_image  # type: ignore[import-untyped]

import jax_attn

NAME = "facebook/dinov2-small"
PATCH = 14  # pixels
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
PROJECTIONS = ("attention.query", "attention.key", "attention.value", "output.dense")

Weights = dict[str, jax.Array]


def within(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def norm(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-6) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def linear(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def bicubic(new: int, old: int) -> np.ndarray:
    """Returns the matrix that resizes an axis as PyTorch does. `jax.image` has another cubic."""
    centers = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    d = abs(centers - taps)
    shares = np.where(d < 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], weights: Weights, kernel: int) -> None:
        self.attention = jax_attn.NeighborhoodAttention(
            config["num_attention_heads"],
            config["hidden_size"],
            kernel_size=(kernel, kernel),
            kernel_init=nnx.initializers.zeros,
            rngs=nnx.Rngs(0),
        )
        jax_attn.load_torch_weights(
            self.attention, within(weights, "attention."), names=PROJECTIONS
        )
        self.rest = nnx.data({k: x for k, x in weights.items() if not k.startswith("attention.")})

    def __call__(self, patches: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        new_patches, new_tokens = self.attention(
            norm(patches, self.rest, "norm1"), global_tokens=norm(tokens, self.rest, "norm1")
        )
        return self.finish(patches, new_patches), self.finish(tokens, new_tokens)

    def finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += attended * self.rest["layer_scale1.lambda1"]
        hidden = linear(norm(x, self.rest, "norm2"), self.rest, "mlp.fc1")
        y = linear(jax.nn.gelu(hidden, approximate=False), self.rest, "mlp.fc2")
        return x + y * self.rest["layer_scale2.lambda1"]


class Dinov2(nnx.Module):
    def __init__(self, folder: Path, kernel: int) -> None:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        weights = load_file(folder / "model.safetensors")
        self.side = config["image_size"] // PATCH  # of the grid that has position embeddings
        self.rest = nnx.data({k: x for k, x in weights.items() if not k.startswith("encoder.")})
        self.blocks = nnx.List(
            Block(config, within(weights, f"encoder.layer.{i}."), kernel)
            for i in range(config["num_hidden_layers"])
        )

    def __call__(self, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps `[height, width, 3]` to `[rows, columns, features]` and `[1, features]`."""
        weights = within(self.rest, "embeddings.")
        stem, positions = within(weights, "patch_embeddings."), weights["position_embeddings"][0]
        rows, columns = pixels.shape[0] // PATCH, pixels.shape[1] // PATCH
        pixels = pixels.reshape(rows, PATCH, columns, PATCH, 3)
        patches = jnp.einsum("rycxi,fiyx->rcf", pixels, stem["projection.weight"])
        table = positions[1:].reshape(self.side, self.side, -1)
        down, across = bicubic(rows, self.side), bicubic(columns, self.side)
        patches += stem["projection.bias"] + jnp.einsum("ry,cx,yxf->rcf", down, across, table)
        tokens = weights["cls_token"][0] + positions[:1]
        for block in self.blocks:
            patches, tokens = block(patches, tokens)
        return norm(patches, self.rest, "layernorm"), norm(tokens, self.rest, "layernorm")


def read(path: Path | None, patches: int) -> jax.Array:
    """Returns a picture's normalised pixels, with this many patches along its longer side."""
    image = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
    image = ImageOps.exif_transpose(image).convert("RGB")
    width, height = (PATCH * max(round(patches * n / max(image.size)), 1) for n in image.size)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)) / 255
    return jnp.asarray((pixels - MEAN) / STD, jnp.float32)


def cosine(x: jax.Array, y: jax.Array) -> float:
    """Returns the cosine similarity of two tokens' features, averaged over the tokens."""
    return float(((x * y).sum(-1) / jnp.sqrt((x * x).sum(-1) * (y * y).sum(-1))).mean())


def compare(
    folder: Path, pixels: jax.Array, kernels: Sequence[int], rounds: int
) -> Iterator[tuple[int, float, float, float]]:
    """Yields each kernel, its time, and how like the first kernel's its two outputs are."""
    first = None
    for kernel in kernels:
        run = jax.tree_util.Partial(jax.jit(Dinov2.__call__), Dinov2(folder, kernel), pixels)
        features = jax.block_until_ready(run())
        first = first or features
        times = timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=rounds)  # noqa: B023
        patches, token = map(cosine, features, first)
        yield kernel, statistics.median(times), patches, token


def download() -> Path:
    files = ["config.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(NAME, allow_patterns=files))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", nargs="?", type=Path, help="default: a photo from scikit-learn")
    parser.add_argument("--patches", type=int, default=84, help="on the longer side (default: 84)")
    parser.add_argument("--kernels", type=int, nargs="+", default=[49, 33, 17, 7])
    parser.add_argument("--rounds", type=int, default=3, help="timed calls (default: 3)")
    args = parser.parse_args()
    if min(args.patches, args.rounds, *args.kernels) < 1:
        parser.error("--patches, --kernels and --rounds must be at least 1")

    pixels = read(args.image, args.patches)
    title = f"{pixels.shape[0] // PATCH} x {pixels.shape[1] // PATCH} patches"
    table = Table("Kernel", "Seconds", "Patches' cosine", "Class token's cosine", title=title)
    for kernel, *figures in compare(download(), pixels, [args.patches, *args.kernels], args.rounds):
        name = "Whole grid" if kernel >= args.patches else f"{kernel} x {kernel}"
        table.add_row(name, *(f"{x:.2f}" for x in figures))
    rich.print(table)


if __name__ == "__main__":
    main()
