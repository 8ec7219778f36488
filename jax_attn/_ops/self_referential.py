"""The self-referential weight matrix."""

import dataclasses
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jax_attn._core import checks
from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.keywords import names_our_keywords
from jax_attn._dispatch import selection
from jax_attn._dispatch.calls import STATIC, BackendName
from jax_attn._dispatch.differentiation import make_call, run_kernel
from jax_attn._kernels import RECURRENCE
from jax_attn._kernels.self_referential.operands import RATES, RecurrenceData, RecurrenceInputs
from jax_attn._ops.attention import Results


class _Keywords(TypedDict, total=False):
    state: ArrayLike | None
    token_mask: ArrayLike | None
    reset: ArrayLike | None
    relative_state: bool
    backend: BackendName | None


@overload
def self_referential_attention(
    x: ArrayLike,
    weights: ArrayLike,
    *,
    return_state: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def self_referential_attention(
    x: ArrayLike, weights: ArrayLike, *, return_state: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@names_our_keywords
def self_referential_attention(
    x: Float[ArrayLike, "*batch length heads dim"],
    weights: Float[ArrayLike, "heads dim columns"],
    *,
    state: Float[ArrayLike, "*batch heads dim columns"] | None = None,
    token_mask: Bool[ArrayLike, "*batch length"] | None = None,
    reset: Bool[ArrayLike, "*batch length"] | None = None,
    return_state: bool = False,
    relative_state: bool = False,
    backend: BackendName | None = None,
) -> Results:
    """Runs a sequence through a weight matrix that rewrites itself at every step.

    For each example and head, with `W` starting from `state` or else from `weights`:

        y, q, k, b = split(x[t] @ W)
        q, k, beta = softmax(q), softmax(k), sigmoid(b)
        W[:, block j] += beta[j] * outer(k, (q - k) @ W[:, block j])    for each of the four blocks

    This is the SRWM of Irie, Schlag, Csordás and Schmidhuber (ICML 2022). Here any `dim` works,
    gradients flow through the state, and a sequence cut anywhere equals one pass.

    Args:
        x: The inputs. Long sequences are best conditioned when these are softmaxed.
        weights: The initial matrix, with `output_dim + 2 * dim + 4` columns in the blocks
            `y | q | k | beta`. Its dtype may differ from `x`'s.
        state: The matrix to start from, as an earlier call returned it. Unless `relative_state` is
            set it is the whole matrix, so a state of zeros would stay zeros.
        token_mask: True for real steps. The others output 0 and leave the matrix as it is.
        reset: Where true, the matrix returns to `weights` before that step, even a masked one.
        return_state: Also return the matrix after the last step, in float32 at least.
        relative_state: Makes the state, given and returned, the matrix minus `weights`, as in
            modern-srwm. Zeros then start a sequence, and a detached state still trains `weights`.
        backend: None chooses a back end for the device. A named back end runs or raises.

    Returns:
        `y`, `[*batch, length, heads, output_dim]` in `x`'s dtype, or `(y, state)`.

    Examples:
        >>> x, weights = jnp.ones((10, 2, 8)), jnp.ones((2, 8, 3 * 8 + 4))
        >>> y, state = jax_attn.self_referential_attention(x, weights, return_state=True)
        >>> y.shape, state.shape
        ((10, 2, 8), (2, 8, 28))
    """
    selection.check_name(backend)
    call = check_self_referential(
        x, weights, state, token_mask, reset, return_state, relative_state
    )
    return _run(call, backend)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SelfReferential:
    """The checked arguments of one call of self-referential attention."""

    x: Array
    weights: Array
    state: Array | None
    token_mask: Array | None
    reset: Array | None
    output_dim: int = dataclasses.field(metadata=STATIC)
    return_state: bool = dataclasses.field(metadata=STATIC)
    relative_state: bool = dataclasses.field(metadata=STATIC)


def check_self_referential(
    x: ArrayLike,
    weights: ArrayLike,
    state: ArrayLike | None = None,
    token_mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    return_state: bool = False,
    relative_state: bool = False,
) -> SelfReferential:
    x, weights = checks.floats("x", x), checks.floats("weights", weights)
    if x.ndim < 3 or 0 in x.shape[-2:]:
        raise ValueError(
            f"x must be [*batch, length, heads, dim] with heads and dim at least 1, got {x.shape}."
        )
    *batch, length, heads, dim = x.shape
    fixed = 2 * dim + RATES
    if weights.ndim != 3 or weights.shape[:2] != (heads, dim) or weights.shape[2] <= fixed:
        raise ValueError(
            "weights must have shape [heads, dim, output_dim + 2 * dim + 4] with output_dim at "
            f"least 1, such as {(heads, dim, dim + fixed)} for x {x.shape}; got {weights.shape}."
        )
    if state is not None:
        shape, axes_text = (*batch, *weights.shape), "[*batch, *weights.shape]"
        state = checks.shaped("state", checks.floats("state", state), shape, axes_text)
    steps = (*batch, length)
    return SelfReferential(
        x,
        weights,
        state,
        checks.mask("token_mask", token_mask, steps, "[*batch, length]"),
        checks.mask("reset", reset, steps, "[*batch, length]", "Pass `reset != 0`."),
        output_dim=weights.shape[2] - fixed,
        return_state=checks.flag("return_state", return_state),
        relative_state=checks.flag("relative_state", relative_state),
    )


@jax.jit(static_argnames="backend")
def _run(call: SelfReferential, backend: str | None) -> Results:
    dtype = sum_dtype(call.x.dtype)
    weights = jnp.expand_dims(call.weights.astype(dtype), range(call.x.ndim - 3))
    first = None if call.state is None else call.state.astype(dtype)
    if call.relative_state and first is not None:
        first += weights
    inputs = RecurrenceInputs(call.x, weights, first)
    data, name = RecurrenceData(call.token_mask, call.reset), "self_referential_attention"
    y, state = run_kernel(make_call(RECURRENCE, inputs, data, call.output_dim, name, backend))
    state = state - weights if call.relative_state else state
    return (y, state) if call.return_state else y
