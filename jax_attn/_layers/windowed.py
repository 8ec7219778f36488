"""The windowed attention layer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_attn._backends import Backend
from jax_attn._layers.attention import DEFAULT_KERNEL_INIT, AttentionMixin, NnxAttention, Parameters
from jax_attn._layers.inputs import check_sequence, without_padding
from jax_attn._ops import checks
from jax_attn._ops.attention import check_token_mask
from jax_attn._ops.windowed import Window, check_pattern, windowed_attention


class WindowedMixin(AttentionMixin):
    window: Window
    dilation: int | Sequence[int]
    is_causal: bool
    global_projections: bool

    def _bias_shape(self) -> tuple[int, ...] | None:
        pattern = check_pattern(self.window, self.dilation, self.is_causal, self.num_heads)
        return pattern.bias_shape() if self.use_relative_bias else None

    def _projection_shapes(self, in_features: int) -> dict[str, tuple[int, int]]:
        shapes = super()._projection_shapes(in_features)
        if checks.flag("global_projections", self.global_projections):
            shapes |= {f"global_{name}": shape for name, shape in shapes.items()}
        return shapes

    def _forward(
        self,
        parameters: Parameters,
        in_features: int,
        x: Any,
        token_mask: Any,
        segment_ids: Any,
        global_mask: Any,
        context: Any,
        context_mask: Any,
    ) -> Array:
        x = check_sequence(x, in_features)
        token_mask = check_token_mask(token_mask, x.shape[:-1])
        x = without_padding(x, token_mask)
        global_qkv: Any = None
        if self.global_projections and global_mask is not None:
            names = ("global_query", "global_key", "global_value")
            global_qkv = tuple(parameters.projections[name](x) for name in names)
        operation = functools.partial(
            windowed_attention,
            window=self.window,
            dilation=self.dilation,
            is_causal=self.is_causal,
            token_mask=token_mask,
            segment_ids=segment_ids,
            global_mask=global_mask,
            global_qkv=global_qkv,
        )
        return self._attend(operation, parameters, x, token_mask, context, context_mask, 1)


class WindowedAttention(WindowedMixin, NnxAttention):
    """`windowed_attention` between input and output projections, with no residual or norm.

    Options and parameters are named as in `nnx.MultiHeadAttention`, so its weights load here.

    Args:
        num_heads: The number of query heads.
        in_features: The width of the input, and of the output.
        window: As in `windowed_attention`, like `dilation`, `is_causal`, `scale`, `softcap` and
            `backend`.
        global_projections: Gives global queries projections of their own, as Longformer does:
            `global_query`, `global_key` and `global_value`.
        use_relative_bias: Adds the parameter `relative_bias`, which starts at zero.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        window: Window,
        dilation: int | Sequence[int] = 1,
        is_causal: bool = False,
        global_projections: bool = False,
        qkv_features: int | None = None,
        num_kv_heads: int | None = None,
        use_bias: bool = True,
        use_relative_bias: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        backend: Backend | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.window = checks.hashable(window)
        self.dilation = checks.hashable(dilation)
        self.is_causal = checks.hashable(is_causal)
        self.global_projections = global_projections
        super().__init__(
            num_heads,
            in_features,
            qkv_features=qkv_features,
            num_kv_heads=num_kv_heads,
            use_bias=use_bias,
            use_relative_bias=use_relative_bias,
            scale=scale,
            softcap=softcap,
            dropout_rate=dropout_rate,
            deterministic=deterministic,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            backend=backend,
            rngs=rngs,
        )

    def __call__(
        self,
        x: Float[ArrayLike, "*batch length in_features"],
        *,
        token_mask: Bool[ArrayLike, "*batch length"] | None = None,
        segment_ids: Int[ArrayLike, "*batch length"] | None = None,
        global_mask: Bool[ArrayLike, "*batch length"] | None = None,
        context: Float[ArrayLike, "*batch m in_features"] | None = None,
        context_mask: Bool[ArrayLike, "*batch m"] | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Float[Array, "*batch length in_features"]:
        """Every query also sees `context`, through `key` and `value`. Padding gives zeros."""
        parameters = self._parameters(deterministic, rngs)
        return self._forward(
            parameters,
            self.in_features,
            x,
            token_mask,
            segment_ids,
            global_mask,
            context,
            context_mask,
        )
