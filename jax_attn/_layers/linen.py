"""The layers as Linen modules, with the same parameter trees as in NNX."""

from collections.abc import Callable, Hashable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike

from jax_attn._core.keywords import names_our_keywords
from jax_attn._core.linear import linear_product
from jax_attn._layers.attention import AttentionMixin, Parameters
from jax_attn._layers.base import Layer
from jax_attn._layers.initializers import DEFAULT_KERNEL_INIT, for_output
from jax_attn._layers.neighborhood import NeighborhoodMixin
from jax_attn._layers.self_referential import SelfReferentialMixin
from jax_attn._layers.windowed import WindowedMixin
from jax_attn._ops.attention import ByHead
from jax_attn._ops.margins import is_bound


class _Projecting(nn.Module, Layer, kw_only=True):
    kernel_init: Initializer = DEFAULT_KERNEL_INIT

    @nn.nowrap
    def _in_features(self, x: Array, axis: int = -1) -> int:
        """Returns the parameters' width if they exist, so a wrong `x` gets the layer's error."""
        for name, features in {"query": 0, "out": -1}.items():
            if self.has_variable("params", name):
                return nn.meta.unbox(self.get_variable("params", name))["kernel"].shape[features]
        return x.shape[axis]

    @nn.nowrap
    def _linear(
        self, name: str, features: Any, use_bias: bool, kernel_init: Initializer
    ) -> nn.DenseGeneral:
        return nn.DenseGeneral(
            features,
            axis=(-2, -1) if name == "out" else -1,
            dot_general=linear_product,
            use_bias=use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=kernel_init,
            name=name,
        )


class _Attention(_Projecting, AttentionMixin, kw_only=True):
    out_kernel_init: Initializer | None = None

    @nn.nowrap
    def _cache(self) -> Any:
        if not self.has_variable("cache", "cache_index"):
            raise ValueError(
                "there is no cache. A call with decode=True makes one, as `init` does."
            )
        return self._cache_of({n: self.get_variable("cache", n) for n in self._CACHE_VARIABLES})

    @nn.nowrap
    def _keep(self, cache: Any) -> None:
        for name, array in self._cache_arrays(cache).items():
            self.put_variable("cache", name, array)

    @nn.nowrap
    def _cache_for(self, x: Array) -> tuple[Any, bool]:
        """Returns the cache and whether to update it. A cache that this call makes stays empty."""
        if is_new := not self.has_variable("cache", "cache_index"):
            dtype = self.dtype or jnp.result_type(x, self.param_dtype)
            self._keep(self._empty_cache(x.shape, dtype))
        return self._cache(), not is_new and not self.is_initializing()

    @nn.nowrap
    def _axis_name(self, axis_name: Hashable) -> Hashable:
        """Returns the axis name, or None in an `init` outside `shard_map`, as Flax's norms do."""
        axis_name = super()._axis_name(axis_name)
        return None if self.is_initializing() and not is_bound(axis_name) else axis_name

    @nn.nowrap
    def _parameters(self, in_features: int, deterministic: bool | None, rngs: Any) -> Parameters:
        if rngs is not None:
            raise TypeError("a Linen layer's call takes no rngs. Pass them to init or apply.")
        projections = {
            name: self._linear(name, shape, self._has_bias(name), self.kernel_init)
            for name, shape in self._projection_shapes(in_features).items()
        }
        if self.is_initializing():
            # Each gets its parameters even if this call has no global tokens, or no context.
            for name, projection in projections.items():
                projection(jnp.zeros(self._input_width(name, in_features)))
        by_head = ByHead._make(
            None
            if shape is None
            else self.param(name, nn.initializers.zeros, shape, self.param_dtype)
            for name, shape in self._score_shapes().items()
        )
        out_init = self.out_kernel_init or for_output(self.kernel_init)
        out = self._linear("out", self._out_features(in_features), self._has_bias("out"), out_init)
        rng = self.make_rng("dropout") if self._drops(deterministic) else None
        return Parameters({**projections, "out": out}, by_head, rng)


@names_our_keywords
class WindowedAttention(_Attention, WindowedMixin, kw_only=True):
    """Multi-head attention to a sliding window of a sequence, as a Linen module.

    It has the options and the call of `jax_attn.WindowedAttention`, less `in_features` and `rngs`.
    Dropout draws from the `"dropout"` stream, and decoding uses the `"cache"` collection. As in
    Flax's attention, the call that finds no cache, usually `init`, makes one and leaves it empty.
    """

    __call__ = nn.compact(WindowedMixin.__call__)

    def rewind(self, count: ArrayLike) -> None:
        """Removes each example's last `count` real tokens from the cache, as `Cache.rewind` does.

        Call it through `apply`, with `method="rewind"` and `mutable="cache"`.
        """
        self._keep(self._cache().rewind(count))


@names_our_keywords
class NeighborhoodAttention(_Attention, NeighborhoodMixin, kw_only=True):
    """Multi-head attention to the nearest tokens of a sequence, image or video, as a Linen module.

    It has the options and the call of `jax_attn.NeighborhoodAttention`, less `in_features` and
    `rngs`. Dropout and decoding work as in `jax_attn.linen.WindowedAttention`.
    """

    __call__ = nn.compact(NeighborhoodMixin.__call__)


@names_our_keywords
class SelfReferentialAttention(_Projecting, SelfReferentialMixin, kw_only=True):
    """A sequence layer whose weight matrices rewrite themselves at every step, as a Linen module.

    It takes the options of `jax_attn.SelfReferentialAttention`, without `in_features` and `rngs`.
    """

    __call__ = nn.compact(SelfReferentialMixin.__call__)

    @nn.nowrap
    def _parameters(self, in_features: int) -> tuple[Array, Callable[[Array], Array]]:
        weights = self.param("weights", self._initial_weights, in_features)
        return weights, self._linear("out", in_features, False, self.kernel_init)
