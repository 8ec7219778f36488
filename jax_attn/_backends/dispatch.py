"""The one way from an operation to a back end.

The `"xla"` back end is plain JAX, and is differentiated as such when it is asked for by name.
Every other call goes through a forward and a backward primitive under one `jax.custom_vjp`.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_attn._backends import cpu, cuda, results, selection, sharding, xla
from jax_attn._backends.operands import LOCAL_HEADS, RECURRENCE_HEADS, HeadAxes, matmul_precision
from jax_attn._backends.primitives import Implementation, KernelPrimitive
from jax_attn._backends.selection import Request

Outputs = tuple[Array, Array]


class Kernel:
    """`kernel(inputs, data, spec, operation, backend)` gives two differentiable arrays.

    A native forward pass that is `traced` may give more, for its backward pass alone.
    """

    def __init__(
        self,
        name: str,
        head_axes: HeadAxes,
        result_types: Callable[..., Sequence[jax.ShapeDtypeStruct]],
        portable: Callable[..., Outputs],
        forward: Mapping[str, Implementation],
        backward: Mapping[str, Implementation],
    ) -> None:
        self._head_axes = head_axes
        self._result_types = result_types
        self._portable = portable
        self._forward = KernelPrimitive(
            f"{name}_forward",
            lambda inputs, data, **static: result_types(inputs, **static),
            self._portable_forward,
            forward,
        )
        self._backward = KernelPrimitive(
            f"{name}_backward",
            lambda inputs, *others, **static: results.gradients(inputs),
            self._portable_backward,
            backward,
        )

        def primal(inputs: Any, data: Any, spec: Hashable, request: Request) -> Outputs:
            first, second = self._forward(inputs, data, spec=spec, request=request, traced=False)
            return first, second

        self._differentiable = jax.custom_vjp(primal, nondiff_argnums=(2, 3))
        self._differentiable.defvjp(self._forward_rule, self._backward_rule)

    def __call__(
        self, inputs: Any, data: Any, spec: Hashable, operation: str, backend: str | None
    ) -> Outputs:
        if backend is not None and backend != "xla":
            selection.require(backend, inputs[0].dtype)
        axes = self._head_axes
        operands = sharding.Operands([*inputs, *data], axes.inputs + axes.data, len(inputs.batch))
        request = Request(operation, backend, matmul_precision(), operands.head_shards)

        def run(*arrays: Array | None) -> Outputs:
            count = len(inputs)
            return self._run(inputs._make(arrays[:count]), data._make(arrays[count:]), spec, request)

        ranks = [result.ndim for result in self._result_types(inputs, spec, traced=False)]
        first, second = operands.apply(run, list(zip(ranks, axes.results, strict=False)))
        return first, second

    def _run(self, inputs: Any, data: Any, spec: Hashable, request: Request) -> Outputs:
        has_kernels = selection.has_kernels_for(inputs[0].dtype)
        if request.backend == "xla" or not has_kernels:
            return checkpoint_name(self._portable(inputs, data, spec), request.operation)
        return self._differentiable(inputs, data, spec, request)

    def _forward_rule(
        self, inputs: Any, data: Any, spec: Hashable, request: Request
    ) -> tuple[Outputs, Any]:
        saved = self._forward(inputs, data, spec=spec, request=request, traced=True)
        saved = checkpoint_name(saved, request.operation)
        return (saved[0], saved[1]), (inputs, data, saved)

    def _backward_rule(
        self, spec: Hashable, request: Request, residuals: Any, cotangents: Outputs
    ) -> tuple[Any, None]:
        # JAX calls this rule outside the `auto_axes` that the forward pass ran in.
        with sharding.use_mesh_of(residuals[0][0]):
            gradients = self._backward(*residuals, cotangents, spec=spec, request=request)
        return jax.tree.unflatten(jax.tree.structure(residuals[0]), gradients), None

    def _portable_forward(
        self, inputs: Any, data: Any, *, spec: Hashable, traced: bool
    ) -> list[Array]:
        # The portable backward pass reads no trace, so XLA removes these zeros.
        unread = self._result_types(inputs, spec, traced)[2:]
        return [*self._portable(inputs, data, spec), *map(jnp.zeros_like, unread)]

    def _portable_backward(
        self, inputs: Any, data: Any, saved: Any, cotangents: Outputs, *, spec: Hashable
    ) -> list[Array]:
        _, pull_back = jax.vjp(functools.partial(self._portable, data=data, spec=spec), inputs)
        return jax.tree.leaves(pull_back(cotangents))


local_attention = Kernel(
    "local_attention",
    LOCAL_HEADS,
    results.local_attention,
    xla.local_attention,
    {"cpu": cpu.local_forward, "cuda": cuda.local_forward},
    {"cpu": cpu.local_backward, "cuda": cuda.local_backward},
)
self_referential_attention = Kernel(
    "self_referential_attention",
    RECURRENCE_HEADS,
    results.self_referential_attention,
    xla.self_referential_attention,
    {"cpu": cpu.self_referential_forward, "cuda": cuda.self_referential_forward},
    {"cpu": cpu.self_referential_backward, "cuda": cuda.self_referential_backward},
)
