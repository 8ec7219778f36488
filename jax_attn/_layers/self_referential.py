"""The self-referential layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jax_attn._core import checks
from jax_attn._core.keywords import names_our_keywords
from jax_attn._core.linear import linear_product
from jax_attn._dispatch import selection
from jax_attn._dispatch.preconditions import Preconditions
from jax_attn._kernels.self_referential.operands import RATES
from jax_attn._layers.base import Layer, NnxLayer
from jax_attn._layers.inputs import (
    check_input,
    check_rngs,
    check_sequence,
    head_width,
    without_padding,
)
from jax_attn._layers.masked import flags_of, like, real_tokens, sequence_mask
from jax_attn._layers.state import SelfReferentialState
from jax_attn._masked.batch import MaskedBatch
from jax_attn._ops.self_referential import self_referential_attention


@dataclass(eq=False, repr=False, kw_only=True)
class SelfReferentialMixin(Layer):
    input_softmax: bool = False
    beta_init: float = -1.0
    relative_state: bool = False

    def _parameters(self, in_features: int) -> tuple[Array, Callable[[Array], Array]]:
        """Returns the initial weight matrices and the output projection."""
        raise NotImplementedError

    def _initial_weights(self, key: Array, in_features: int) -> Array:
        dim = head_width("in_features", in_features, self.num_heads)
        weights = jax.random.normal(key, (self.num_heads, dim, 3 * dim + RATES)) * dim**-0.5
        weights = weights.at[..., -RATES:].add(checks.number("beta_init", self.beta_init))
        return weights.astype(self.param_dtype)

    @names_our_keywords
    def __call__(
        self,
        x: Float[ArrayLike, "*batch length in_features"] | MaskedBatch,
        *,
        state: SelfReferentialState | ArrayLike | None = None,
        token_mask: Bool[ArrayLike, "*batch length"] | None = None,
        reset: Bool[ArrayLike, "*batch length"] | None = None,
        return_state: bool = False,
    ) -> Any:
        """Runs the layer over `x`, and returns a result like `x` or, if asked, `(result, state)`.

        Pass that state to the next call to continue. The masks are as in the operation.
        """
        weights, project_out = self._parameters(self._in_features(check_input(x, token_axes=1)))
        heads, dim, _ = weights.shape
        given, x = x, check_sequence(x, heads * dim)
        steps = x.shape[:-1]
        rules, by_token = Preconditions(x.ndim - 2), {"token_mask": token_mask, "reset": reset}
        token_mask = checks.mask("token_mask", flags_of(token_mask), steps, "[*batch, length]")
        token_mask = real_tokens(rules, "x", given, token_mask, steps, **by_token)
        if reset is not None:  # it acts on masked steps too, but not beyond an example's end
            reset = checks.mask(
                "reset", flags_of(reset), steps, "[*batch, length]", "Pass `reset != 0`."
            )
            reset = sequence_mask("x", given, reset)
        dtype = jnp.result_type(x, weights) if self.dtype is None else self.dtype
        x = without_padding(x, token_mask).astype(dtype).reshape(*x.shape[:-1], heads, dim)
        takes_shifts = checks.flag("relative_state", self.relative_state)
        is_shift = takes_shifts or state is None or isinstance(state, SelfReferentialState)
        y, last = self_referential_attention(
            jax.nn.softmax(x) if checks.flag("input_softmax", self.input_softmax) else x,
            weights,
            state=state.shift if isinstance(state, SelfReferentialState) else state,
            token_mask=token_mask,
            reset=reset,
            return_state=True,
            relative_state=is_shift,
            backend=self.backend,
        )
        if not is_shift:
            last -= jnp.expand_dims(weights.astype(last.dtype), range(last.ndim - weights.ndim))
        state = SelfReferentialState(last)
        y, state = rules.guard((project_out(y), state), is_portable=self.backend == "xla")
        out = like(given, y)
        return (out, state) if checks.flag("return_state", return_state) else out


@names_our_keywords
@dataclass(eq=False, repr=False)
class SelfReferentialAttention(SelfReferentialMixin, NnxLayer):
    """A sequence layer whose weight matrices rewrite themselves at every step, as an NNX module.

    It is `self_referential_attention` and an output projection, with no residual or norm. As in the
    original, the input is split into heads with no projection, `out` has no bias, and `weights`
    starts normal with a standard deviation of `head_dim ** -0.5`.

    Args:
        num_heads: The number of matrices.
        in_features: The width of the input, and of the output.
        input_softmax: Takes a softmax over each head of the input first.
        beta_init: The initial mean of the weights that give the learning rates.
        relative_state: How to read a `state` that is a bare array: as the matrices, or with True as
            their shift from `weights`. A `SelfReferentialState` needs no such setting.
        dtype: The dtype of activations. The matrix is in float32 at least.
        kernel_init: Initialises `out`.

    Examples:
        >>> layer = jax_attn.SelfReferentialAttention(4, 64, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 100, 64))).shape
        (2, 100, 64)
    """

    def __post_init__(self, kernel_init: Initializer, rngs: nnx.Rngs) -> None:
        selection.check_name(self.backend)
        checks.flag("input_softmax", self.input_softmax)
        checks.flag("relative_state", self.relative_state)
        self.weights = nnx.Param(self._initial_weights(check_rngs(rngs).params(), self.in_features))
        self.out = nnx.LinearGeneral(
            self.weights.shape[:2],
            self.in_features,
            axis=(-2, -1),
            dot_general=linear_product,
            use_bias=False,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=kernel_init,
            rngs=rngs,
        )

    def _parameters(self, in_features: int) -> tuple[Array, Callable[[Array], Array]]:
        return self.weights[...], self.out
