"""The one way from an operation to a back end.

The `"xla"` back end is plain JAX, and is differentiated as such when it is asked for by name.
Every other call goes through a forward and a backward primitive under one `jax.custom_vjp`.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from jax_attn._backends import cpu, cuda, results, selection, sharding, xla
from jax_attn._backends.operands import (
    LOCAL_HEADS,
    RECURRENCE_HEADS,
    Cotangents,
    HeadAxes,
    matmul_precision,
)
from jax_attn._backends.primitives import Implementation, KernelPrimitive
from jax_attn._backends.selection import Request

Outputs = tuple[Array, Array]


def _over_batch(inputs: Any, data: Any) -> Any:
    batch = inputs.batch
    return jax.tree.map(
        lambda x: jnp.broadcast_to(x, batch + x.shape[len(batch) :]), (inputs, data)
    )


def _sum_like(gradient: Array, x: Array) -> Array:
    shared = [axis for axis, size in enumerate(x.shape) if size != gradient.shape[axis]]
    if not shared:
        return gradient
    # On a CPU, jax 0.10 takes 20 times as long for a sum over leading axes as for this product.
    ones = jnp.ones([gradient.shape[axis] for axis in shared], gradient.dtype)
    axes = (list(range(len(shared))), shared)
    return jnp.tensordot(ones, gradient, axes, precision="highest").reshape(x.shape)


class Coding(NamedTuple):
    """How a kernel's second result holds its second output."""

    encode: Callable[[Array], Array] = lambda x: x
    decode: Callable[[Array], Array] = lambda x: x


class Kernel:
    """`kernel(inputs, data, spec, operation, backend)` gives two differentiable arrays.

    A native forward pass that is `traced` may give more, for its backward pass alone.
    """

    def __init__(
        self,
        name: str,
        head_axes: HeadAxes,
        result_types: Callable[..., Sequence[jax.ShapeDtypeStruct]],
        coding: Coding,
        portable: Callable[..., Outputs],
        forward: Mapping[str, Implementation],
        backward: Mapping[str, Implementation],
    ) -> None:
        self._head_axes = head_axes
        self._result_types = result_types
        self._coding = coding
        self._portable = portable
        self.forward = KernelPrimitive(
            f"{name}_forward",
            lambda inputs, data, **static: result_types(inputs, **static),
            self._portable_forward,
            forward,
        )
        self.backward = KernelPrimitive(
            f"{name}_backward",
            lambda inputs, *others, **static: results.gradients(inputs),
            self._portable_backward,
            backward,
        )

        def primal(inputs: Any, data: Any, spec: Hashable, request: Request) -> Outputs:
            forward = functools.partial(self.forward, request=request, traced=False)
            return self._outputs(self._run(forward, inputs, data, spec, traced=False))

        self._differentiable = jax.custom_vjp(primal, nondiff_argnums=(2, 3))
        self._differentiable.defvjp(self._forward_rule, self._backward_rule, symbolic_zeros=True)

    def __call__(
        self, inputs: Any, data: Any, spec: Hashable, operation: str, backend: str | None
    ) -> Outputs:
        inputs, data = sharding.vary_alike((inputs, data))
        dtype, split = inputs[0].dtype, self._split(inputs, data)
        if backend is None and not selection.has_kernels_for(dtype):
            backend = "xla"
        # Within a shard_map, JAX mistypes what is saved while the Explicit axes are hidden. The
        # custom_vjp saves nothing there.
        if backend == "xla" and not (split.mesh.manual_axes and split.mesh.explicit_axes):
            forward: Any = functools.partial(self._portable_forward, traced=False)
            if not xla.can_tile(inputs):
                # This primitive waits for known sizes, which `batched` will give it.
                request = Request(operation, backend, matmul_precision(), None)
                forward = functools.partial(self.forward, request=request, traced=False)
            return self._outputs(
                checkpoint_name(self._run(forward, inputs, data, spec, False), operation)
            )
        if backend is not None and backend != "xla":
            selection.require(backend, dtype)
        request = Request(operation, backend, matmul_precision(), split.head_shards)
        return self._differentiable(inputs, data, spec, request)

    def _outputs(self, results: Sequence[Array]) -> Outputs:
        return results[0], self._coding.decode(results[1])

    def _split(self, inputs: Any, data: Any) -> sharding.Split:
        head_axes = self._head_axes.inputs + self._head_axes.data
        return sharding.Split([*inputs, *data], head_axes, len(inputs.batch))

    def _run(
        self, forward: Implementation, inputs: Any, data: Any, spec: Hashable, traced: bool
    ) -> list[Array]:
        def run(inputs: Any, data: Any) -> list[Array]:
            return list(forward(*_over_batch(inputs, data), spec=spec))

        split, types = self._split(inputs, data), self._result_types(inputs, spec, traced)
        specs = list(map(split.spec, [t.ndim for t in types], self._head_axes.results))
        return split.hide(run, specs)(inputs, data)

    def _forward_rule(
        self, inputs: Any, data: Any, spec: Hashable, request: Request
    ) -> tuple[Outputs, Any]:
        inputs, data = custom_vjp_primal_tree_values((inputs, data))
        forward = functools.partial(self.forward, request=request, traced=True)
        saved = checkpoint_name(self._run(forward, inputs, data, spec, True), request.operation)
        return self._outputs(saved), (inputs, data, saved)

    def _backward_rule(
        self, spec: Hashable, request: Request, residuals: Any, given: tuple[Any, Any]
    ) -> tuple[Any, None]:
        def run(inputs: Any, data: Any, *others: Any) -> Any:
            each = self.backward(*_over_batch(inputs, data), *others, spec=spec, request=request)
            return jax.tree.map(
                _sum_like, jax.tree.unflatten(jax.tree.structure(inputs), each), inputs
            )

        first, second = given
        cotangents: Cotangents = (
            ad.zeros_like_aval(first.aval) if isinstance(first, SymbolicZero) else first,
            None if isinstance(second, SymbolicZero) else second,
        )
        inputs, data, _ = residuals
        specs = jax.tree.map(lambda x: jax.typeof(x).to_ct_aval().sharding.spec, inputs)
        return self._split(inputs, data).hide(run, specs)(*residuals, cotangents), None

    def _portable_forward(
        self, inputs: Any, data: Any, *, spec: Hashable, traced: bool
    ) -> list[Array]:
        # The portable backward pass reads no further result, so XLA removes these zeros.
        unread = self._result_types(inputs, spec, traced)[2:]
        first, second = self._portable(inputs, data, spec)
        return [first, self._coding.encode(second), *map(jnp.zeros_like, unread)]

    def _portable_backward(
        self, inputs: Any, data: Any, saved: Any, cotangents: Cotangents, *, spec: Hashable
    ) -> list[Array]:
        def used(inputs: Any) -> Cotangents:
            first, second = self._portable(inputs, data, spec)
            return first, None if cotangents[1] is None else second

        _, pull_back = jax.vjp(used, inputs)
        return jax.tree.leaves(pull_back(cotangents))


local_attention = Kernel(
    "local_attention",
    LOCAL_HEADS,
    results.local_attention,
    Coding(results.normalizers_from, results.log_sum_exp),
    xla.local_attention,
    {"cpu": cpu.local_forward, "cuda": cuda.local_forward},
    {"cpu": cpu.local_backward, "cuda": cuda.local_backward},
)
self_referential_attention = Kernel(
    "self_referential_attention",
    RECURRENCE_HEADS,
    results.self_referential_attention,
    Coding(),
    xla.self_referential_attention,
    {"cpu": cpu.self_referential_forward, "cuda": cuda.self_referential_forward},
    {"cpu": cpu.self_referential_backward, "cuda": cuda.self_referential_backward},
)
