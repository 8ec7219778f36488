"""A NAT's sizes and options, and how `config.json` gives them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._layers.inputs import head_width
from jax_attn.models._checkpoints.configs import shared_fields
from jax_attn.models._fields import (
    activation,
    anything,
    check_fields,
    counts,
    field,
    magnitude,
)
from jax_attn.models._parts import check_rate

# transformers' default.
_DINAT_DILATIONS = ((1, 8, 1), (1, 4, 1, 4), (1, 2, 1, 2, 1, 2), (1, 1, 1, 1, 1))

# From Hassani and others (2023) and Hassani and Shi (2022), for ImageNet at 224 x 224. Each has the
# first stage's width, the third's depth, `mlp_ratio` and `drop_path_rate`.
_NAT_SIZES = {
    "mini": (64, 6, 3, 0.2),
    "tiny": (64, 18, 3, 0.2),
    "small": (96, 18, 2, 0.3),
    "base": (128, 18, 2, 0.5),
    "large": (192, 18, 2, 0.35),  # only as a DiNAT
}
_WITH_LAYER_SCALE = ("nat-small", "nat-base", "dinat-base")


@names_our_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class NATConfig:
    """The sizes and options of a `NAT`. The defaults are NAT-Mini's, and `published` has others.

    Attributes:
        embed_dim: The first stage's width. Each later stage doubles it.
        dilations: For each stage, one dilation or one for each block. They make the model a DiNAT.
        drop_path_rate: The last block's rate of stochastic depth. It grows linearly from 0.
        layer_scale_init_value: The initial factor on each block's branches, or 0 for no factor.
    """

    embed_dim: int = field(64, lambda name, value: checks.integer(name, value, minimum=2))
    depths: Sequence[int] = field((3, 4, 6, 5), counts)
    num_heads: Sequence[int] = field((2, 4, 8, 16), counts)
    kernel_size: int = field(7)
    dilations: Sequence[int | Sequence[int]] | None = field(None, anything)
    mlp_ratio: float = field(3.0, magnitude)
    num_channels: int = field(3)
    num_labels: int = field(1000)
    qkv_bias: bool = field(True, checks.flag)
    hidden_act: str = field("gelu", activation)
    hidden_dropout_prob: float = field(0.0, check_rate)
    attention_probs_dropout_prob: float = field(0.0, check_rate)
    drop_path_rate: float = field(0.2, check_rate)
    layer_scale_init_value: float = field(0.0, magnitude)
    layer_norm_eps: float = field(1e-5, magnitude)
    initializer_range: float = field(0.02, magnitude)

    def __post_init__(self) -> None:
        check_fields(self)
        checks.one_or_each("num_heads", self.num_heads, len(self.depths), "stage", checks.positive)
        checks.positive("embed_dim * mlp_ratio", int(self.embed_dim * self.mlp_ratio))
        for stage, heads in enumerate(self.num_heads):
            head_width(f"embed_dim * {2**stage}", self.embed_dim << stage, heads)
        self._dilations()

    @classmethod
    def published(cls, name: str, **changes: Any) -> Self:
        """Returns a published model's config, with the fields in `changes` replaced.

        `name` is "nat" or "dinat", a hyphen, and "mini", "tiny", "small" or "base". There is also
        "dinat-large".
        """
        names = [f"{family}-{size}" for family in ("nat", "dinat") for size in _NAT_SIZES]
        names.remove("nat-large")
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
        """Returns the dilation of each block in each stage."""
        given = 1 if self.dilations is None else self.dilations
        stages = checks.one_or_each("dilations", given, len(self.depths), "stage", anything)
        return [
            checks.one_or_each(f"dilations[{i}]", stage, depth, "block", checks.positive)
            for i, (stage, depth) in enumerate(zip(stages, self.depths, strict=True))
        ]


def nat_fields(config: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    values = {"drop_path_rate": 0.1} | shared_fields(config, ["nat", "dinat"], fields)
    if config["model_type"] == "dinat" and not values.get("dilations"):
        values["dilations"] = _DINAT_DILATIONS
    depths = values.get("depths", NATConfig.depths)
    if values.get("dilations") == [[1] * depth for depth in counts("depths", depths)]:
        values["dilations"] = None
    return values


def saved_fields(config: NATConfig) -> dict[str, Any]:
    """Returns the fields to save, always as a `dinat`, since transformers has dropped `nat`."""
    return dataclasses.asdict(config) | {
        "model_type": "dinat",
        "architectures": ["DinatForImageClassification"],
        "dilations": config._dilations(),
    }
