"""The distribution from which `generate` samples, by transformers' rules and in their order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Sampling(NamedTuple):
    """These are traced, so new values do not recompile."""

    rng: Array
    temperature: Array
    top_p: Array | None

    def narrowed(self, scores: Float[Array, "*rows vocab"], top_k: int, least: int) -> Array:
        """Gives -inf to the tokens that may not be drawn, but keeps at `least` so many.

        A `top_k` of 0 keeps all. Tokens of equal scores stay or go together.
        """
        scores /= self.temperature.astype(scores.dtype)
        if not top_k and self.top_p is None:
            return scores
        best, _ = jax.lax.top_k(
            scores, min(max(top_k or scores.shape[-1], least), scores.shape[-1])
        )
        scores = jnp.where(scores < best[..., -1:], -jnp.inf, scores)
        if self.top_p is None:
            return scores
        shares = jnp.exp(best - jax.nn.logsumexp(scores, -1, keepdims=True))
        ranks = jax.lax.broadcasted_iota(jnp.int32, best.shape, best.ndim - 1)
        stays = (shares.cumsum(-1) - shares < self.top_p.astype(scores.dtype)) | (ranks < least)
        lowest = best.min(-1, keepdims=True, where=stays, initial=jnp.inf)
        return jnp.where(scores < lowest, -jnp.inf, scores)

    def perturbed(self, scores: Array, step: Array) -> Array:
        """Adds Gumbel noise. The best of the results are then draws without replacement."""
        key = jax.random.fold_in(self.rng, step)
        return scores + jax.random.gumbel(key, scores.shape, scores.dtype)
