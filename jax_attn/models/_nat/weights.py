"""What transformers and the NAT's authors call its weights."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_attn.models._checkpoints.weights import (
    QKV,
    Slot,
    attention_and_mlp,
    convolution,
    fused_linear,
    layer_norm,
    linear,
    renamed,
    same,
)


def nat_backbone(model: Any) -> Iterator[Slot]:
    for i, stem in enumerate(model.stem.convolutions):
        yield from convolution(f"embeddings.patch_embeddings.projection.{i}", stem)
    yield from layer_norm("embeddings.norm", model.stem.norm)
    for level, blocks in enumerate(model.stages):
        for i, block in enumerate(blocks):
            name = f"encoder.levels.{level}.layers.{i}"
            yield from attention_and_mlp(name, block)
            yield from same(f"{name}.attention.self.rpb", block.attention.relative_bias)
            yield from layer_norm(f"{name}.layernorm_before", block.attention_norm)
            yield from layer_norm(f"{name}.layernorm_after", block.mlp_norm)
            yield from same(f"{name}.layer_scale_parameters", block.layer_scale)
    for level, downsampler in enumerate(model.downsamplers):
        name = f"encoder.levels.{level}.downsample"
        yield from convolution(f"{name}.reduction", downsampler.convolutions[0])
        yield from layer_norm(f"{name}.norm", downsampler.norm)
    yield from layer_norm("layernorm", model.norm)


def nat_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return renamed(tensors, lambda name: re.sub(r"^(di)?nat\.", "", name))


def _authors_block(name: str, block: Any) -> Iterator[Slot]:
    yield from layer_norm(f"{name}.norm1", block.attention_norm)
    yield from fused_linear(f"{name}.attn.qkv", [getattr(block.attention, role) for role in QKV])
    yield from same(f"{name}.attn.rpb", block.attention.relative_bias)
    yield from linear(f"{name}.attn.proj", block.attention.out)
    yield from layer_norm(f"{name}.norm2", block.mlp_norm)
    yield from linear(f"{name}.mlp.fc1", block.mlp.hidden)
    yield from linear(f"{name}.mlp.fc2", block.mlp.out)
    if (scale := block.layer_scale) is not None:
        sources = dict.fromkeys([f"{name}.gamma1", f"{name}.gamma2"], scale.shape[1:])
        yield Slot(scale, sources, lambda *rows: np.stack(rows), list)


def authors_slots(model: Any) -> Iterator[Slot]:
    for i, stem in enumerate(model.stem.convolutions):
        yield from convolution(f"patch_embed.proj.{i}", stem)
    yield from layer_norm("patch_embed.norm", model.stem.norm)
    for level, blocks in enumerate(model.stages):
        for i, block in enumerate(blocks):
            yield from _authors_block(f"levels.{level}.blocks.{i}", block)
    for level, downsampler in enumerate(model.downsamplers):
        yield from convolution(f"levels.{level}.downsample.reduction", downsampler.convolutions[0])
        yield from layer_norm(f"levels.{level}.downsample.norm", downsampler.norm)
    yield from layer_norm("norm", model.norm)
    yield from linear("head", model.classifier)
