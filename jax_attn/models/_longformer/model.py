"""The encoder and its heads, with the results of transformers' models."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int, Shaped

from jax_attn._dispatch.calls import BackendName
from jax_attn._layers.windowed import WindowedAttention
from jax_attn.models._checkpoints import pretrained, weights
from jax_attn.models._checkpoints.files import Checkpoint, Name
from jax_attn.models._longformer.config import LongformerConfig, longformer_fields, roberta_fields
from jax_attn.models._longformer.tokens import Tokens, check_tokens
from jax_attn.models._longformer.weights import (
    LONGFORMER_HEADS,
    lengthened,
    longformer_encoder,
    longformer_tensors,
)
from jax_attn.models._parts import ACTIVATIONS, Mlp, Parts, normal


def _look_up(table: nnx.Embed, indices: Array) -> Array:
    """On Explicit mesh axes, JAX must be told that the vectors are split as the indices are."""
    sharding = jax.typeof(indices).sharding
    return table(indices, out_sharding=sharding if any(sharding.spec) else None)


class Embeddings(nnx.Module):
    def __init__(self, config: LongformerConfig, parts: Parts) -> None:
        width, self.pad_token_id = config.hidden_size, config.pad_token_id
        self.word = parts.embedding(config.vocab_size, width)
        self.position = parts.embedding(config.pad_token_id + 1 + config.max_length, width)
        self.token_type = parts.embedding(config.type_vocab_size, width)
        self.norm = parts.norm(width)
        self.dropout = parts.dropout(config.hidden_dropout_prob)

    def __call__(self, tokens: Tokens) -> Array:
        # As in RoBERTa, positions count on from the pad token's id, and skip pad tokens.
        counts = tokens.ids != self.pad_token_id
        positions = self.pad_token_id + jnp.where(counts, jnp.cumsum(counts, -1, jnp.int32), 0)
        types = jnp.zeros_like(tokens.ids) if tokens.type_ids is None else tokens.type_ids
        x = _look_up(self.word, tokens.ids) + _look_up(self.position, positions)
        # The pad token's rows are never trained, as with PyTorch's `padding_idx`.
        x = jnp.where(counts[..., None], x, jax.lax.stop_gradient(x))
        x += _look_up(self.token_type, types)
        return self.dropout(self.norm(x))


class Layer(nnx.Module):
    def __init__(
        self, config: LongformerConfig, window: int, dilation: tuple[int, ...], parts: Parts
    ) -> None:
        width, rate = config.hidden_size, config.hidden_dropout_prob
        self.attention = WindowedAttention(
            config.num_attention_heads,
            width,
            window=window,
            dilation=dilation,
            global_projections=True,
            dropout_rate=config.attention_probs_dropout_prob,
            deterministic=False,
            **parts.attention_options,
        )
        self.dropout = parts.dropout(rate)
        self.attention_norm = parts.norm(width)
        self.mlp = Mlp(width, config.intermediate_size, config.hidden_act, rate, parts)
        self.mlp_norm = parts.norm(width)

    def __call__(self, x: Array, is_real: Array | None, is_global: Array | None) -> Array:
        attended = self.attention(x, token_mask=is_real, global_mask=is_global)
        if is_real is not None:  # transformers zeroes padding ahead of the output's projection
            bias: Any = self.attention.out.bias
            bias = jax.lax.broadcast_to_rank(bias[...].astype(attended.dtype), attended.ndim)
            attended = jnp.where(is_real[..., None], attended, bias)
        x = self.attention_norm(x + self.dropout(attended))
        return self.mlp_norm(x + self.mlp(x))


class _Model(nnx.Module):
    """The encoder, to which a subclass may add a head."""

    def __init__(
        self,
        config: LongformerConfig,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        backend: BackendName | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, LongformerConfig):
            raise TypeError(f"config must be jax_attn's LongformerConfig, got {type(config)}.")
        self.config, self._is_portable = config, backend == "xla"
        start = normal(config.initializer_range)
        parts = Parts(dtype, param_dtype, backend, rngs, start, config.layer_norm_eps)
        self.embeddings = Embeddings(config, parts)
        self.layers = nnx.List([Layer(config, *pattern, parts) for pattern in config._patterns()])
        self._add_head(parts)

    def __call__(
        self,
        input_ids: Int[ArrayLike, "*batch length"],
        attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        global_attention_mask: Shaped[ArrayLike, "*batch length"] | None = None,
        *,
        token_type_ids: Int[ArrayLike, "*batch length"] | None = None,
    ) -> Any:
        """Masks hold 0 and 1, or are bool. Any length up to `config.max_length` works.

        An id under a 0 of `attention_mask` is padding, and may be anything.
        """
        tokens = check_tokens(
            self.config, input_ids, attention_mask, global_attention_mask, token_type_ids
        )
        is_global = self._default_globals(tokens) if tokens.is_global is None else tokens.is_global
        x = self.embeddings(tokens)
        for layer in self.layers:
            x = layer(x, tokens.is_real, is_global)
        return self._apply_head(tokens.rules.guard(x, is_portable=self._is_portable), tokens)

    @classmethod
    def from_pretrained(cls, name: Name, *, revision: str | None = None, **options: Any) -> Self:
        """Loads a Longformer that transformers saved, with dropout off until `.train()`.

        A head that the checkpoint lacks is newly initialised, with a warning. Another warning
        names what the model leaves unused, such as another task's head.

        Args:
            name: A folder, or an id on the Hugging Face Hub.
            revision: A branch, tag or commit on the Hub.
            **options: The constructor's keywords, and fields of the config to change, such as
                `num_labels`, `window` or `dilation`.
        """
        checkpoint = Checkpoint(name, revision)
        saved = pretrained.read_config(LongformerConfig, checkpoint, longformer_fields)
        model = pretrained.build(cls, saved, options)
        tensors = longformer_tensors(checkpoint.tensors(), model.config.tie_word_embeddings)
        model._load(tensors, checkpoint, saved)
        return model

    @classmethod
    def from_roberta(
        cls,
        name: Name,
        max_length: int | None = None,
        window: int | tuple[int, ...] | None = None,
        *,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """Makes a RoBERTa long, as the paper does. The other arguments are `from_pretrained`'s.

        Its position embeddings are repeated up to `max_length`, and the global projections start as
        copies of the local ones. On a text within `window`, real tokens get RoBERTa's own results.

        By default `max_length` is 4,096, or the source's own if that is more, and `window` is 256,
        or half the source's `attention_window` if it has one.
        """
        checkpoint = Checkpoint(name, revision)
        saved = pretrained.read_config(LongformerConfig, checkpoint, roberta_fields)
        options["max_length"] = max(4096, saved.max_length) if max_length is None else max_length
        options["window"] = saved.window if window is None else window
        model = pretrained.build(cls, saved, options)
        tensors = longformer_tensors(checkpoint.tensors(), model.config.tie_word_embeddings)
        tensors = lengthened(tensors, saved.pad_token_id + 1, model.config.max_length)
        model._load(tensors, checkpoint, saved)
        return model

    def _load(
        self, tensors: Mapping[str, Any], source: Checkpoint, saved: LongformerConfig
    ) -> None:
        head = [*self._head_slots()]
        own = weights.shapes_of(head)
        unused = [name for name in tensors if name not in own and LONGFORMER_HEADS.fullmatch(name)]
        has_other_labels = self.config.num_labels != saved.num_labels
        if has_other_labels and not isinstance(self, LongformerForSequenceClassification):
            raise TypeError(f"num_labels means nothing to a {type(self).__name__}.")
        body = [*longformer_encoder(self)]
        pretrained.load(self, body, head, tensors, source, has_other_labels, unused)

    def _add_head(self, parts: Parts) -> None:
        pass

    def _default_globals(self, tokens: Tokens) -> Array | None:
        return None

    def _apply_head(self, x: Array, tokens: Tokens) -> Any:
        return x

    def _head_slots(self) -> Iterator[weights.Slot]:
        return iter(())


class Longformer(_Model):
    """The encoder. It gives `[*batch, length, hidden_size]`, and by default no token is global."""


class LongformerForMaskedLM(_Model):
    """Gives logits, `[*batch, length, vocab_size]`. By default no token is global."""

    def _add_head(self, parts: Parts) -> None:
        width, words = self.config.hidden_size, self.config.vocab_size
        self.head_hidden = parts.linear(width, width)
        self.head_norm = parts.norm(width)
        is_tied = self.config.tie_word_embeddings
        self.head_words = nnx.data(None if is_tied else parts.embedding(words, width))
        self.head_bias = nnx.Param(jnp.zeros(words, parts.param_dtype))

    def _apply_head(self, x: Array, tokens: Tokens) -> Array:
        x = self.head_norm(ACTIVATIONS["gelu"](self.head_hidden(x)))
        logits = (self.embeddings.word if self.head_words is None else self.head_words).attend(x)
        return logits + jax.lax.broadcast_to_rank(
            self.head_bias[...].astype(logits.dtype), logits.ndim
        )

    def _head_slots(self) -> Iterator[weights.Slot]:
        yield from weights.linear("lm_head.dense", self.head_hidden)
        yield from weights.layer_norm("lm_head.layer_norm", self.head_norm)
        yield from weights.same("lm_head.bias", self.head_bias)
        if self.head_words is not None:
            yield from weights.same("lm_head.decoder.weight", self.head_words.embedding)


class LongformerForSequenceClassification(_Model):
    """Gives logits, `[*batch, num_labels]`, from the first real token, by default a global one."""

    def _add_head(self, parts: Parts) -> None:
        width, rate = self.config.hidden_size, self.config.classifier_dropout
        self.head_dropout = parts.dropout(self.config.hidden_dropout_prob if rate is None else rate)
        self.head_hidden = parts.linear(width, width)
        self.head_out = parts.linear(width, self.config.num_labels)

    def _default_globals(self, tokens: Tokens) -> Array:
        return tokens.first()

    def _apply_head(self, x: Array, tokens: Tokens) -> Array:
        if x.shape[-2] == 0:
            raise ValueError("input_ids must have a first token to classify, and it is empty.")
        first = x[..., 0, :]
        if tokens.is_real is not None:
            found = jnp.where(tokens.first()[..., None], x, 0).sum(-2)
            first = jnp.where(tokens.is_real.any(-1, keepdims=True), found, first)
        x = jnp.tanh(self.head_hidden(self.head_dropout(first)))
        return self.head_out(self.head_dropout(x))

    def _head_slots(self) -> Iterator[weights.Slot]:
        yield from weights.linear("classifier.dense", self.head_hidden)
        yield from weights.linear("classifier.out_proj", self.head_out)


class LongformerForQuestionAnswering(_Model):
    """Gives `(start_logits, end_logits)`, each `[*batch, length]`.

    By default the question is global: in `<s> question </s></s> context </s>`, every token before
    the first separator.
    """

    def _add_head(self, parts: Parts) -> None:
        self.head_out = parts.linear(self.config.hidden_size, 2)

    def _default_globals(self, tokens: Tokens) -> Array:
        separators = jnp.cumsum(tokens.ids == self.config.sep_token_id, -1, jnp.int32)
        # With one alone, the whole text would be taken for the question.
        rule = (
            f"each example needs a question and a context, and so at least two of sep_token_id="
            f"{self.config.sep_token_id}; one has {{}}. Tokenize them as a pair, or pass "
            "global_attention_mask."
        )
        count = separators.max(-1, initial=0)
        tokens.rules.require(count >= 2, rule, count)
        return separators == 0

    def _apply_head(self, x: Array, tokens: Tokens) -> tuple[Array, Array]:
        logits = self.head_out(x)
        return logits[..., 0], logits[..., 1]

    def _head_slots(self) -> Iterator[weights.Slot]:
        return weights.linear("qa_outputs", self.head_out)
