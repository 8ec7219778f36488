"""The windows of an encoder's layers, in our configs and in transformers'."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jax_attn._core import checks
from jax_attn.models._fields import natural

# The modes of Longformer's own repository that compute a sliding window.
_WINDOW_MODES = (None, "longformer", "sliding_chunks", "tvm")

Patterns = list[tuple[int, tuple[int, ...]]]


def patterns(config: Any, layers: int, heads: int) -> Patterns:
    """Each layer's window, and its heads' dilations."""

    def by_head(name: str, value: object) -> tuple[int, ...]:
        return checks.one_or_each(name, value, heads, "head", checks.positive)

    windows = checks.one_or_each("window", config.window, layers, "layer", natural)
    dilations = checks.one_or_each("dilation", config.dilation, layers, "layer", by_head)
    return list(zip(windows, dilations, strict=True))


def cut(saved: Any, layers: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Adds to `options` the windows of as many of `saved`'s first layers as they ask for."""
    count = checks.positive(layers, options.get(layers, getattr(saved, layers)))
    by_layer = {name: getattr(saved, name) for name in ("window", "dilation")}
    return {n: x[:count] for n, x in by_layer.items() if checks.is_sequence(x)} | dict(options)


def _half(name: str, width: Any) -> int:
    if checks.positive(name, width) % 2:
        raise ValueError(f"{name} must be even, got {width}.")
    return width // 2


def is_authors(saved: Mapping[str, Any]) -> bool:
    """Whether Longformer's own code wrote the config, keeping RoBERTa's or BART's `model_type`."""
    is_converted = saved.get("model_type") in ("longformer", "led")
    return not is_converted and saved.get("attention_mode") in ("sliding_chunks", "tvm")


def read(saved: Mapping[str, Any], layers: int) -> dict[str, Any]:
    if (mode := saved.get("attention_mode")) not in _WINDOW_MODES:
        raise ValueError(f"attention_mode must be a sliding window's, got {mode!r:.60}.")
    # The authors' code counts one side, and transformers both.
    widths = saved.get("attention_window", None if is_authors(saved) else 512)
    one_side = checks.positive if is_authors(saved) else _half
    windows = checks.one_or_each("attention_window", widths, layers, "layer", one_side)
    return {
        "window": windows if checks.is_sequence(widths) else windows[0],
        "dilation": saved.get("attention_dilation") or 1,
    }


def as_in(config: Any, layers: Iterable[Any]) -> Any:
    """Returns `config` with the windows that the layers have now, if it can express them."""
    attentions = [getattr(layer, "attention", None) for layer in layers]
    windows = tuple(getattr(attention, "window", None) for attention in attentions)
    own = tuple(window for window, _ in config._patterns())
    if windows == own or len(windows) != len(own) or not all(type(w) is int for w in windows):
        return config
    return dataclasses.replace(config, window=windows[0] if len({*windows}) == 1 else windows)


def written(config: Any) -> dict[str, Any]:
    windows, dilations = zip(*config._patterns(), strict=True)
    for name, is_lost in (("dilation", max(map(max, dilations)) > 1), ("window", 0 in windows)):
        if is_lost:
            raise ValueError(
                f"transformers cannot express {name}={getattr(config, name)}, so nothing is saved. "
                "Store nnx.state(model) with Orbax."
            )
    widths = [2 * window for window in windows]
    return {
        "attention_window": widths if checks.is_sequence(config.window) else widths[0],
        "attention_dilation": None if config.dilation == 1 else [1] * len(windows),
    }
