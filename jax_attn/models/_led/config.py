"""An LED's sizes and options, from and to `config.json`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._layers.inputs import head_width
from jax_attn.models import _windows
from jax_attn.models._checkpoints.configs import shared_fields
from jax_attn.models._encoder_layer import Sizes
from jax_attn.models._fields import (
    activation,
    anything,
    check_fields,
    field,
    magnitude,
    natural,
    optional_count,
)
from jax_attn.models._parts import check_rate


@names_our_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class LEDConfig:
    """The sizes and options of an `LED`. The defaults are the published large model's sizes.

    Attributes:
        window: The tokens seen on each side in the encoder, for all layers or for each. It is half
            of transformers' `attention_window`.
        dilation: The step between keys, for all layers or each. A layer may have one for each head.
        max_length: The longest input, which is `max_encoder_position_embeddings`.
        max_global_tokens: The most global tokens that an example may have, or None for any number.
            With a bound, devices that split the tokens exchange only those.
    """

    vocab_size: int = field(50265)
    d_model: int = field(1024)
    encoder_layers: int = field(12)
    encoder_attention_heads: int = field(16)
    encoder_ffn_dim: int = field(4096)
    decoder_layers: int = field(12)
    decoder_attention_heads: int = field(16)
    decoder_ffn_dim: int = field(4096)
    window: int | Sequence[int] = field(512, anything)
    dilation: int | Sequence[int | Sequence[int]] = field(1, anything)
    max_length: int = field(16384)
    max_global_tokens: int | None = field(None, optional_count)
    max_decoder_position_embeddings: int = field(1024)
    pad_token_id: int = field(1, natural)
    eos_token_id: int | Sequence[int] | None = field(2, anything)
    decoder_start_token_id: int = field(2, natural)
    activation_function: str = field("gelu", activation)
    dropout: float = field(0.1, check_rate)
    attention_dropout: float = field(0.0, check_rate)
    activation_dropout: float = field(0.0, check_rate)
    encoder_layerdrop: float = field(0.0, check_rate)
    decoder_layerdrop: float = field(0.0, check_rate)
    init_std: float = field(0.02, magnitude)

    def __post_init__(self) -> None:
        check_fields(self)
        for heads in (self.encoder_attention_heads, self.decoder_attention_heads):
            head_width("d_model", self.d_model, heads)
        self._patterns()

    def _patterns(self) -> _windows.Patterns:
        return _windows.patterns(self, self.encoder_layers, self.encoder_attention_heads)

    def _sizes(self, side: str) -> Sizes:
        heads, hidden = (getattr(self, f"{side}_{name}") for name in ("attention_heads", "ffn_dim"))
        rates = self.dropout, self.attention_dropout, self.activation_dropout
        return Sizes(self.d_model, heads, hidden, self.activation_function, *rates)


def _fields(config: Mapping[str, Any], fields: Collection[str], kind: str) -> dict[str, Any]:
    # In transformers, max_length is the length of generated text.
    shared = shared_fields(config, [kind], {*fields} - {"max_length", "window", "dilation"})
    del shared["num_labels"]
    if config.get("tie_word_embeddings") is False:
        raise ValueError("tie_word_embeddings must be True.")
    layers = checks.positive("encoder_layers", config.get("encoder_layers", 12))
    return shared | _windows.read(config, layers)


def led_fields(config: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    if config.get("model_type") == "bart" and _windows.is_authors(config):
        return bart_fields(config, fields)
    length = config.get("max_encoder_position_embeddings", 16384)
    return _fields(config, fields, "led") | {"max_length": length}


def bart_fields(config: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Reads a BART's config. One that LED's script lengthened has a window and two lengths."""
    shared = _fields(config, fields, "bart")
    if config.get("scale_embedding"):
        raise ValueError("scale_embedding must be False, since an LED has none.")
    length = config.get("max_position_embeddings", 1024)
    own = {"max_length": config.get("max_encoder_position_embeddings", length)}
    own |= {} if "attention_window" in config else {"window": LEDConfig.window}
    return {"max_decoder_position_embeddings": length} | shared | own


def saved_fields(config: LEDConfig) -> dict[str, Any]:
    fields = dataclasses.asdict(config)
    del fields["window"], fields["dilation"]
    own = {
        "model_type": "led",
        "architectures": ["LEDForConditionalGeneration"],
        "max_encoder_position_embeddings": fields.pop("max_length"),
    }
    return fields | own | _windows.written(config)
