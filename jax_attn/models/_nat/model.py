"""The classifier, as transformers has it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._core.sharding import device_count, gathered, split_like, split_over
from jax_attn._dispatch.calls import BackendName
from jax_attn._layers.adapters import merge_adapters
from jax_attn._layers.neighborhood import NeighborhoodAttention
from jax_attn._layers.watching import watching_part
from jax_attn.models._checkpoints import pretrained, saving, weights
from jax_attn.models._checkpoints.files import Checkpoint, Name
from jax_attn.models._nat.config import NATConfig, nat_fields, saved_fields
from jax_attn.models._nat.weights import nat_backbone, nat_tensors
from jax_attn.models._parts import TORCH_EPSILON, Mlp, Parts, normal
from jax_attn.models._remat import run_block


def _fit(x: Array, sides: Sequence[int]) -> Array:
    """Gathers each side of a map whose next length its Explicit mesh axes would not divide."""
    for axis, side in zip((-3, -2), sides, strict=True):
        if split_over(x, axis) and side % device_count(split_over(x, axis), x):
            x = gathered(x, axis)
    return x


class Downsampler(nnx.Module):
    """Convolutions that each halve the map, one for each width after the first, and a norm."""

    def __init__(self, widths: Sequence[int], use_bias: bool, parts: Parts) -> None:
        self.convolutions = nnx.List(
            [parts.halving_convolution(*pair, use_bias) for pair in pairwise(widths)]
        )
        self.norm = parts.norm(widths[-1], TORCH_EPSILON)  # upstream's config does not reach it

    def __call__(self, x: Array) -> Array:
        for convolution in self.convolutions:
            x = convolution(_fit(x, [(side + 1) // 2 for side in x.shape[-3:-1]]))
        return self.norm(x)


class PaddedAttention(NeighborhoodAttention):
    """Attention that pads a small map with zeros and sees them, as upstream's weights expect."""

    def __call__(self, x: Any, **options: Any) -> Any:
        height, width = x.shape[-3:-1]
        pattern = self._pattern()
        least = pattern.kernel_size[0] * pattern.dilation[0]
        # Within `batched`, the sides are symbolic.
        padding = [(0, jax.core.max_dim(least - side, 0)) for side in (height, width)]
        for axis, (_, more) in zip((-3, -2), padding, strict=True):
            x = gathered(x, axis) if split_over(x, axis) and more else x
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 3), *padding, (0, 0)])
        with watching_part((height, width)):
            return super().__call__(x, **options)[..., :height, :width, :]


class Block(nnx.Module):
    def __init__(
        self, config: NATConfig, stage: int, dilation: int, drop_path_rate: float, parts: Parts
    ) -> None:
        width, rate = config.embed_dim << stage, config.attention_probs_dropout_prob
        self.attention_norm = parts.norm(width)
        self.attention = PaddedAttention(
            config.num_heads[stage],
            width,
            kernel_size=(config.kernel_size,) * 2,
            dilation=dilation,
            use_relative_bias=True,
            dropout_rate=rate,
            deterministic=False,
            use_qkv_bias=config.qkv_bias,
            **parts.attention_options,
        )
        self.dropout = parts.dropout(rate)
        self.mlp_norm = parts.norm(width)
        hidden = int(config.mlp_ratio * width)
        self.mlp = Mlp(width, hidden, config.hidden_act, config.hidden_dropout_prob, parts)
        self.drop_path = parts.dropout(drop_path_rate)
        scale = config.layer_scale_init_value
        self.layer_scale = nnx.data(
            nnx.Param(jnp.full((2, width), scale, parts.param_dtype)) if scale else None
        )

    def __call__(self, x: Array) -> Array:
        x += self._branch(0, self.dropout(self.attention(self.attention_norm(x))))
        return x + self._branch(1, self.mlp(self.mlp_norm(x)))

    def _branch(self, index: int, x: Array) -> Array:
        if self.layer_scale is not None:
            x *= jax.lax.broadcast_to_rank(self.layer_scale[index].astype(x.dtype), x.ndim)
        by_example = split_like(jnp.ones((*x.shape[:-3], 1, 1, 1), x.dtype), x, x.ndim)
        return x * self.drop_path(by_example)


class NAT(nnx.Module):
    """An image classifier on neighborhood attention. With `config.dilations` it is a DiNAT.

    Images are channels-last, of any size, and already normalised.
    """

    @names_our_keywords
    def __init__(
        self,
        config: NATConfig,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        backend: BackendName | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, NATConfig):
            raise TypeError(f"config must be a NATConfig, got {type(config)}.")
        self.config, self._origin = config, saving.Origin()
        self._recomputes = checks.flag("remat", remat)
        start = normal(config.initializer_range)
        parts = Parts(dtype, param_dtype, backend, rngs, start, config.layer_norm_eps)
        widths = [config.embed_dim << stage for stage in range(len(config.depths))]
        rates = iter(np.linspace(0, config.drop_path_rate, sum(config.depths)).tolist())

        self.stem = Downsampler([config.num_channels, widths[0] // 2, widths[0]], True, parts)
        self.dropout = parts.dropout(config.hidden_dropout_prob)
        self.stages = nnx.List(
            [
                nnx.List([Block(config, stage, step, next(rates), parts) for step in dilations])
                for stage, dilations in enumerate(config._dilations())
            ]
        )
        self.downsamplers = nnx.List([Downsampler(pair, False, parts) for pair in pairwise(widths)])
        self.norm = parts.norm(widths[-1])
        self.classifier = parts.linear(widths[-1], config.num_labels)

    @names_our_keywords
    def __call__(
        self, images: Float[ArrayLike, "*batch height width channels"]
    ) -> Float[Array, "*batch num_labels"]:
        """Classifies the images, and returns their logits."""
        return self.classifier(self.norm(self.features(images)[-1]).mean((-3, -2)))

    def features(self, images: Float[ArrayLike, "*batch height width channels"]) -> list[Array]:
        """Returns each stage's feature map, channels-last, at 1/4, 1/8... of the images' size."""
        x = self.dropout(self.stem(self._check_images(images)))
        pyramid = []
        for stage, blocks in enumerate(self.stages):
            if stage > 0:
                x = self.downsamplers[stage - 1](x)
            for block in blocks:
                x = run_block(self._recomputes, block, x)
            pyramid.append(x)
        return pyramid

    @classmethod
    def from_pretrained(cls, name: Name, *, revision: str | None = None, **options: Any) -> Self:
        """Loads a `nat` or `dinat` that transformers saved, with dropout off until `.train()`.

        The classifier is newly initialised, with a warning, if the checkpoint has none or
        `num_labels` is changed.

        Args:
            name: A folder, or an id on the Hugging Face Hub.
            revision: A branch, tag or commit on the Hub.
            **options: The constructor's keywords, and fields of the config to change, such as
                `num_labels` or `dilations`.
        """
        checkpoint = Checkpoint(name, revision)
        saved = pretrained.read_config(NATConfig, checkpoint, nat_fields)
        model = pretrained.build(cls, saved, options)
        model._load(nat_tensors(checkpoint.tensors()), checkpoint, saved)
        return model

    def save_pretrained(self, folder: Name) -> None:
        """Writes a checkpoint that transformers loads as a `DinatForImageClassification`.

        A NAT is saved as an undilated DiNAT, with any adapters merged. If saving is interrupted or
        fails, the folder holds one whole checkpoint, the old or the new. Other files there stay.
        """
        model = merge_adapters(self)

        def slots() -> list[weights.Slot]:
            return [*weights.prefixed("dinat.", nat_backbone(model)), *model._head_slots()]

        def rebuild(stored: Mapping[str, Any]) -> NAT:
            return NAT(pretrained.config_from(NATConfig, stored, nat_fields), rngs=nnx.Rngs(0))

        fields = saved_fields(self.config)
        # The head may have been replaced.
        fields["num_labels"] = getattr(model.classifier, "out_features", fields["num_labels"])
        saving.save(model, folder, slots, fields, rebuild)

    def _load(self, tensors: Mapping[str, Any], source: Checkpoint, saved: NATConfig) -> None:
        body, head = [*nat_backbone(self)], [*self._head_slots()]
        has_other_labels = self.config.num_labels != saved.num_labels
        pretrained.load(self, body, [head], tensors, source, has_other_labels)
        self._origin = saving.Origin.of(source.config)

    def _head_slots(self) -> Iterator[weights.Slot]:
        return weights.linear("classifier", self.classifier)

    def _check_images(self, images: Any) -> Array:
        x, channels = checks.floats("images", images), self.config.num_channels
        if x.ndim >= 3 and x.shape[-1] == channels and 0 not in x.shape[-3:]:
            return x
        message = f"images must be [*batch, height, width, {channels}], got shape {x.shape}."
        if x.ndim >= 3 and x.shape[-3] == channels:
            message += " They look channels-first: pass jnp.moveaxis(images, -3, -1)."
        raise ValueError(message)
