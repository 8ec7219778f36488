"""The windowed attention layer."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Real

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._core.keywords import names_our_keywords
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._layers.attention import AttentionMixin, Context, NnxAttention
from jax_attn._layers.inputs import check_input, check_sequence, without_padding
from jax_attn._layers.masked import data_of, flags_of, like, real_tokens, refuse_split
from jax_attn._layers.positions import choose_positions, grid_positions, sequence_positions
from jax_attn._layers.prefix import with_prefix
from jax_attn._layers.watching import run_watched
from jax_attn._masked.batch import MaskedBatch
from jax_attn._ops import cache as caching
from jax_attn._ops.attention import check_token_mask
from jax_attn._ops.cache import Cache, Reach
from jax_attn._ops.margins import check_shards
from jax_attn._ops.patterns import Window, WindowPattern
from jax_attn._ops.rotary import is_rotary
from jax_attn._ops.sequences import (
    BlockSize,
    KeyRange,
    SequenceOptions,
    check_most_global,
    check_segment_ids,
    require_few_global,
)
from jax_attn._ops.windowed import check_windowed, run_windowed


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class WindowedMixin(AttentionMixin):
    _CACHE_VARIABLES = ("cached_key", "cached_value", "cache_index", "cache_peak")

    window: Window
    dilation: int | Sequence[int] = 1
    is_causal: bool = False
    max_distance: int | None = None
    global_projections: bool = False
    global_prefix: int = 0
    max_global_tokens: int | None = None
    max_rewind: int = 0

    def _pattern(self) -> WindowPattern:
        return WindowPattern.of(
            self.num_heads, self.window, self.dilation, self.is_causal, self.max_distance
        )

    def _reach(self) -> Reach:
        return Reach.of(
            self.window, self.dilation, self.is_causal, self.global_prefix, self.max_rewind
        )

    def _empty_cache(self, input_shape: Shape, dtype: Dtype) -> Cache:
        kv_heads, head_dim = self._projection_shapes(input_shape[-1])["key"]
        options: Any = dataclasses.asdict(self._reach()) | {"max_length": input_shape[-2]}
        return Cache.empty(input_shape[:-2], kv_heads, head_dim, dtype=dtype, **options)

    def _cache_of(self, arrays: Mapping[str, Any]) -> Cache:
        reach = self._reach()
        if reach.has_peak and arrays["cache_peak"] is None:
            raise ValueError(f"this cache was not made for max_rewind={self.max_rewind}.")
        return Cache(**arrays, _reach=reach)

    def _bias_shape(self) -> tuple[int, ...] | None:
        shape = self._pattern().bias_shape(self.use_relative_bias)
        self._reach()  # checks the cache's options too
        check_most_global(self.max_global_tokens)
        return shape

    def _projection_shapes(self, in_features: int) -> dict[str, tuple[int, int]]:
        shapes = super()._projection_shapes(in_features)
        if checks.flag("global_projections", self.global_projections):
            shapes |= {f"global_{name}": shapes[name] for name in ("query", "key", "value")}
        return shapes

    def _reads_starts(self, has_context: bool) -> bool:
        """Whether it matters where positions start. Rotary scores depend on differences alone."""
        is_relative = is_rotary(self.qk_transform) and not has_context
        return self.qk_transform is not None and not is_relative

    @names_our_keywords
    def __call__(
        self,
        x: Float[ArrayLike, "*batch length in_features"] | MaskedBatch,
        *,
        token_mask: Bool[ArrayLike, "*batch length"] | None = None,
        segment_ids: Int[ArrayLike, "*batch length"] | None = None,
        key_range: KeyRange | None = None,
        mask: Bool[ArrayLike, "*#batch #heads #length #length"] | None = None,
        block_mask: Bool[ArrayLike, "*#batch #heads #query_blocks #key_blocks"] | None = None,
        block_size: BlockSize | None = None,
        bias: Float[ArrayLike, "*#batch #heads #length #length"] | None = None,
        global_mask: Bool[ArrayLike, "*batch length"] | None = None,
        max_global_tokens: int | None = None,
        positions: Real[ArrayLike, "..."] | None = None,
        context: Float[ArrayLike, "*batch m features"] | MaskedBatch | None = None,
        context_mask: Bool[ArrayLike, "*batch m"] | None = None,
        context_positions: Real[ArrayLike, "..."] | None = None,
        axis_name: Hashable = None,
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Applies the layer, and returns an array or `MaskedBatch` like `x`, with 0 for padding.

        Every query also sees the tokens of `context`. `qk_transform` gets `positions`, by default
        the tokens' indices, and `context_positions`, by default zeros. When decoding, the real
        tokens of `x` continue each example and join the cache. In NNX, `rngs` replaces the layer's
        own dropout stream. Linen refuses `rngs`. Other arguments are as in the operation.
        """
        given, x = x, check_input(x, token_axes=1)
        in_features = self._in_features(x)
        x, axis_name = check_sequence(x, in_features), self._axis_name(axis_name)
        parameters = self._parameters(in_features, deterministic, rngs)
        cache, is_kept = self._cache_for(x) if self._decodes(decode) else (None, False)
        refuse_split(given, axis_name)
        tokens, rules = x.shape[:-1], Preconditions(x.ndim - 2)
        by_token = {"token_mask": token_mask, "positions": positions}
        by_token |= {"segment_ids": segment_ids, "global_mask": global_mask}
        real = check_token_mask(flags_of(token_mask), tokens)
        real = real_tokens(rules, "x", given, real, tokens, **by_token)
        options = SequenceOptions(data_of(segment_ids), key_range, mask, bias, data_of(global_mask))
        most = self.max_global_tokens if max_global_tokens is None else max_global_tokens
        options = options._replace(
            block_mask=block_mask, block_size=block_size, max_global_tokens=check_most_global(most)
        )
        x = without_padding(x, real)
        if cache is None:
            shards = check_shards(axis_name, x, x.ndim - 2)
            indices = grid_positions(tokens[-1:], shards)
            has_start = real is not None or segment_ids is not None
            if has_start and positions is None and self._reads_starts(context is not None):
                segments = check_segment_ids(options.segment_ids, tokens)
                indices = sequence_positions(x, real, segments, shards)
            if self.global_prefix:
                options = with_prefix(self.global_prefix, x, real, options, shards, axis_name)
        else:
            _refuse_when_decoding(options, axis_name)
            if self.global_prefix and self.global_projections:
                raise ValueError(
                    "global_prefix cannot be decoded with global_projections, since the cache "
                    "holds one key and one value for each token."
                )
            if options.max_global_tokens is not None:
                require_few_global(rules, self.global_prefix, options.max_global_tokens)
            head = self._projection_shapes(in_features)["key"]
            caching.check_fit(cache, tokens[:-1], head, head)
            indices = cache.positions(tokens[-1], real)[..., None]
        positions = choose_positions(
            rules, "positions", positions, indices, real, tokens, self.qk_transform
        )

        qkv, pattern = self._project(parameters, x, positions, real), self._pattern()
        others = Context(context, context_mask, context_positions)
        attention = self._attention(parameters, others, rules, x, positions, qkv, real)
        if cache is None:
            if self.global_projections and options.global_mask is not None:
                global_qkv = self._project(parameters, x, positions, real, "global_")
                options = options._replace(global_qkv=global_qkv)
            call = check_windowed(attention, pattern, options, axis_name, rules)
            out = run_watched(self, call, run_windowed, tokens[-1:])
        else:
            out, cache = caching.advance(cache, attention, pattern, options.key_range, rules)
        out = without_padding(parameters.projections["out"](out), real)
        out = rules.guard(out, is_portable=self.backend == "xla", joins_graphs=cache is not None)
        if is_kept:
            self._keep(cache)
        return like(given, out)


def _refuse_when_decoding(options: SequenceOptions, axis_name: Hashable) -> None:
    remedies = {
        "global_mask": "Use global_prefix, or pass such tokens as context.",
        "segment_ids": "Decode each sequence as an example of its own.",
        "axis_name": "Split the batch or the heads between devices instead.",
        **dict.fromkeys(
            ("mask", "block_mask", "block_size"), "Hide tokens with token_mask or key_range."
        ),
        "bias": "Use use_relative_bias, with max_distance.",
    }
    for name, value in (options._asdict() | {"axis_name": axis_name}).items():
        if value is not None and name in remedies:
            raise ValueError(
                f"{name} cannot be used with decode=True, since the cache holds one window of one "
                f"sequence. {remedies[name]}"
            )


@names_our_keywords
@dataclasses.dataclass(eq=False, repr=False)
class WindowedAttention(WindowedMixin, NnxAttention):
    """Multi-head attention to a sliding window of a sequence, as an NNX module.

    It is `windowed_attention` between projections, with no residual or norm. The options not listed
    here are as in that operation, or in `nnx.MultiHeadAttention`, whose weights load here.

    Args:
        num_heads: The number of query heads.
        in_features: The width of the input, and by default of the output.
        window: How many keys a query sees on each side, or `(left, right)`. None means no bound.
        global_projections: Gives global queries projections of their own, as Longformer does:
            `global_query`, `global_key` and `global_value`.
        global_prefix: How many real tokens at the start of each example are global, also when
            decoding. With `segment_ids`, each segment has such a prefix.
        max_global_tokens: As in the operation. A call may override it. `global_prefix` alone needs
            none.
        decode: Each call continues the sequences in the cache that `init_cache` makes.
        max_rewind: How many extra tokens the cache holds, so that `rewind` can go back that far.
        head_dim: A head's width. By default, the heads divide `qkv_features` or else `in_features`.
        context_features: The width of a `context` that has projections of its own, `context_key`
            and `context_value`.
        use_qkv_bias: Whether the input projections have a bias. The default is `use_bias`.
        use_relative_bias: Adds the parameter `relative_bias`, which starts at zero.
        use_sinks: Adds the parameter `sinks`, which starts at zero.
        qk_transform: A function or Module from `(query, key, positions)` to `(query, key)`, such as
            a rotary embedding or a norm.
        axis_name: The mesh axis that splits the sequence. A call may override it.
        out_kernel_init: Initialises `out`. The default is `kernel_init`, with its axes reordered.

    Examples:
        >>> layer = jax_attn.WindowedAttention(4, 64, window=16, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 100, 64))).shape
        (2, 100, 64)
    """

    def init_cache(self, input_shape: Sequence[int], dtype: Dtype | None = None) -> None:
        """Makes an empty cache that fits the window, so that `decode=True` starts new sequences.

        Args:
            input_shape: `[*batch, length, in_features]`. If the window has no left bound, the cache
                holds `length` tokens. Any other window ignores `length`, and decodes without end.
            dtype: The cache's dtype. By default it is the layer's `dtype`, or else float32.
        """
        shape = tuple(checks.integer("input_shape", size, minimum=0) for size in input_shape)
        if len(shape) < 2 or shape[-1] != self.in_features:
            raise ValueError(
                f"input_shape must be [*batch, length, in_features={self.in_features}], "
                f"got {shape}."
            )
        self._start_cache(shape, dtype)

    def rewind(self, count: Int[ArrayLike, "*#batch"]) -> None:
        """Removes each example's last `count` real tokens from the cache. See `Cache.rewind`."""
        self._keep(self._cache().rewind(count))

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """Sets the layer's mode, and may give it a new cache. `nnx.view` calls this method.

        Args:
            deterministic: True turns dropout off.
            decode: True turns the cache on.
            batch_size: With `max_length`, gives the view a new cache, as `init_cache` does.
            max_length: The length for `init_cache`.
        """
        super().set_view(deterministic)
        self.decode = self._decodes(decode)
        if (batch_size is None) != (max_length is None):
            raise TypeError("batch_size and max_length must be given together, to make a cache.")
        if batch_size is not None and max_length is not None:
            batch = batch_size if isinstance(batch_size, Sequence) else [batch_size]
            self.init_cache((*batch, max_length, self.in_features))
