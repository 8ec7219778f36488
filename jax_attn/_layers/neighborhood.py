"""The neighborhood attention layer."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Real

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._core.keywords import names_our_keywords
from jax_attn._core.sharding import split_like
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._layers.attention import AttentionMixin, Context, NnxAttention
from jax_attn._layers.global_tokens import WithGlobalTokens, on_every_device, run_with_global_tokens
from jax_attn._layers.inputs import check_input, without_padding
from jax_attn._layers.masked import flags_of, like, refuse_split, require_entries, token_sizes
from jax_attn._layers.positions import choose_positions, grid_positions
from jax_attn._layers.watching import run_watched
from jax_attn._masked.batch import MaskedBatch
from jax_attn._ops import frame_decoding
from jax_attn._ops.attention import check_token_mask
from jax_attn._ops.frame_decoding import FrameCache
from jax_attn._ops.margins import check_shards
from jax_attn._ops.neighborhood import check_neighborhood, check_sizes, run_neighborhood, whole_grid
from jax_attn._ops.patterns import NeighborhoodPattern


class _Keywords(TypedDict, total=False):
    """The call's other keywords, for its overloads. mypy holds these to the real signature."""

    token_mask: ArrayLike | MaskedBatch | None
    sizes: ArrayLike | None
    positions: ArrayLike | MaskedBatch | None
    context: ArrayLike | MaskedBatch | None
    context_mask: ArrayLike | MaskedBatch | None
    context_positions: ArrayLike | MaskedBatch | None
    axis_name: Hashable
    decode: bool | None
    deterministic: bool | None
    rngs: nnx.Rngs | nnx.RngStream | None


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class NeighborhoodMixin(AttentionMixin):
    _CACHE_VARIABLES = FrameCache._fields

    kernel_size: tuple[int, ...]
    stride: int | Sequence[int] = 1
    dilation: int | Sequence[int] = 1
    is_causal: bool | Sequence[bool] = False
    wrap: bool | Sequence[bool] = False
    channels_first: bool = False

    def _pattern(self) -> NeighborhoodPattern:
        return NeighborhoodPattern.of(
            self.kernel_size, self.stride, self.dilation, self.is_causal, self.wrap
        )

    def _bias_shape(self) -> tuple[int, ...] | None:
        checks.flag("channels_first", self.channels_first)
        shape = self._pattern().bias_shape(self.num_heads)
        return shape if self.use_relative_bias else None

    def _empty_cache(self, input_shape: Shape, dtype: Dtype) -> FrameCache:
        tokens, axes = list(input_shape), len(self.kernel_size)
        head = self._projection_shapes(tokens.pop(self._feature_axis()))["key"]
        batch, grid = tuple(tokens[:-axes]), tuple(tokens[-axes:])
        return frame_decoding.empty_cache(self._pattern(), batch, grid, head, dtype)

    def _cache_of(self, arrays: Mapping[str, Any]) -> FrameCache:
        return FrameCache(**arrays)

    def _feature_axis(self) -> int:
        first = checks.flag("channels_first", self.channels_first)
        return -1 - len(self._pattern().kernel_size) if first else -1

    def _check_features(self, x: Array, in_features: int) -> None:
        if x.shape[self._feature_axis()] == in_features:
            return
        features = f"in_features={in_features}"
        axes_text = f"{features}, *tokens" if self.channels_first else f"*tokens, {features}"
        message = f"x must be [*batch, {axes_text}], got shape {x.shape}."
        if self.channels_first and x.shape[-1] == in_features:
            message += " It looks channels-last: build the layer with channels_first=False."
        elif x.shape[-1 - len(self.kernel_size)] == in_features:
            message += " It looks channels-first: build the layer with channels_first=True."
        raise ValueError(message)

    def _sizes_of(self, x: MaskedBatch, sizes: Any) -> Array:
        if sizes is not None:
            raise ValueError("sizes cannot be given with a MaskedBatch, which has its own.")
        end = 0 if self.channels_first else -1
        token_axes = range(end - len(self.kernel_size), end)
        sizes = token_sizes("x", x, token_axes)
        for axis, wraps in zip(token_axes, self._pattern().wrap, strict=True):
            if wraps and x.data.ndim - 1 + axis in x.ragged_axes:
                raise ValueError(
                    f"a periodic axis cannot be ragged, got wrap={self.wrap} and "
                    f"ragged_axes={x.ragged_axes}."
                )
        return sizes

    @overload
    def __call__(
        self, x: ArrayLike, *, global_tokens: None = None, **options: Unpack[_Keywords]
    ) -> Array: ...
    @overload
    def __call__(
        self, x: MaskedBatch, *, global_tokens: None = None, **options: Unpack[_Keywords]
    ) -> MaskedBatch: ...
    @overload
    def __call__(
        self, x: ArrayLike, *, global_tokens: ArrayLike, **options: Unpack[_Keywords]
    ) -> tuple[Array, Array]: ...
    @overload
    def __call__(
        self, x: MaskedBatch, *, global_tokens: ArrayLike, **options: Unpack[_Keywords]
    ) -> tuple[MaskedBatch, Array]: ...
    @overload
    def __call__(
        self,
        x: ArrayLike | MaskedBatch,
        *,
        global_tokens: MaskedBatch,
        **options: Unpack[_Keywords],
    ) -> tuple[Any, MaskedBatch]: ...
    @names_our_keywords
    def __call__(
        self,
        x: Float[ArrayLike, "*batch_and_tokens in_features"] | MaskedBatch,
        *,
        global_tokens: Float[ArrayLike, "*batch m in_features"] | MaskedBatch | None = None,
        token_mask: Bool[ArrayLike, "*batch_and_tokens"] | MaskedBatch | None = None,
        sizes: Int[ArrayLike, "*batch axes"] | None = None,
        positions: Real[ArrayLike, "*batch_and_tokens axes"] | MaskedBatch | None = None,
        context: Float[ArrayLike, "*batch m features"] | MaskedBatch | None = None,
        context_mask: Bool[ArrayLike, "*batch m"] | MaskedBatch | None = None,
        context_positions: Real[ArrayLike, "*batch m axes"] | MaskedBatch | None = None,
        axis_name: Hashable = None,
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Applies the layer, and returns an array or `MaskedBatch` like `x`, with 0 for padding.

        With `global_tokens`, such as a class token and registers, it returns that and their own
        outputs. Every token sees them, and they see each other and every real token of the grid.
        No causality hides a token from them, and `qk_transform` places them at zeros.

        Every query also sees the tokens of `context`. `qk_transform` gets `positions`, by default
        the tokens' indices, and `context_positions`, by default zeros. When decoding, each example
        advances by the call's frames, or by the first of its `sizes`. In NNX, `rngs` replaces the
        layer's own dropout stream. Linen refuses `rngs`. Other arguments are as in the operation.
        """
        axes = len(self.kernel_size)
        given, x, axis_name = x, check_input(x, axes), self._axis_name(axis_name)
        in_features = self._in_features(x, self._feature_axis())
        self._check_features(x, in_features)
        parameters = self._parameters(in_features, deterministic, rngs)
        if (decodes := self._decodes(decode)) and global_tokens is not None:
            raise ValueError(
                "global_tokens cannot be used with decode=True, since they see every frame and the "
                "cache holds one window. Pass tokens that every frame should see as context."
            )
        cache, is_kept = self._cache_for(x) if decodes else (None, False)
        refuse_split(given, axis_name)
        x = jnp.moveaxis(x, self._feature_axis(), -1)
        batch, grid = x.shape[: -1 - axes], x.shape[-1 - axes : -1]

        if cache is not None and axis_name is not None:
            raise ValueError(
                "axis_name cannot be used with decode=True. Split the batch or the heads between "
                "devices instead."
            )
        shards = check_shards(axis_name, x, len(batch))
        indices = grid_positions(grid, shards)
        rules, tokens, inside = Preconditions(len(batch)), x.shape[:-1], None
        by_token = {"token_mask": token_mask, "positions": positions}
        real = flags = check_token_mask(flags_of(token_mask), tokens)
        if isinstance(given, MaskedBatch):
            sizes = self._sizes_of(given, sizes)
        else:
            sizes = check_sizes(sizes, batch, whole_grid(grid, shards), self._pattern().wrap, rules)
        if sizes is not None:
            over_batch = split_like(jnp.expand_dims(indices, range(len(batch))), x, len(tokens))
            inside = (over_batch < jnp.expand_dims(sizes, range(-1 - axes, -1))).all(-1)
            real = inside if real is None else real & inside
        require_entries(rules, "x", given, inside, real, tokens, **by_token)
        if cache is not None:
            head = self._projection_shapes(in_features)["key"]
            frame_decoding.check_fit(cache, self._pattern(), batch, grid, head)
            start = jnp.expand_dims(cache.cache_index, range(-1 - axes, 0))
            start = jnp.pad(start, [*[(0, 0)] * len(tokens), (0, axes - 1)])
            indices = jnp.expand_dims(indices, range(len(batch))) + start
        positions = choose_positions(
            rules, "positions", positions, indices, real, tokens, self.qk_transform
        )

        qkv = self._project(parameters, without_padding(x, real), positions, real)
        others = Context(context, context_mask, context_positions)
        attention = self._attention(parameters, others, rules, x, positions, qkv, flags)
        call = check_neighborhood(attention, self._pattern(), None, axis_name, rules)
        call = dataclasses.replace(call, sizes=sizes)
        project_out, global_out = parameters.projections["out"], None
        if cache is not None:
            out, cache = frame_decoding.advance(cache, call, real, rules)
        elif global_tokens is None:
            out = run_watched(self, call, run_neighborhood, grid)
        else:
            others = Context(global_tokens, mask=None, positions=None)
            theirs = self._project_others(
                parameters, "global_tokens", others, rules, x, positions, qkv[0].dtype
            )
            both = WithGlobalTokens(call, real, theirs)
            out, global_out = run_watched(self, both, run_with_global_tokens, grid)
            global_out = without_padding(project_out(global_out), theirs.real)
        out = without_padding(project_out(out), real)
        out, global_out = rules.guard(
            (out, global_out), is_portable=self.backend == "xla", joins_graphs=True
        )
        if is_kept:
            self._keep(cache)
        y = like(given, jnp.moveaxis(out, -1, self._feature_axis()))
        if global_out is None:
            return y
        return y, like(global_tokens, on_every_device(global_out, shards.axis_name))


@names_our_keywords
@dataclasses.dataclass(eq=False, repr=False)
class NeighborhoodAttention(NeighborhoodMixin, NnxAttention):
    """Multi-head attention to the nearest tokens of a sequence, image or video, as an NNX module.

    It is `neighborhood_attention` between projections, with no residual or norm. The options not
    listed here are as in that operation, or in `nnx.MultiHeadAttention`, whose weights load here.

    Args:
        num_heads: The number of query heads.
        in_features: The width of the input, and by default of the output.
        kernel_size: A tuple with the window's size along each of one to three token axes.
        channels_first: The input and output are `[*batch, in_features, *tokens]`, as in PyTorch.
            `context` and `global_tokens` keep their features last.
        decode: Each call adds frames to the cache that `init_cache` makes. The first token axis
            must be causal, with stride 1.
        head_dim: A head's width. By default, the heads divide `qkv_features` or else `in_features`.
        context_features: The width of a `context` that has projections of its own, `context_key`
            and `context_value`.
        use_qkv_bias: Whether the input projections have a bias. The default is `use_bias`.
        use_relative_bias: Adds the parameter `relative_bias`, which starts at zero.
        use_sinks: Adds the parameter `sinks`, which starts at zero.
        qk_transform: A function or Module from `(query, key, positions)` to `(query, key)`, such as
            a rotary embedding or a norm.
        axis_name: The mesh axis that splits the first token axis. A call may override it.
        out_kernel_init: Initialises `out`. The default is `kernel_init`, with its axes reordered.

    Examples:
        >>> layer = jax_attn.NeighborhoodAttention(4, 64, kernel_size=(7, 7), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 14, 14, 64))).shape
        (2, 14, 14, 64)
        >>> y, class_token = layer(jnp.ones((2, 14, 14, 64)), global_tokens=jnp.ones((2, 1, 64)))
        >>> class_token.shape
        (2, 1, 64)
    """

    def init_cache(self, input_shape: Sequence[int], dtype: Dtype | None = None) -> None:
        """Makes an empty cache of past frames, so that `decode=True` starts new videos.

        Args:
            input_shape: The shape of a call's `x`, with any number of frames.
            dtype: The cache's dtype. By default it is the layer's `dtype`, or else float32.
        """
        shape = tuple(checks.integer("input_shape", size, minimum=0) for size in input_shape)
        if len(shape) <= len(self.kernel_size) or shape[self._feature_axis()] != self.in_features:
            raise ValueError(
                f"input_shape must be that of an input with {len(self.kernel_size)} token axes and "
                f"in_features={self.in_features}, got {shape}."
            )
        self._start_cache(shape, dtype)

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """Sets the layer's mode. `nnx.view` calls this method.

        Args:
            deterministic: True turns dropout off.
            decode: True turns the cache on, if `init_cache` has made one. So an encoder within a
                model that decodes stays as it is.
        """
        super().set_view(deterministic)
        if decode is not None and (
            not checks.flag("decode", decode) or self.cache_index is not None
        ):
            self.decode = decode
