"""The one way from an operation to a back end.

The `"xla"` back end is plain JAX, and is differentiated as such when it is asked for by name.
Every other call goes through a forward and a backward primitive under one `jax.custom_vjp`.
That refuses forward mode, so within `forward_mode` the forward primitive is bound bare. Its
derivative is a tangent primitive, whose transpose is the backward one.

Products are each other's derivatives, so their primitives are always bound bare.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from jax_attn._core import sharding
from jax_attn._core.dtypes import matmul_precision
from jax_attn._dispatch import primitives
from jax_attn._dispatch.calls import Call, Kernel
from jax_attn._dispatch.operands import Operand, entries, map_group, present, sum_like
from jax_attn._dispatch.selection import XLA, settled

Outputs = tuple[Array, Array]

# Part of the key of JAX's caches, so a function that was traced outside is traced again within.
_in_forward_mode = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """Lets `jax.jvp`, `jax.jacfwd` and `jax.linearize` differentiate the fused kernels.

    Use it as a context or as a decorator, around the code that is differentiated. It holds for
    every operation, layer and model that the thread traces meanwhile. Gradients work within it too,
    and on the same kernels as outside it.
    """
    with _in_forward_mode(True):
        yield


def make_call(
    kernel: Kernel, inputs: Any, data: Any, spec: Hashable, operation: str, backend: str | None
) -> Call:
    inputs, data = sharding.vary_alike((inputs, data))
    backend = settled(backend, inputs[0].dtype)
    return Call(inputs, data, kernel, spec, operation, backend, matmul_precision())


def run_product(call: Call) -> Array:
    (result,) = _forward(call.replace(head_shards=_split(call).head_shards))
    return checkpoint_name(result, call.operation)


def run_kernel(call: Call) -> Outputs:
    split = _split(call)
    # Within a shard_map, JAX mistypes what is saved while the Explicit axes are hidden. The
    # custom_vjp saves nothing there.
    if call.backend == XLA.name and not (split.mesh.manual_axes and split.mesh.explicit_axes):
        # The primitive waits for known sizes, which `batched` will give it.
        results = _forward(call, XLA.run if call.has_known_sizes else primitives.bind)
        return _outputs(call, checkpoint_name(results, call.operation))
    call = call.replace(head_shards=split.head_shards)
    if _in_forward_mode.value:
        return _outputs(call, _forward(call))
    return _differentiable(call.inputs, call.replace(inputs=None))


def _split(call: Call) -> sharding.Split:
    arrays = [(x, operand.head_axis()) for operand, x in present(call.inputs, call.data)]
    return sharding.Split(arrays, len(call.batch))


def _over_batch(call: Call) -> Call:
    def spread(operand: Operand, x: Array) -> Array:
        return x if operand.broadcasts else jnp.broadcast_to(x, batch + x.shape[len(batch) :])

    batch = call.batch
    return call.replace(inputs=map_group(spread, call.inputs), data=map_group(spread, call.data))


def _outputs(call: Call, results: Any) -> Outputs:
    return results[0], call.kernel.decode(results[1])


def _forward(call: Call, run: Callable[[Call], Any] = primitives.bind) -> Any:
    split = _split(call)
    specs = map_group(
        lambda operand, t: split.spec(t.ndim, operand.head_axis()), call.result_types()
    )
    return split.hide(lambda call: run(_over_batch(call)), specs)(call)


@jax.custom_vjp
def _differentiable(inputs: Any, others: Call) -> Outputs:
    return _outputs(others, _forward(others.replace(inputs=inputs)))


def _forward_rule(inputs: Any, others: Call) -> tuple[Outputs, Call]:
    constants = tuple(
        name
        for name, (operand, x) in zip(inputs._fields, entries(inputs), strict=True)
        if operand.broadcasts and x is not None and not x.perturbed
    )
    call = others.replace(inputs=inputs, trains=True, constants=constants)
    call = custom_vjp_primal_tree_values(call)
    saved = checkpoint_name(_forward(call), call.operation)
    return _outputs(call, saved), call.replace(saved=saved)


def _backward_rule(call: Call, given: tuple[Any, Any]) -> tuple[Any, None]:
    def run(call: Call) -> Any:
        gradients = primitives.bind(_over_batch(call))
        return jax.tree.map(sum_like, gradients, call.without_constants(call.inputs))

    first, second = given
    cotangents = call.kernel.cotangents(
        ad.zeros_like_aval(first.aval) if isinstance(first, SymbolicZero) else first,
        None if isinstance(second, SymbolicZero) else second,
    )
    moving = call.without_constants(call.inputs)
    specs = jax.tree.map(lambda x: jax.typeof(x).to_ct_aval().sharding.spec, moving)
    return _split(call).hide(run, specs)(call.replace(cotangents=cotangents)), None


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
