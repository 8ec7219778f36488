"""What each upstream project calls the weights of our modules."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_attn._checkpoints.weights import (
    Slot,
    as_numpy,
    convolution,
    fused_linear,
    layer_norm,
    linear,
    renamed,
    same,
)

_QKV = ("query", "key", "value")
_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"

# What a Longformer's checkpoint may hold beside the encoder, whichever head is being loaded.
LONGFORMER_HEADS = re.compile(
    r"(lm_head(\.dense|\.layer_norm|\.decoder)?|classifier(\.dense|\.out_proj)?|qa_outputs"
    r"|pooler\.dense)\.(weight|bias)"
)


def natten(layer: Any) -> Iterator[Slot]:
    yield from fused_linear("qkv", [getattr(layer, name) for name in _QKV])
    yield from linear("proj", layer.out)
    yield from same("rpb", layer.relative_bias)


def srwm(block: Any) -> Iterator[Slot]:
    weights = block.attention.weights
    heads, dim, columns = weights.shape
    widths = {"W_y": dim, "W_q": dim, "W_k": dim, "w_b": columns - 3 * dim}
    sources = {name: (1, heads, dim, width) for name, width in widths.items()}
    yield Slot(weights, sources, lambda *blocks: np.concatenate(blocks, axis=-1))
    yield from linear("out_linear", block.attention.out)
    yield from layer_norm("layer_norm", block.norm)


def nat_backbone(model: Any) -> Iterator[Slot]:
    for i, stem in enumerate(model.stem.convolutions):
        yield from convolution(f"embeddings.patch_embeddings.projection.{i}", stem)
    yield from layer_norm("embeddings.norm", model.stem.norm)
    for level, blocks in enumerate(model.stages):
        for i, block in enumerate(blocks):
            name = f"encoder.levels.{level}.layers.{i}"
            yield from _attention_and_mlp(name, block)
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


def longformer_encoder(encoder: Any) -> Iterator[Slot]:
    for kind in ("word", "position", "token_type"):
        table = getattr(encoder.embeddings, kind).embedding
        yield from same(f"embeddings.{kind}_embeddings.weight", table)
    yield from layer_norm("embeddings.LayerNorm", encoder.embeddings.norm)
    for i, layer in enumerate(encoder.layers):
        name = f"encoder.layer.{i}"
        yield from _attention_and_mlp(name, layer)
        for role in _QKV:
            projection = getattr(layer.attention, f"global_{role}")
            yield from linear(f"{name}.attention.self.{role}_global", projection)
        yield from layer_norm(f"{name}.attention.output.LayerNorm", layer.attention_norm)
        yield from layer_norm(f"{name}.output.LayerNorm", layer.mlp_norm)


def longformer_tensors(tensors: Mapping[str, Any], is_tied: bool) -> dict[str, Any]:
    """Under one name each, whichever version of transformers saved them."""
    aliases = {"lm_head.decoder.bias": "lm_head.bias"}
    if is_tied:
        aliases["lm_head.decoder.weight"] = _WORDS
    elif "lm_head.decoder.bias" in tensors:  # the other is then left over, and unused
        tensors = {name: x for name, x in tensors.items() if name != "lm_head.bias"}

    def rename(name: str) -> str:
        name = re.sub(r"^(longformer|roberta)\.", "", name)
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        name = name.replace("LayerNorm.beta", "LayerNorm.bias")
        return aliases.get(name, name)

    buffers = ("embeddings.position_ids", "embeddings.token_type_ids")
    return {name: x for name, x in renamed(tensors, rename).items() if name not in buffers}


def lengthened(tensors: Mapping[str, Any], reserved: int, max_length: int) -> dict[str, Any]:
    """A Longformer's from a RoBERTa's, whose first `reserved` positions belong to no token."""
    long = dict(tensors)
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.self\.(?:query|key|value))(\.weight|\.bias)", name):
            long.setdefault(f"{match[1]}_global{match[2]}", tensor)
    if _POSITIONS in tensors:
        table = as_numpy(_POSITIONS, tensors[_POSITIONS])
        rows = np.resize(np.arange(reserved, len(table)), max_length)
        long[_POSITIONS] = np.concatenate([table[:reserved], table[rows]])
    return long


def _attention_and_mlp(name: str, block: Any) -> Iterator[Slot]:
    for role in _QKV:
        yield from linear(f"{name}.attention.self.{role}", getattr(block.attention, role))
    yield from linear(f"{name}.attention.output.dense", block.attention.out)
    yield from linear(f"{name}.intermediate.dense", block.mlp.hidden)
    yield from linear(f"{name}.output.dense", block.mlp.out)
