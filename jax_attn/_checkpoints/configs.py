"""From transformers' `config.json` to the fields of our configurations."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jax_attn._ops import checks

# Keys that change what a model computes, with the one value that ours can have.
_FIXED = {
    "add_cross_attention": False,
    "autoregressive": False,
    "is_causal": False,
    "is_decoder": False,
    "patch_size": 4,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
}

# The modes of Longformer's own repository that compute a sliding window.
_WINDOW_MODES = (None, "longformer", "sliding_chunks", "tvm")

# Where transformers' defaults are not those of the published base model.
_LONGFORMER_DEFAULTS = {"vocab_size": 30522, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
_DINAT_DILATIONS = ((1, 8, 1), (1, 4, 1, 4), (1, 2, 1, 2, 1, 2), (1, 1, 1, 1, 1))

ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert")


@contextlib.contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot build a model from {name}'s config.json: {error}") from None


def _shared_fields(
    config: Mapping[str, Any], types: Collection[str], fields: Collection[str]
) -> dict[str, Any]:
    """Those that have transformers' own names."""
    if (found := config.get("model_type")) not in types:
        remedy = {"longformer": "Longformer.from_pretrained"} | dict.fromkeys(
            ROBERTA_TYPES, "Longformer.from_roberta"
        )
        raise ValueError(
            f"model_type must be {' or '.join(map(repr, types))}, got {found!r}."
            + (f" {remedy[found]} reads that." if found in [*remedy] else "")
        )
    for key, value in _FIXED.items():
        if config.get(key) not in (value, None):
            raise ValueError(f"{key} must be {value!r}, got {config[key]!r:.60}.")
    if own_code := [
        key
        for key in config.get("auto_map") or ()
        if "Tokenizer" not in key and "Processor" not in key
    ]:
        raise ValueError(
            f"auto_map gives {own_code[0]} code of its own, which may be another model."
        )
    labels = config.get("id2label")
    count = len(labels) if labels else config.get("num_labels", 2)
    return {key: config[key] for key in fields if key in config} | {"num_labels": count}


def _half(name: str, width: Any) -> int:
    if checks.positive(name, width) % 2:
        raise ValueError(f"{name} must be even, got {width}.")
    return width // 2


def roberta_fields(
    config: Mapping[str, Any], fields: Collection[str], types: Collection[str] = ROBERTA_TYPES
) -> dict[str, Any]:
    """A RoBERTa that Longformer's own script has lengthened has a window too."""
    # In transformers, max_length is the length of generated text.
    shared = _shared_fields(config, types, {*fields} - {"max_length", "window", "dilation"})
    if (mode := config.get("attention_mode")) not in _WINDOW_MODES:
        raise ValueError(f"attention_mode must be a sliding window's, got {mode!r:.60}.")
    pad = checks.integer("pad_token_id", config.get("pad_token_id", 1), minimum=0)
    positions = config.get("max_position_embeddings", 512)
    layers = checks.positive("num_hidden_layers", config.get("num_hidden_layers", 12))
    widths = config.get("attention_window", 512)
    windows = checks.one_or_each("attention_window", widths, layers, "layer", _half)
    separators = (config.get("sep_token_id"), config.get("eos_token_id"), 2)
    own = {
        "max_length": checks.integer("max_position_embeddings", positions, pad + 2) - pad - 1,
        "sep_token_id": next(token for token in separators if token is not None),
        "window": windows if "attention_window" in config else windows[0],
        "dilation": config.get("attention_dilation") or 1,
    }
    return _LONGFORMER_DEFAULTS | shared | own


def longformer_fields(config: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    # transformers' Longformer, unlike its RoBERTa, never reads this one.
    return roberta_fields(config, {*fields} - {"classifier_dropout"}, ["longformer"])


def nat_fields(config: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    values = {"drop_path_rate": 0.1} | _shared_fields(config, ["nat", "dinat"], fields)
    if config["model_type"] == "dinat" and not values.get("dilations"):
        values["dilations"] = _DINAT_DILATIONS
    return values
