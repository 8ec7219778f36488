"""What the windowed and the neighborhood layer share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax import Array

from jax_attn._core import checks
from jax_attn._core.checks import Shape
from jax_attn._core.linear import linear_product
from jax_attn._core.sharding import repeat_heads, split_like
from jax_attn._dispatch import selection
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._kernels.local.scoring import Scoring
from jax_attn._layers.base import Layer, NnxLayer
from jax_attn._layers.initializers import for_output
from jax_attn._layers.inputs import check_rngs, head_width, without_padding
from jax_attn._layers.masked import data_of, flags_of, real_tokens
from jax_attn._layers.positions import (
    QkTransform,
    apply_transform,
    check_transform,
    choose_positions,
)
from jax_attn._layers.watching import watcher
from jax_attn._ops.attention import Attention, ByHead, Extras, check_attention


class Parameters(NamedTuple):
    projections: Mapping[str, Callable[[Array], Array]]
    by_head: ByHead
    dropout_rng: Array | None  # None turns dropout off


class Context(NamedTuple):
    tokens: Any
    mask: Any
    positions: Any


class Projected(NamedTuple):
    """Tokens from outside the sequence or grid, as `[*batch, m, heads, head_dim]`."""

    query: Array
    key: Array
    value: Array
    real: Array | None


@dataclass(eq=False, repr=False, kw_only=True)
class AttentionMixin(Layer):
    _CACHE_VARIABLES: ClassVar[tuple[str, ...]]  # those that a cache lacks are None

    qkv_features: int | None = None
    head_dim: int | None = None
    out_features: int | None = None
    context_features: int | None = None
    num_kv_heads: int | None = None
    use_bias: bool = True
    use_qkv_bias: bool | None = None
    use_relative_bias: bool = False
    use_sinks: bool = False
    scale: float | None = None
    softcap: float | None = None
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    decode: bool = False
    qk_transform: QkTransform | None = None
    axis_name: Hashable = None

    def _scoring(self, dropout_rate: float) -> Scoring:
        return Scoring(self.scale, self.softcap, dropout_rate)

    # NNX and Linen each keep parameters and caches in their own way.

    def _parameters(self, in_features: int, deterministic: bool | None, rngs: Any) -> Parameters:
        raise NotImplementedError

    def _cache_for(self, x: Array) -> tuple[Any, bool]:
        """Returns the cache for decoding `x`, and whether to keep the updated cache afterwards."""
        raise NotImplementedError

    def _keep(self, cache: Any) -> None:
        raise NotImplementedError

    def _axis_name(self, axis_name: Hashable) -> Hashable:
        return self.axis_name if axis_name is None else axis_name

    # And each pattern has its own table and cache.

    def _bias_shape(self) -> tuple[int, ...] | None:
        """Checks the layer's pattern, and returns the shape of its relative bias, or None."""
        raise NotImplementedError

    def _empty_cache(self, input_shape: Shape, dtype: Dtype) -> Any:
        raise NotImplementedError

    def _cache_of(self, arrays: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _cache_arrays(self, cache: Any) -> dict[str, Array]:
        arrays = {name: getattr(cache, name, None) for name in self._CACHE_VARIABLES}
        return {name: x for name, x in arrays.items() if x is not None}

    def _decodes(self, decode: bool | None) -> bool:
        decodes = checks.flag("decode", self.decode if decode is None else decode)
        if decodes and watcher.get():
            raise ValueError("attention_weights needs the whole sequence, and so decode=False.")
        return decodes

    def _score_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """Returns the shape of each parameter in `ByHead`, or None if the layer lacks it."""
        checks.flag("use_relative_bias", self.use_relative_bias)
        sinks = (self.num_heads,) if checks.flag("use_sinks", self.use_sinks) else None
        return {"relative_bias": self._bias_shape(), "sinks": sinks}

    def _head_dim(self, in_features: int) -> int:
        if self.head_dim is None and self.qkv_features is None:
            return head_width("in_features", in_features, self.num_heads)
        if self.head_dim is None:
            return head_width("qkv_features", self.qkv_features, self.num_heads)
        head_dim = checks.positive("head_dim", self.head_dim)
        features = checks.positive("num_heads", self.num_heads) * head_dim
        if self.qkv_features not in (None, features):
            raise ValueError(
                f"qkv_features must be num_heads * head_dim = {features}, got {self.qkv_features}. "
                "Give one of the two."
            )
        return head_dim

    def _out_features(self, in_features: int) -> int:
        given = self.out_features
        return in_features if given is None else checks.positive("out_features", given)

    def _input_width(self, projection: str, in_features: int) -> int:
        if self.context_features is None or not projection.startswith("context_"):
            return in_features
        return checks.positive("context_features", self.context_features)

    def _has_bias(self, projection: str) -> bool:
        use_bias = checks.flag("use_bias", self.use_bias)
        if projection == "out" or self.use_qkv_bias is None:
            return use_bias
        return checks.flag("use_qkv_bias", self.use_qkv_bias)

    def _projection_shapes(self, in_features: int) -> dict[str, tuple[int, int]]:
        """Checks the shared options, and gives each input projection's heads and head_dim."""
        selection.check_name(self.backend)
        check_transform(self.qk_transform)
        head_dim = self._head_dim(in_features)
        self._scoring(self.dropout_rate).checked(head_dim)
        kv_heads = self.num_heads if self.num_kv_heads is None else self.num_kv_heads
        if self.num_heads % checks.positive("num_kv_heads", kv_heads) != 0:
            raise ValueError(
                f"num_kv_heads must divide num_heads={self.num_heads}, got {self.num_kv_heads}."
            )
        shared = (kv_heads, head_dim)
        shapes = {"query": (self.num_heads, head_dim), "key": shared, "value": shared}
        if self.context_features is not None:
            shapes |= {"context_key": shared, "context_value": shared}
        return shapes

    def _drops(self, deterministic: bool | None) -> bool:
        if self.dropout_rate == 0 or watcher.get():
            return False
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(
                f"dropout_rate={self.dropout_rate} needs deterministic to be True or False. Pass "
                "it to the layer or to the call or, in NNX, call .train() or .eval()."
            )
        return not checks.flag("deterministic", deterministic)

    def _project(
        self,
        parameters: Parameters,
        x: Array,
        positions: Array,
        real: Array | None,
        prefix: str = "",
    ) -> tuple[Array, Array, Array]:
        """Returns the queries, keys and values of `x`, whose padding must hold zeros."""
        # On a GPU, XLA would merge products of one input, and then copy each result out of theirs.
        inputs = jax.lax.optimization_barrier(
            {name: x for name in parameters.projections if name != "out"}
        )

        def project(role: str) -> Array:
            return parameters.projections[prefix + role](inputs[prefix + role])

        key, value = project("key"), project("value")
        # A context with its own projections has no queries, and the transform takes some.
        query = repeat_heads(key, -2, self.num_heads) if prefix == "context_" else project("query")
        if self.qk_transform is not None:
            positions = split_like(positions, x, x.ndim - 1)
            query, key = apply_transform(self.qk_transform, query, key, positions, real)
        return query, key, value

    def _attention(
        self,
        parameters: Parameters,
        context: Context,
        rules: Preconditions,
        x: Array,
        positions: Array,
        qkv: Sequence[Array],
        token_mask: Array | None,
    ) -> Attention:
        """Returns the checked attention call, with any context as its additional keys."""
        extras = Extras(token_mask, *parameters.by_head, dropout_rng=parameters.dropout_rng)
        if context.tokens is not None:
            prefix = "" if self.context_features is None else "context_"
            _, key, value, real = self._project_others(
                parameters, "context", context, rules, x, positions, qkv[0].dtype, prefix
            )
            extras = extras._replace(
                additional_keys=key, additional_values=value, additional_mask=real
            )
        elif context.mask is not None or context.positions is not None:
            name = "context_positions" if context.mask is None else "context_mask"
            raise ValueError(f"{name} needs context.")
        scoring = self._scoring(0.0 if parameters.dropout_rng is None else self.dropout_rate)
        return check_attention(qkv, x.ndim - 1 - rules.batch_rank, extras, scoring, self.backend)

    def _project_others(
        self,
        parameters: Parameters,
        name: str,
        others: Context,
        rules: Preconditions,
        x: Array,
        own_positions: Array,
        dtype: Dtype,
        prefix: str = "",
    ) -> Projected:
        """Checks and projects the argument `name`, whose tokens lie outside `x`."""
        batch, axes = x.shape[: rules.batch_rank], x.ndim - 1 - rules.batch_rank
        data = checks.floats(name, data_of(others.tokens))
        tokens = (*batch, data.shape[-2] if data.ndim > 1 else 1)
        width = self._input_width(prefix + "key", x.shape[-1])
        checks.shaped(name, data, (*tokens, width), f"[*batch, m, {prefix or 'in_'}features]")
        real = checks.mask("context_mask", flags_of(others.mask), tokens, "[*batch, m]")
        by_token = {"context_mask": others.mask, "context_positions": others.positions}
        real = real_tokens(rules, name, others.tokens, real, tokens, **by_token)
        zeros = jnp.zeros(own_positions.shape[-1], own_positions.dtype)
        positions = choose_positions(
            rules, "context_positions", others.positions, zeros, real, tokens, self.qk_transform
        )
        checks.shaped(
            "context_positions", positions, (*tokens, len(zeros)), "[*batch, m, positions' axes]"
        )
        # The transform sees one row of a grid, so that its arguments keep their ranks.
        row = tuple(range(len(batch), len(batch) + axes - 1))
        on_grid: tuple[Array, Array, Array | None] = jax.tree.map(
            lambda each: jnp.expand_dims(each, row), (without_padding(data, real), positions, real)
        )
        qkv = self._project(parameters, *on_grid, prefix)
        query, key, value = (each.squeeze(row).astype(dtype) for each in qkv)
        return Projected(query, key, value, real)


@dataclass(eq=False, repr=False, kw_only=True)
class NnxAttention(AttentionMixin, NnxLayer):
    out_kernel_init: InitVar[Initializer | None] = None

    def __post_init__(
        self, kernel_init: Initializer, rngs: nnx.Rngs, out_kernel_init: Initializer | None
    ) -> None:
        self.cache_index: nnx.Cache | None
        self.relative_bias: nnx.Param | None
        in_features = checks.positive("in_features", self.in_features)
        checks.flag("decode", self.decode)
        for name in self._CACHE_VARIABLES:
            setattr(self, name, nnx.data(None))

        shapes, score_shapes = self._projection_shapes(in_features), self._score_shapes()

        def linear(name: str, inputs: Any, outputs: Any, **options: Any) -> nnx.LinearGeneral:
            return nnx.LinearGeneral(
                inputs,
                outputs,
                use_bias=self._has_bias(name),
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                dot_general=linear_product,
                rngs=check_rngs(rngs),
                **options,
            )

        for name, shape in shapes.items():
            width = self._input_width(name, in_features)
            setattr(self, name, linear(name, width, shape, kernel_init=kernel_init))
        self.out = linear(
            "out",
            shapes["query"],
            self._out_features(in_features),
            axis=(-2, -1),
            kernel_init=out_kernel_init or for_output(kernel_init),
        )
        for name, table in score_shapes.items():
            zeros = None if table is None else nnx.Param(jnp.zeros(table, self.param_dtype))
            setattr(self, name, nnx.data(zeros))
        self.rngs = nnx.data(rngs.dropout.fork() if self.dropout_rate > 0 else None)

    def set_view(self, deterministic: bool | None = None) -> None:
        if deterministic is not None:
            self.deterministic = deterministic

    def _start_cache(self, input_shape: Shape, dtype: Dtype | None) -> None:
        dtype = (self.out.dtype or jnp.float32) if dtype is None else dtype
        for name, array in self._cache_arrays(self._empty_cache(input_shape, dtype)).items():
            setattr(self, name, nnx.Cache(array))

    def _cache(self) -> Any:
        if self.cache_index is None:
            raise ValueError("decoding needs a cache. Call init_cache(input_shape) first.")
        variables = {name: getattr(self, name) for name in self._CACHE_VARIABLES}
        return self._cache_of({n: None if v is None else v[...] for n, v in variables.items()})

    def _keep(self, cache: Any) -> None:
        for name, array in self._cache_arrays(cache).items():
            getattr(self, name).set_value(array)

    def _cache_for(self, x: Array) -> tuple[Any, bool]:
        return self._cache(), True

    def _parameters(self, in_features: int, deterministic: bool | None, rngs: Any) -> Parameters:
        dropout_rng = None
        if self._drops(deterministic):
            stream = vars(self)["rngs"] if rngs is None else rngs
            if stream is None:
                raise ValueError("a layer built without dropout needs rngs in the call to use it.")
            dropout_rng = (
                stream() if isinstance(stream, nnx.RngStream) else check_rngs(stream).dropout()
            )
        names = [*self._projection_shapes(in_features), "out"]
        tables = (getattr(self, name) for name in ByHead._fields)
        by_head = ByHead._make(None if table is None else table[...] for table in tables)
        return Parameters({name: getattr(self, name) for name in names}, by_head, dropout_rng)
