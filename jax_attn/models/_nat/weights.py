"""What transformers calls a NAT's weights."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_attn.models._checkpoints.weights import (
    Slot,
    attention_and_mlp,
    convolution,
    layer_norm,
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
