"""The rules that change the next token's scores, in transformers' order."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jax_attn.models._generation.settings import Settings


def _among(ids: Array, counts: Array, vocab_size: int) -> Bool[Array, " vocab"]:
    return jnp.zeros(vocab_size, bool).at[jnp.where(counts, ids, vocab_size)].set(True, mode="drop")


def _repeats(
    text: Array, length: Array, source: Array, source_length: Array | int, n: int, vocab_size: int
) -> Bool[Array, " vocab"]:
    """Marks the tokens that would make `text` end in an n-gram of `source`."""
    count = len(source) - n + 1
    if count < 1 or n > len(text):
        return jnp.zeros(vocab_size, bool)
    matches = (jnp.arange(count) + n <= source_length) & (length >= n - 1)
    for i in range(n - 1):
        matches &= source[i : i + count] == text[length - (n - 1) + i]
    return _among(source[n - 1 :], matches, vocab_size)


def _for_one(
    settings: Settings, length: Array, scores: Array, text: Array, document: Array
) -> Array:
    (vocab_size,), prompt = scores.shape, len(text) - settings.max_new_tokens

    def listed(ids: tuple[int, ...]) -> Array:
        return jnp.zeros(vocab_size, bool).at[np.array(ids, np.int32)].set(True)

    if (penalty := settings.repetition_penalty) != 1:
        seen = _among(text, jnp.arange(len(text)) < length, vocab_size)
        scores = jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    banned = listed(settings.eos_token_id) & (length - prompt < settings.min_new_tokens)
    if n := settings.no_repeat_ngram_size:
        banned |= _repeats(text, length, text, length, n, vocab_size)
    if n := settings.encoder_no_repeat_ngram_size:
        banned |= _repeats(text, length, document, len(document), n, vocab_size)
    scores = jnp.where(banned, -jnp.inf, scores)
    for forced, place in (
        (settings.forced_bos_token_id, 1),
        (settings.forced_eos_token_id, len(text) - 1),
    ):
        if forced:
            scores = jnp.where(length == place, jnp.where(listed(forced), 0, -jnp.inf), scores)
    return jnp.where(listed(settings.suppress_tokens), -jnp.inf, scores)


def adjusted(
    settings: Settings,
    length: Int32[Array, ""],
    scores: Float[Array, "batch beams vocab"],
    texts: Int32[Array, "batch beams steps"],
    documents: Int32[Array, "batch tokens"],
) -> Float[Array, "batch beams vocab"]:
    """Applies the rules to `scores`. `length` counts the tokens so far, with the prompt."""
    for_beams = jax.vmap(lambda *xs: _for_one(settings, length, *xs), in_axes=(0, 0, None))
    return jax.vmap(for_beams)(scores, texts, documents)
