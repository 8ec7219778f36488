"""What transformers calls a Longformer's weights."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_attn.models._checkpoints.weights import (
    QKV,
    Slot,
    as_numpy,
    attention_and_mlp,
    layer_norm,
    linear,
    renamed,
    same,
)

_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
# An untied decoder has its own bias, and transformers then saves `lm_head.bias` but never uses it.
IDLE_BIAS = "idle bias"
WORD_AXES = dict.fromkeys([_WORDS, "lm_head.bias", "lm_head.decoder.weight", IDLE_BIAS], 0)

# What a Longformer's checkpoint may hold beside the encoder, whichever head is being loaded.
LONGFORMER_HEADS = re.compile(
    r"(lm_head(\.dense|\.layer_norm|\.decoder)?|classifier(\.dense|\.out_proj)?|qa_outputs"
    r"|pooler\.dense)\.(weight|bias)"
)


def longformer_encoder(encoder: Any) -> Iterator[Slot]:
    for kind in ("word", "position", "token_type"):
        table = getattr(encoder.embeddings, kind).embedding
        yield from same(f"embeddings.{kind}_embeddings.weight", table)
    yield from layer_norm("embeddings.LayerNorm", encoder.embeddings.norm)
    for i, layer in enumerate(encoder.layers):
        name = f"encoder.layer.{i}"
        yield from attention_and_mlp(name, layer)
        for role in QKV:
            projection = getattr(layer.attention, f"global_{role}")
            yield from linear(f"{name}.attention.self.{role}_global", projection)
        yield from layer_norm(f"{name}.attention.output.LayerNorm", layer.attention_norm)
        yield from layer_norm(f"{name}.output.LayerNorm", layer.mlp_norm)


def longformer_tensors(tensors: Mapping[str, Any], is_tied: bool) -> dict[str, Any]:
    """Gives each tensor one name, whichever version of transformers saved it."""
    aliases = {"lm_head.decoder.bias": "lm_head.bias"}
    if is_tied:
        aliases["lm_head.decoder.weight"] = _WORDS
    elif "lm_head.decoder.bias" in tensors:
        aliases["lm_head.bias"] = IDLE_BIAS

    def rename(name: str) -> str:
        name = re.sub(r"^(longformer|roberta)\.", "", name)
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        name = name.replace("LayerNorm.beta", "LayerNorm.bias")
        return aliases.get(name, name)

    buffers = ("embeddings.position_ids", "embeddings.token_type_ids")
    return {name: x for name, x in renamed(tensors, rename).items() if name not in buffers}


def lengthened(tensors: Mapping[str, Any], reserved: int, max_length: int) -> dict[str, Any]:
    """Converts a RoBERTa's tensors to a Longformer's. No token has the first `reserved` rows."""
    long = dict(tensors)
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.self\.(?:query|key|value))(\.weight|\.bias)", name):
            long.setdefault(f"{match[1]}_global{match[2]}", tensor)
    if _POSITIONS in tensors:
        table = as_numpy(_POSITIONS, tensors[_POSITIONS])
        rows = np.resize(np.arange(reserved, len(table)), max_length)
        long[_POSITIONS] = np.concatenate([table[:reserved], table[rows]])
    return long
