"""What transformers calls an LED's weights."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_attn.models._checkpoints.weights import (
    QKV,
    Slot,
    as_numpy,
    layer_norm,
    linear,
    renamed,
    same,
)

BIAS = "final_logits_bias"
OTHER_HEADS = re.compile(r"(classification_head\.(dense|out_proj)|qa_outputs)\.(weight|bias)")

_WORDS = "led.shared.weight"
WORD_AXES = {_WORDS: 0, BIAS: 1}
_BART_RESERVED = 2  # rows of its position embeddings that belong to no token
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}


def _encoder_attention(name: str, layer: Any) -> Iterator[Slot]:
    for role in QKV:
        theirs = f"{name}.self_attn.longformer_self_attn.{role}"
        yield from linear(theirs, getattr(layer.attention, role))
        yield from linear(f"{theirs}_global", getattr(layer.attention, f"global_{role}"))
    yield from linear(f"{name}.self_attn.output", layer.attention.out)


def _decoder_attentions(name: str, layer: Any) -> Iterator[Slot]:
    for ours, theirs in _PROJECTIONS.items():
        yield from linear(f"{name}.self_attn.{theirs}", getattr(layer.attention, ours))
        yield from linear(f"{name}.encoder_attn.{theirs}", getattr(layer.cross_attention, ours))
    yield from layer_norm(f"{name}.encoder_attn_layer_norm", layer.cross_attention_norm)


def led_slots(model: Any) -> Iterator[Slot]:
    yield from same(_WORDS, model.words.embedding)
    yield Slot(model.logits_bias, {BIAS: (1, model.config.vocab_size)})
    for side, attentions in (("encoder", _encoder_attention), ("decoder", _decoder_attentions)):
        stack = getattr(model, side)
        yield from same(f"led.{side}.embed_positions.weight", stack.position.embedding)
        yield from layer_norm(f"led.{side}.layernorm_embedding", stack.norm)
        for i, layer in enumerate(stack.layers):
            name = f"led.{side}.layers.{i}"
            yield from attentions(name, layer)
            yield from layer_norm(f"{name}.self_attn_layer_norm", layer.attention_norm)
            yield from linear(f"{name}.fc1", layer.mlp.hidden)
            yield from linear(f"{name}.fc2", layer.mlp.out)
            yield from layer_norm(f"{name}.final_layer_norm", layer.mlp_norm)


def led_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each tensor one name, whether the model was saved with its head or without."""

    def rename(name: str) -> str:
        name = re.sub(r"^(?=(encoder|decoder|shared)\.)", "led.", name)
        return re.sub(r"^(led\.(en|de)coder\.embed_tokens|lm_head)\.weight$", _WORDS, name)

    versions = ("led.encoder.version", "led.decoder.version")  # left by fairseq
    return {name: x for name, x in renamed(tensors, rename).items() if name not in versions}


def lengthened(tensors: Mapping[str, Any], max_length: int) -> dict[str, Any]:
    """Converts a BART's tensors into an LED's."""
    roles = {theirs: ours for ours, theirs in _PROJECTIONS.items()}
    long = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(led\.encoder\..*\.self_attn)\.((?:[qkv]|out)_proj)(\.\w+)", name)
        if match and match[2] == "out_proj":
            long[f"{match[1]}.output{match[3]}"] = tensor
        elif match:
            local = f"{match[1]}.longformer_self_attn.{roles[match[2]]}"
            long[local + match[3]] = long[f"{local}_global{match[3]}"] = tensor
        elif name.endswith("embed_positions.weight"):
            table = as_numpy(name, tensor)[_BART_RESERVED:]
            is_encoder = name.startswith("led.encoder.")
            long[name] = np.resize(table, (max_length, *table.shape[1:])) if is_encoder else table
        else:
            long[name] = tensor
    return long
