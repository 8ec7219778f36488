"""Longformer's public classes, with the results of transformers' models."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_attn._core import checks
from jax_attn._core.counting import count_in_all, count_so_far, place_of_first, places
from jax_attn._core.sharding import split_over
from jax_attn._layers.inputs import without_padding
from jax_attn._ops.rolling import take
from jax_attn.models._checkpoints import weights
from jax_attn.models._longformer.config import LongformerConfig
from jax_attn.models._longformer.inputs import Inputs
from jax_attn.models._longformer.model import LongformerBase
from jax_attn.models._parts import ACTIVATIONS, Parts, add_bias


def _from_first_token(head: Callable[[Array], Array], x: Array, inputs: Inputs) -> Array:
    """Applies `head` to each example's first real token or, for each token, to its segment's."""
    tokens = inputs.tokens
    if x.shape[-2] == 0:
        raise ValueError("input_ids must have a first token to classify, and it is empty.")
    if tokens.segment_ids is not None:
        is_real = jnp.ones_like(tokens.ids, bool) if tokens.is_real is None else tokens.is_real
        firsts = place_of_first(is_real, tokens.segment_ids)
        return without_padding(take(head(x)[..., None], firsts)[..., 0], tokens.is_real)
    if tokens.is_real is None and not split_over(x, -2):
        return head(x[..., 0, :])
    first = 0 if tokens.is_real is None else place_of_first(tokens.is_real, None)
    return head(jnp.where((places(tokens.ids) == first)[..., None], x, 0).sum(-2))


def _separators(config: LongformerConfig, inputs: Inputs) -> Array:
    """Counts the separators at or before each token of `<s> first </s></s> second </s>`."""
    if inputs.vectors is not None:
        raise ValueError(
            "inputs_embeds needs global_attention_mask here, since the default finds the question "
            "by its ids."
        )
    ids, segments = inputs.tokens.ids, inputs.tokens.segment_ids
    is_separator = ids == config.sep_token_id
    so_far = count_so_far(is_separator, segments)
    if segments is None:
        count = so_far.max(-1, initial=0)
        holds = count >= 2
    else:
        count = count_in_all(is_separator, segments)
        holds = (count >= 2) | (ids == config.pad_token_id)
    # With one alone, the whole text would be taken for the question.
    rule = (
        f"each example needs a question and a context, and so at least two of sep_token_id="
        f"{config.sep_token_id}; one has {{}}. Tokenize them as a pair, or pass "
        "global_attention_mask."
    )
    inputs.rules.require(holds, rule, count)
    return so_far


class Longformer(LongformerBase):
    """The Longformer encoder for long documents. It returns `[*batch, length, hidden_size]`.

    By default no token is global. With `add_pooling_layer=True` it also returns the pooler's output
    for the first real token, `[*batch, hidden_size]`. With `segment_ids` that output is
    `[*batch, length, hidden_size]`, and each token holds the output for its document.
    """

    _ARCHITECTURE = "LongformerModel"

    def __init__(
        self, config: LongformerConfig, *, add_pooling_layer: bool = False, **options: Any
    ) -> None:
        self._pools = checks.flag("add_pooling_layer", add_pooling_layer)
        super().__init__(config, **options)

    def _head_options(self) -> dict[str, Any]:
        return {"add_pooling_layer": self._pools}

    def _add_head(self, parts: Parts) -> None:
        if self._pools:
            self.pooler = parts.linear(self.config.hidden_size, self.config.hidden_size)

    def _apply_head(self, x: Array, inputs: Inputs) -> Any:
        if not self._pools:
            return x
        return x, _from_first_token(lambda first: jnp.tanh(self.pooler(first)), x, inputs)


class LongformerForMaskedLM(LongformerBase):
    """A Longformer that predicts masked tokens, with logits of `[*batch, length, vocab_size]`.

    By default no token is global.
    """

    _ARCHITECTURE = "LongformerForMaskedLM"

    def _add_head(self, parts: Parts) -> None:
        width, words = self.config.hidden_size, self.config.vocab_size
        self.head_hidden = parts.linear(width, width)
        self.head_norm = parts.norm(width)
        is_tied = self.config.tie_word_embeddings
        self.head_words = nnx.data(None if is_tied else parts.embedding(words, width))
        self.head_bias = nnx.Param(jnp.zeros(words, parts.param_dtype))

    def _apply_head(self, x: Array, inputs: Inputs) -> Array:
        x = self.head_norm(ACTIVATIONS["gelu"](self.head_hidden(x)))
        words = self.embeddings.word if self.head_words is None else self.head_words
        return add_bias(words.attend(x), self.head_bias)

    def _head_slots(self) -> Iterator[weights.Slot]:
        yield from weights.linear("lm_head.dense", self.head_hidden)
        yield from weights.layer_norm("lm_head.layer_norm", self.head_norm)
        yield from weights.same("lm_head.bias", self.head_bias)
        if self.head_words is not None:
            yield from weights.same("lm_head.decoder.weight", self.head_words.embedding)

    def _saved_head(self) -> Iterator[weights.Slot]:
        yield from self._head_slots()
        if self.head_words is not None:  # transformers then unties the bias too
            yield from weights.same("lm_head.decoder.bias", self.head_bias)


class _Classifier(LongformerBase):
    _HAS_LABELS = True

    head_out: nnx.Linear

    def _dropout_rate(self) -> float:
        rate = self.config.classifier_dropout
        return self.config.hidden_dropout_prob if rate is None else rate

    def _saved_fields(self) -> dict[str, Any]:
        if self._dropout_rate() != self.config.hidden_dropout_prob:
            raise ValueError(
                f"transformers cannot express classifier_dropout={self._dropout_rate()}, so "
                "nothing is saved. To give it up, set model.config to a copy in which it is None."
            )
        fields = super()._saved_fields()
        if self._HAS_LABELS:  # the head may have been replaced
            fields["num_labels"] = getattr(self.head_out, "out_features", fields["num_labels"])
        return fields


class LongformerForSequenceClassification(_Classifier):
    """A Longformer that classifies whole texts, with logits of `[*batch, num_labels]`.

    The head reads the first real token, which is global by default. With `segment_ids` the logits
    are `[*batch, length, num_labels]`, and each token holds its document's logits.
    """

    _ARCHITECTURE = "LongformerForSequenceClassification"
    _DEFAULT_GLOBAL_TOKENS = 1

    def _add_head(self, parts: Parts) -> None:
        width = self.config.hidden_size
        self.head_dropout = parts.dropout(self._dropout_rate())
        self.head_hidden = parts.linear(width, width)
        self.head_out = parts.linear(width, self.config.num_labels)

    def _default_globals(self, inputs: Inputs) -> Array:
        return inputs.tokens.first()

    def _apply_head(self, x: Array, inputs: Inputs) -> Array:
        def head(first: Array) -> Array:
            hidden = jnp.tanh(self.head_hidden(self.head_dropout(first)))
            return self.head_out(self.head_dropout(hidden))

        return _from_first_token(head, x, inputs)

    def _head_slots(self) -> Iterator[weights.Slot]:
        yield from weights.linear("classifier.dense", self.head_hidden)
        yield from weights.linear("classifier.out_proj", self.head_out)


class LongformerForTokenClassification(_Classifier):
    """A Longformer that classifies each token, with logits of `[*batch, length, num_labels]`.

    By default no token is global.
    """

    _ARCHITECTURE = "LongformerForTokenClassification"

    def _add_head(self, parts: Parts) -> None:
        self.head_dropout = parts.dropout(self._dropout_rate())
        self.head_out = parts.linear(self.config.hidden_size, self.config.num_labels)

    def _apply_head(self, x: Array, inputs: Inputs) -> Array:
        return self.head_out(self.head_dropout(x))

    def _head_slots(self) -> Iterator[weights.Slot]:
        return weights.linear("classifier", self.head_out)


class LongformerForMultipleChoice(_Classifier):
    """A Longformer that scores choices: `[*batch, choices, length]` gives `[*batch, choices]`.

    By default the choice is global: in `<s> context </s></s> choice </s>`, every token after the
    one that follows the first separator.
    """

    _ARCHITECTURE = "LongformerForMultipleChoice"
    _HAS_LABELS = False
    _TAKES_SEGMENTS = False

    def _add_head(self, parts: Parts) -> None:
        self.pooler = parts.linear(self.config.hidden_size, self.config.hidden_size)
        self.head_dropout = parts.dropout(self._dropout_rate())
        self.head_out = parts.linear(self.config.hidden_size, 1)

    def _default_globals(self, inputs: Inputs) -> Array:
        return count_so_far(_separators(self.config, inputs) > 0, None) > 2

    def _apply_head(self, x: Array, inputs: Inputs) -> Array:
        pooled = jnp.tanh(_from_first_token(self.pooler, x, inputs))
        return self.head_out(self.head_dropout(pooled))[..., 0]

    def _head_slots(self) -> Iterator[weights.Slot]:
        return weights.linear("classifier", self.head_out)


class LongformerForQuestionAnswering(LongformerBase):
    """A Longformer that finds the span of a text that answers a question.

    It returns `(start_logits, end_logits)`, each `[*batch, length]`. By default the question is
    global: in `<s> question </s></s> context </s>`, every token before the first separator.
    """

    _ARCHITECTURE = "LongformerForQuestionAnswering"

    def _add_head(self, parts: Parts) -> None:
        self.head_out = parts.linear(self.config.hidden_size, 2)

    def _default_globals(self, inputs: Inputs) -> Array:
        return _separators(self.config, inputs) == 0

    def _apply_head(self, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        logits = self.head_out(x)
        return logits[..., 0], logits[..., 1]

    def _head_slots(self) -> Iterator[weights.Slot]:
        return weights.linear("qa_outputs", self.head_out)

    def _saved_fields(self) -> dict[str, Any]:
        return super()._saved_fields() | {"num_labels": 2}  # transformers sizes this head by it
