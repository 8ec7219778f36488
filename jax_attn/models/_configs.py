"""The sizes and options of Longformer and NAT. Fields have transformers' names and meanings."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

from jax_attn._layers.inputs import head_width
from jax_attn._ops import checks
from jax_attn.models._parts import ACTIVATIONS, check_rate

Check = Callable[[str, Any], Any]


def _natural(name: str, value: object) -> int:
    return checks.integer(name, value, minimum=0)


def _magnitude(name: str, value: object) -> float:
    if (number := checks.number(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, got {value}.")
    return number


def _activation(name: str, value: object) -> object:
    if value not in [*ACTIVATIONS]:
        raise ValueError(f"{name} must be one of {', '.join(ACTIVATIONS)}; got {value!r}.")
    return value


def _optional_rate(name: str, value: object) -> float | None:
    return None if value is None else check_rate(name, value)


def _counts(name: str, values: Any) -> tuple[int, ...]:
    if not checks.is_sequence(values) or len(values) == 0:
        raise TypeError(f"{name} must have an integer for each stage, got {values!r}.")
    return tuple(checks.positive(name, value) for value in values)


def _field(default: Any, check: Check = checks.positive) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


def _any(name: str, value: Any) -> Any:
    return checks.hashable(value)


def _check_fields(config: Any) -> None:
    """Also makes them hashable."""
    for field in dataclasses.fields(config):
        value = field.metadata["check"](field.name, getattr(config, field.name))
        object.__setattr__(config, field.name, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongformerConfig:
    """The defaults are those of the published base model.

    Attributes:
        window: The tokens seen on each side, for all layers or for each. It is half of
            transformers' `attention_window`.
        dilation: For all layers, or for each. A layer's may in turn have one for each head.
        max_length: The longest input. It is `max_position_embeddings - pad_token_id - 1`.
        num_labels: For sequence classification.
        classifier_dropout: For its head. None takes `hidden_dropout_prob`.
    """

    vocab_size: int = _field(50265)
    hidden_size: int = _field(768)
    num_hidden_layers: int = _field(12)
    num_attention_heads: int = _field(12)
    intermediate_size: int = _field(3072)
    window: int | Sequence[int] = _field(256, _any)
    dilation: int | Sequence[int | Sequence[int]] = _field(1, _any)
    max_length: int = _field(4096)
    num_labels: int = _field(2)
    type_vocab_size: int = _field(1)
    pad_token_id: int = _field(1, _natural)
    sep_token_id: int = _field(2, _natural)
    tie_word_embeddings: bool = _field(True, checks.flag)
    hidden_act: str = _field("gelu", _activation)
    hidden_dropout_prob: float = _field(0.1, check_rate)
    attention_probs_dropout_prob: float = _field(0.1, check_rate)
    classifier_dropout: float | None = _field(None, _optional_rate)
    layer_norm_eps: float = _field(1e-5, _magnitude)
    initializer_range: float = _field(0.02, _magnitude)

    def __post_init__(self) -> None:
        _check_fields(self)
        head_width("hidden_size", self.hidden_size, self.num_attention_heads)
        self._patterns()

    def _patterns(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each layer's window, and its heads' dilations."""

        def by_head(name: str, value: object) -> tuple[int, ...]:
            heads = self.num_attention_heads
            return checks.one_or_each(name, value, heads, "head", checks.positive)

        layers = self.num_hidden_layers
        windows = checks.one_or_each("window", self.window, layers, "layer", _natural)
        dilations = checks.one_or_each("dilation", self.dilation, layers, "layer", by_head)
        return list(zip(windows, dilations, strict=True))


# From Hassani and others (2023) and Hassani and Shi (2022), for ImageNet at 224 x 224. Each has the
# first stage's width, the third's depth, `mlp_ratio` and `drop_path_rate`.
_NAT_SIZES = {
    "mini": (64, 6, 3, 0.2),
    "tiny": (64, 18, 3, 0.2),
    "small": (96, 18, 2, 0.3),
    "base": (128, 18, 2, 0.5),
}
_WITH_LAYER_SCALE = ("nat-small", "nat-base", "dinat-base")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NATConfig:
    """The defaults are those of NAT-Mini, and `published` gives the others.

    Attributes:
        embed_dim: The first stage's width. Each later stage doubles it.
        dilations: For each stage, one value or one for each block. They make the model a DiNAT.
        drop_path_rate: The last block's. It grows linearly from 0 in the first.
        layer_scale_init_value: 0 for no layer scale.
    """

    embed_dim: int = _field(64, lambda name, value: checks.integer(name, value, minimum=2))
    depths: Sequence[int] = _field((3, 4, 6, 5), _counts)
    num_heads: Sequence[int] = _field((2, 4, 8, 16), _counts)
    kernel_size: int = _field(7)
    dilations: Sequence[int | Sequence[int]] | None = _field(None, _any)
    mlp_ratio: float = _field(3.0, _magnitude)
    num_channels: int = _field(3)
    num_labels: int = _field(1000)
    qkv_bias: bool = _field(True, checks.flag)
    hidden_act: str = _field("gelu", _activation)
    hidden_dropout_prob: float = _field(0.0, check_rate)
    attention_probs_dropout_prob: float = _field(0.0, check_rate)
    drop_path_rate: float = _field(0.2, check_rate)
    layer_scale_init_value: float = _field(0.0, _magnitude)
    layer_norm_eps: float = _field(1e-5, _magnitude)
    initializer_range: float = _field(0.02, _magnitude)

    def __post_init__(self) -> None:
        _check_fields(self)
        checks.one_or_each("num_heads", self.num_heads, len(self.depths), "stage", checks.positive)
        checks.positive("embed_dim * mlp_ratio", int(self.embed_dim * self.mlp_ratio))
        for stage, heads in enumerate(self.num_heads):
            head_width(f"embed_dim * {2**stage}", self.embed_dim << stage, heads)
        self._dilations()

    @classmethod
    def published(cls, name: str, **changes: Any) -> Self:
        """`name` is "nat" or "dinat", a hyphen, and "mini", "tiny", "small" or "base"."""
        names = [f"{family}-{size}" for family in ("nat", "dinat") for size in _NAT_SIZES]
        if name not in names:
            raise ValueError(f"name must be one of {', '.join(names)}; got {name!r}.")
        family, size = name.split("-")
        width, depth, mlp_ratio, drop_path_rate = _NAT_SIZES[size]
        depths = (3, 4, depth, 5)
        # Every second block spreads its window over the whole map.
        dilations = [[8 >> s if i % 2 else 1 for i in range(n)] for s, n in enumerate(depths)]
        fields: dict[str, Any] = {
            "embed_dim": width,
            "depths": depths,
            "num_heads": [(width << stage) // 32 for stage in range(4)],
            "dilations": dilations if family == "dinat" else None,
            "mlp_ratio": mlp_ratio,
            "drop_path_rate": drop_path_rate,
            "layer_scale_init_value": 1e-5 if name in _WITH_LAYER_SCALE else 0,
        }
        return cls(**fields | changes)

    def _dilations(self) -> list[tuple[int, ...]]:
        """Of each stage's blocks."""
        given = 1 if self.dilations is None else self.dilations
        stages = checks.one_or_each("dilations", given, len(self.depths), "stage", _any)
        return [
            checks.one_or_each(f"dilations[{i}]", stage, depth, "block", checks.positive)
            for i, (stage, depth) in enumerate(zip(stages, self.depths, strict=True))
        ]
