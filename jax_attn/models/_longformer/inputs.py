"""The checks of a Longformer's call, and its embeddings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jax_attn._core import checks
from jax_attn._core.counting import count_so_far
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._ops.sequences import check_segment_ids
from jax_attn.models._longformer.config import LongformerConfig
from jax_attn.models._parts import Parts
from jax_attn.models._tokens import Tokens, check_flags, check_ids, check_length, indices, look_up

_TOO_LONG = (
    "{} has {{}} tokens, and the model has position embeddings for max_length={} "
    "(max_position_embeddings less the reserved ones). Truncate the text, or make a longer model "
    "with from_roberta."
)


class Inputs(NamedTuple):
    tokens: Tokens  # with `vectors`, its ids only tell padding apart
    vectors: Array | None
    positions: Array
    types: Array
    rules: Preconditions  # with which the model guards its result


def check_inputs(
    config: LongformerConfig,
    input_ids: ArrayLike | None,
    attention_mask: ArrayLike | None,
    global_attention_mask: ArrayLike | None,
    token_type_ids: ArrayLike | None,
    inputs_embeds: ArrayLike | None,
    position_ids: ArrayLike | None,
    segment_ids: ArrayLike | None,
) -> Inputs:
    pad, vectors = config.pad_token_id, None
    if (input_ids is None) == (inputs_embeds is None):
        raise TypeError("give input_ids or inputs_embeds, and not both.")
    if inputs_embeds is None:
        ids = check_ids("input_ids", input_ids)
    else:
        vectors = checks.floats("inputs_embeds", inputs_embeds)
        if vectors.ndim < 2 or vectors.shape[-1] != config.hidden_size:
            raise ValueError(
                f"inputs_embeds must be [*batch, length, hidden_size={config.hidden_size}], got "
                f"{vectors.shape}."
            )
        ids = jnp.full_like(vectors[..., 0], int(pad == 0), jnp.int32)
    shape, rules = ids.shape, Preconditions(ids.ndim - 1)
    segments = check_segment_ids(segment_ids, shape)
    if segments is None and position_ids is None:
        name = "input_ids" if vectors is None else "inputs_embeds"
        check_length(rules, ids, config.max_length, _TOO_LONG.format(name, config.max_length))
    is_real = check_flags(rules, "attention_mask", attention_mask, shape)
    is_global = check_flags(rules, "global_attention_mask", global_attention_mask, shape)

    def rows(name: str, values: ArrayLike, count: int, padding: int) -> Array:
        return indices(rules, name, check_ids(name, values, shape), count, is_real, padding)

    ids = indices(rules, "input_ids", ids, config.vocab_size, is_real, pad)
    # One for all tokens, or XLA would gather them to sum the gradient of that one row.
    types = jnp.zeros((1,) * ids.ndim, jnp.int32)
    if token_type_ids is not None:
        types = rows("token_type_ids", token_type_ids, config.type_vocab_size, 0)
    if position_ids is not None:
        positions = rows("position_ids", position_ids, pad + 1 + config.max_length, pad)
    else:  # as in RoBERTa, they count on from the pad token's id, and skip pad tokens
        counts = jnp.where(ids != pad, count_so_far(ids != pad, segments), 0)
        positions = pad + counts
        if segments is not None:
            rule = _TOO_LONG.format("a segment", config.max_length)
            rules.require(counts <= config.max_length, rule, counts)
    tokens = jax.tree.map(jnp.asarray, Tokens(ids, is_real, is_global, segments))
    return Inputs(tokens, vectors, positions, types, rules)


class Embeddings(nnx.Module):
    def __init__(self, config: LongformerConfig, parts: Parts) -> None:
        width, self.pad_token_id = config.hidden_size, config.pad_token_id
        self.word = parts.embedding(config.vocab_size, width)
        self.position = parts.embedding(config.pad_token_id + 1 + config.max_length, width)
        self.token_type = parts.embedding(config.type_vocab_size, width)
        self.norm = parts.norm(width)
        self.dropout = parts.dropout(config.hidden_dropout_prob)

    def __call__(self, inputs: Inputs) -> Array:
        ids, pad = inputs.tokens.ids, self.pad_token_id
        x = look_up(self.word, ids, untrained=pad)
        if inputs.vectors is not None:
            x = jnp.where((ids != pad)[..., None], inputs.vectors.astype(x.dtype), x)
        x += look_up(self.position, inputs.positions, untrained=pad)
        return self.dropout(self.norm(x + look_up(self.token_type, inputs.types)))
