"""A Longformer's sizes and options, and how `config.json` gives them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._layers.inputs import head_width
from jax_attn.models import _windows
from jax_attn.models._checkpoints.configs import ROBERTA_TYPES, shared_fields
from jax_attn.models._encoder_layer import Sizes
from jax_attn.models._fields import (
    activation,
    anything,
    check_fields,
    field,
    magnitude,
    natural,
    optional_count,
    optional_rate,
)
from jax_attn.models._parts import check_rate

# Where transformers' defaults are not those of the published base model.
_DEFAULTS = {"vocab_size": 30522, "type_vocab_size": 2, "layer_norm_eps": 1e-12}


@names_our_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class LongformerConfig:
    """The sizes and options of a `Longformer`. The defaults are the published base model's.

    Attributes:
        window: The tokens seen on each side, for all layers or for each. It is half of
            transformers' `attention_window`.
        dilation: The step between keys, for all layers or each. A layer may have one for each head.
        max_length: The longest input. It is `max_position_embeddings - pad_token_id - 1`.
        max_global_tokens: The most global tokens that an example may have, or None for any number.
            With a bound, devices that split the tokens exchange only those.
        num_labels: The number of classes in sequence and token classification.
        classifier_dropout: The classifiers' dropout rate. None means `hidden_dropout_prob`.
    """

    vocab_size: int = field(50265)
    hidden_size: int = field(768)
    num_hidden_layers: int = field(12)
    num_attention_heads: int = field(12)
    intermediate_size: int = field(3072)
    window: int | Sequence[int] = field(256, anything)
    dilation: int | Sequence[int | Sequence[int]] = field(1, anything)
    max_length: int = field(4096)
    max_global_tokens: int | None = field(None, optional_count)
    num_labels: int = field(2)
    type_vocab_size: int = field(1)
    pad_token_id: int = field(1, natural)
    sep_token_id: int = field(2, natural)
    tie_word_embeddings: bool = field(True, checks.flag)
    hidden_act: str = field("gelu", activation)
    hidden_dropout_prob: float = field(0.1, check_rate)
    attention_probs_dropout_prob: float = field(0.1, check_rate)
    classifier_dropout: float | None = field(None, optional_rate)
    layer_norm_eps: float = field(1e-5, magnitude)
    initializer_range: float = field(0.02, magnitude)

    def __post_init__(self) -> None:
        check_fields(self)
        head_width("hidden_size", self.hidden_size, self.num_attention_heads)
        self._patterns()

    def _patterns(self) -> _windows.Patterns:
        return _windows.patterns(self, self.num_hidden_layers, self.num_attention_heads)

    def _sizes(self) -> Sizes:
        return Sizes(
            self.hidden_size,
            self.num_attention_heads,
            self.intermediate_size,
            self.hidden_act,
            self.hidden_dropout_prob,
            self.attention_probs_dropout_prob,
        )


def roberta_fields(
    config: Mapping[str, Any], fields: Collection[str], types: Collection[str] = ROBERTA_TYPES
) -> dict[str, Any]:
    """Reads a RoBERTa's config. One that Longformer's script has lengthened has a window too."""
    # In transformers, max_length is the length of generated text.
    shared = shared_fields(config, types, {*fields} - {"max_length", "window", "dilation"})
    pad = checks.integer("pad_token_id", config.get("pad_token_id", 1), minimum=0)
    positions = config.get("max_position_embeddings", 512)
    layers = checks.positive("num_hidden_layers", config.get("num_hidden_layers", 12))
    separators = (config.get("sep_token_id"), config.get("eos_token_id"), 2)
    own = {
        "max_length": checks.integer("max_position_embeddings", positions, pad + 2) - pad - 1,
        "sep_token_id": next(token for token in separators if token is not None),
    }
    return _DEFAULTS | shared | own | _windows.read(config, layers)


def longformer_fields(config: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    types = ROBERTA_TYPES if _windows.is_authors(config) else ["longformer"]
    # transformers' Longformer, unlike its RoBERTa, never reads this one.
    return roberta_fields(config, {*fields} - {"classifier_dropout"}, types)


def saved_fields(config: LongformerConfig) -> dict[str, Any]:
    fields = dataclasses.asdict(config)
    del fields["window"], fields["dilation"]
    positions = config.pad_token_id + 1 + fields.pop("max_length")
    own = {"model_type": "longformer", "max_position_embeddings": positions}
    return fields | own | _windows.written(config)
