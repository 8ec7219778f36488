"""Greedy search, sampling and beam search, each as one loop of fixed shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.loops import ceil_div
from jax_attn.models._generation.sampling import Sampling
from jax_attn.models._generation.scores import adjusted
from jax_attn.models._generation.settings import Settings

# From `[batch, rows, count]` ids, the first one's position and the caches, to the last one's logits
# and the caches.
Step = Callable[[Array, Array, Any], tuple[Array, Any]]

_PIECE = 16


class _Texts(NamedTuple):
    """Each example's candidate texts, best first. An empty place has a score of -inf."""

    ids: Array  # [batch, count, steps]
    scores: Array  # [batch, count]

    def best(self, count: int) -> tuple["_Texts", Array]:
        scores, places = jax.lax.top_k(self.scores, count)
        return _Texts(_pick(self.ids, places), scores), places


class _Loop(NamedTuple):
    length: Array
    caches: Any
    running: _Texts  # scored by their log-probability
    ended: _Texts  # scored by that over the length's penalty
    is_done: Array  # [batch] with beams, and otherwise [batch, rows]


def _pick(x: Array, places: Array) -> Array:
    return jax.vmap(lambda rows, at: rows.at[at].get(mode="promise_in_bounds"))(x, places)


def _inherit(caches: Any, parents: Array, filled: Array) -> Any:
    """Gives each beam its parent's cache. Only the `filled` slots move, in place, piece by piece.

    An array with more axes than `[batch, beams]` has the slots next. The others count tokens,
    of which all beams have as many.
    """
    slots = min(x.shape[2] for x in jax.tree.leaves(caches) if x.ndim > 2)
    size = min(slots, _PIECE)

    def move(index: Array, caches: Any) -> Any:
        # The last piece may overlap the one before, whose slots must not move twice.
        start = jnp.minimum(index * size, slots - size)
        is_new = start + jnp.arange(size, dtype=jnp.int32) >= index * size

        def in_piece(x: Array) -> Array:
            old = jax.lax.dynamic_slice_in_dim(x, start, size, 2)
            moves = jnp.expand_dims(is_new, (0, 1, *range(3, x.ndim)))
            new = jnp.where(moves, _pick(old, parents), old)
            return jax.lax.dynamic_update_slice_in_dim(x, new, start, 2)

        return jax.tree.map(lambda x: in_piece(x) if x.ndim > 2 else x, caches)

    return jax.lax.fori_loop(jnp.int32(0), ceil_div(filled, size), move, caches)


def _is_end(ids: Array, settings: Settings) -> Array:
    return jnp.isin(ids, jnp.array(settings.eos_token_id, jnp.int32))


def _advance_apart(
    loop: _Loop, logits: Array, documents: Array, settings: Settings, sampling: Sampling | None
) -> _Loop:
    """Gives each row its best token, or a sample."""
    scores = adjusted(settings, loop.length, logits, loop.running.ids, documents)
    is_done = loop.is_done | (scores == -jnp.inf).all(2)  # no token may follow
    if sampling is not None:
        scores = sampling.perturbed(sampling.narrowed(scores, settings.top_k, 1), loop.length)
    token = jnp.where(is_done, settings.pad_token_id, jax.lax.argmax(scores, 2, jnp.int32))
    texts = loop.running._replace(ids=loop.running.ids.at[..., loop.length].set(token))
    return loop._replace(running=texts, ended=texts, is_done=is_done | _is_end(token, settings))


def _advance_beams(
    loop: _Loop, logits: Array, documents: Array, settings: Settings, sampling: Sampling | None
) -> _Loop:
    batch, beams, vocab_size = logits.shape
    length, penalty = loop.length, settings.length_penalty
    last = loop.running.ids.shape[-1] - 1
    ways = max(2, 1 + len(settings.eos_token_id))
    scores = adjusted(settings, length, jax.nn.log_softmax(logits), loop.running.ids, documents)
    if sampling is not None:
        scores = sampling.narrowed(scores, settings.top_k, ways)
    scores = (scores + loop.running.scores[..., None]).reshape(batch, beams * vocab_size)

    # Enough candidates that `beams` go on, even if every beam ends in every way.
    ranked = scores if sampling is None else sampling.perturbed(scores, length)
    _, places = jax.lax.top_k(ranked, beams * min(ways, vocab_size))
    if sampling is not None:  # the draws go on by their own scores
        places = _pick(places, jax.lax.top_k(_pick(scores, places), places.shape[1])[1])
    scores = _pick(scores, places)
    parents, tokens = jnp.divmod(places, vocab_size)
    ids = _pick(loop.running.ids, parents).at[..., length].set(tokens)
    ends = _is_end(tokens, settings) | (length == last)
    running, survivors = _Texts(ids, jnp.where(ends, -jnp.inf, scores)).best(beams)
    caches = _inherit(loop.caches, _pick(parents, survivors), length)

    # Only a candidate that would have been a beam may end.
    new_tokens = (length + settings.max_new_tokens - last).astype(scores.dtype)
    counts = ends[:, :beams] & ~loop.is_done[:, None]
    finals = _Texts(
        ids[:, :beams], jnp.where(counts, scores[:, :beams] / new_tokens**penalty, -jnp.inf)
    )
    ended, _ = jax.tree.map(lambda *xs: jnp.concatenate(xs, 1), loop.ended, finals).best(beams)

    # Where no token may follow any beam and none has ended, the best text so far is the result.
    is_stuck = scores[:, 0] == -jnp.inf
    has_nothing = is_stuck & (ended.scores[:, 0] == -jnp.inf) & ~loop.is_done
    ended = ended._replace(ids=jnp.where(has_nothing[:, None, None], loop.running.ids, ended.ids))

    worst = ended.scores[:, -1]
    if settings.early_stopping is True:
        is_done = worst > -jnp.inf
    else:
        may_grow = settings.early_stopping == "never" and penalty > 0
        hope = (
            running.scores[:, 0] / (settings.max_new_tokens if may_grow else new_tokens) ** penalty
        )
        is_done = hope <= worst
    return _Loop(length, caches, running, ended, loop.is_done | is_done | is_stuck)


def search(
    step: Step,
    caches: Any,
    documents: Array,
    prompts: Array,
    settings: Settings,
    sampling: Sampling | None,
) -> Array:
    """Continues each prompt, and gives `[batch, num_return_sequences, steps]`.

    The arrays of `caches` start with `[batch, settings.rows]`.
    """
    (batch, prompt), has_beams = prompts.shape, settings.num_beams > 1
    shape, advance = (batch, settings.rows), _advance_beams if has_beams else _advance_apart
    ids = jnp.full((*shape, prompt + settings.max_new_tokens), settings.pad_token_id, jnp.int32)
    ids = ids.at[..., :prompt].set(prompts[:, None])
    dtype = sum_dtype(jax.eval_shape(step, ids[..., :1], jnp.int32(0), caches)[0].dtype)
    none = _Texts(ids, jnp.full(shape, -jnp.inf, dtype))
    if prompt > 1:
        _, caches = step(ids[..., : prompt - 1], jnp.int32(0), caches)

    def goes_on(loop: _Loop) -> Array:
        return (loop.length < ids.shape[-1]) & ~loop.is_done.all()

    def add_token(loop: _Loop) -> _Loop:
        last = loop.length - 1
        logits, caches = step(loop.running.ids[..., last, None], last, loop.caches)
        loop = loop._replace(caches=caches)
        loop = advance(loop, logits.astype(dtype), documents, settings, sampling)
        return loop._replace(length=loop.length + 1)

    start = none._replace(scores=none.scores.at[:, 0].set(0))
    is_done = jnp.zeros(batch if has_beams else shape, bool)
    loop = _Loop(jnp.int32(prompt), caches, start, none, is_done)
    return jax.lax.while_loop(goes_on, add_token, loop).ended.ids[
        :, : settings.num_return_sequences
    ]
