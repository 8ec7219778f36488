"""A JAX primitive for each pass of a kernel, whose back end is chosen when it is lowered."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_attn._core import sharding
from jax_attn._dispatch import higher, selection
from jax_attn._dispatch.calls import Call, Way
from jax_attn._dispatch.operands import entries, present
from jax_attn._native import partitioning


def bind(call: Call) -> Any:
    """Binds the call's primitive, and returns its results. Arrays have the batch, or broadcast."""
    leaves, tree = jax.tree.flatten(call)
    results = _primitive(call.name, call.way).bind(*leaves, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(call.result_types()), results)


def _bind_flat(leaves: Sequence[Array], tree: Any) -> list[Array]:
    return jax.tree.leaves(bind(tree.unflatten(leaves)))


_compiled = jax.jit(_bind_flat, static_argnums=1)


def _run_eagerly(*leaves: Array, tree: Any) -> list[Array]:
    # On finding a NaN, jit would call the function again without compiling, and so end here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(leaves, tree)
    for kind, test in {"nan": jnp.isnan, "inf": jnp.isinf}.items():
        if jax.config.values[f"jax_debug_{kind}s"] and any(test(x).any() for x in results):
            name = tree.unflatten(leaves).name
            raise FloatingPointError(f"invalid value ({kind}) encountered in {name}")
    return results


def _evaluate_abstractly(*avals: Any, tree: Any) -> list[Any]:
    types = jax.tree.leaves(tree.unflatten(avals).result_types())
    return [sharding.abstract_like(avals[0], result) for result in types]


def _batch(
    axis: Any, leaves: Sequence[Any], dims: Sequence[int | None], *, tree: Any
) -> tuple[list[Array], list[int | None]]:
    mapped = any(dim is not None for dim in dims)
    if mapped:
        # An array that broadcasts stays shared, unless each mapped call has a gradient for it.
        places = tree.unflatten(range(len(leaves)))
        shared = {i for operand, i in present(places.inputs, places.data) if operand.broadcasts}
        shared -= {*places.without_constants(places.inputs)} if places.is_backward else set()
        for i, j in zip(places.inputs, places.tangents or (), strict=False):
            # A tangent has its input's shape.
            if i in shared and j is not None:
                shared = shared | {j} if dims[i] is None and dims[j] is None else shared - {i}
        leaves = [
            x[None] if dim is None and i in shared else batching.bdim_at_front(x, dim, axis.size)
            for i, (x, dim) in enumerate(zip(leaves, dims, strict=True))
        ]
    results = _bind_flat(sharding.vary_alike(leaves), tree)
    return results, [0 if mapped else None] * len(results)


def _push_forward(leaves: Sequence[Any], tangents: Sequence[Any], *, tree: Any) -> Any:
    """Differentiates a forward pass by a tangent pass."""
    call = tree.unflatten(leaves)
    given = tree.unflatten(None if isinstance(t, ad.Zero) else t for t in tangents).inputs
    training = call.replace(trains=True)
    saved = checkpoint_name(bind(training), call.operation)
    first, second = bind(training.replace(saved=saved, tangents=given))
    results = jax.tree.leaves(saved)[: len(jax.tree.leaves(call.result_types()))]
    # The residuals need none: the other passes are differentiated by their inputs alone.
    unread = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[2:]]
    return results, [first, call.kernel.encode_tangent(second), *unread]


def _transpose(given: Sequence[Any], *leaves: Any, tree: Any) -> list[Any]:
    """Transposes a tangent pass into a backward pass."""
    call, places = tree.unflatten(leaves), tree.unflatten(range(len(leaves)))
    moving = [name for name, t in call.tangents._asdict().items() if ad.is_undefined_primal(t)]
    declarations = zip(call.inputs._fields, entries(call.inputs), strict=True)
    constants = tuple(
        name
        for name, (operand, x) in declarations
        if operand.broadcasts and x is not None and name not in moving
    )
    first, second = given
    cotangents = call.kernel.cotangents(
        ad.instantiate_zeros(first), None if isinstance(second, ad.Zero) else second
    )
    gradients = bind(call.replace(tangents=None, cotangents=cotangents, constants=constants))
    results: list[Any] = [None] * len(leaves)
    for name in moving:
        results[getattr(places.tangents, name)] = getattr(gradients, name)
    return results


def _differentiate(leaves: Sequence[Any], tangents: Sequence[Any], *, tree: Any) -> Any:
    """Differentiates a pass through `"xla"`, for higher derivatives. Values stay the kernel's."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    find = higher.deferred.bind if tree.unflatten(leaves).is_tangent else higher.derivative
    changes = find(*leaves, *moving.values(), tree=tree, moving=tuple(moving))
    return _bind_flat(leaves, tree), changes


def _push_product_forward(leaves: Sequence[Any], tangents: Sequence[Any], *, tree: Any) -> Any:
    """The product rule. Each term is the same kernel again, and so are all higher derivatives."""
    call, given = tree.unflatten(leaves), tree.unflatten(tangents).inputs
    linear = call.replace(spec=call.kernel.bilinear.without_constant(call.spec))
    terms = [
        bind(linear.replace(inputs=call.inputs._replace(**{name: tangent})))[0]
        for name, tangent in zip(given._fields[:2], given, strict=False)
        if not isinstance(tangent, ad.Zero)
    ]
    (result,) = bind(call)
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return [result], [functools.reduce(jnp.add, terms) if terms else zero]


def _transpose_product(given: Sequence[Any], *leaves: Any, tree: Any) -> list[Any]:
    results: list[Any] = [None] * len(leaves)
    if not isinstance(given[0], ad.Zero):
        (moving,) = (i for i in range(2) if ad.is_undefined_primal(leaves[i]))
        call = tree.unflatten(x.aval if ad.is_undefined_primal(x) else x for x in leaves)
        transposed = call.kernel.bilinear.transpose(call, moving, given[0])
        (results[moving],) = bind(sharding.vary_alike(transposed))
    return results


def _partition(context: mlir.LoweringRuleContext, call: Call) -> partitioning.Partition:
    first, extents = call.inputs[0], call.extents
    if first.size == 0 or any(
        map(jax.export.is_symbolic_dim, (*call.batch, *jax.tree.leaves(extents)))
    ):
        return partitioning.Partition()
    shared = next((x for operand, x in present(call.inputs) if "kv_heads" in operand.axes), first)
    is_cached = any(operand.dtype == "cached" for operand, _ in present(call.inputs))
    # When decoding, gathering the queries costs less than repeating the keys.
    whole_heads = extents["kv_heads"] if is_cached or shared.size > first.size else None
    return partitioning.plan(
        context, len(call.batch), extents["heads"], call.head_shards, whole_heads
    )


def _lower(platform: str, context: mlir.LoweringRuleContext, *values: Any, tree: Any) -> Any:
    def run(*leaves: Array) -> list[Array]:
        call = tree.unflatten(leaves)
        backend = selection.choose(call.backend, platform, call.dtype, call)
        return jax.tree.leaves(backend.run(call.replace(partition=_partition(context, call))))

    return mlir.lower_fun(run)(context, *values)


@functools.cache
def _primitive(name: str, way: Way) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(_evaluate_abstractly)
    batching.fancy_primitive_batchers[primitive] = _batch
    derivatives = {"forward": _push_forward, "product": _push_product_forward}
    ad.primitive_jvps[primitive] = derivatives.get(way, _differentiate)
    if transpose := {"tangent": _transpose, "product": _transpose_product}.get(way):
        ad.primitive_transposes[primitive] = transpose
    for platform in ("cpu", "cuda", None):
        lower = functools.partial(_lower, platform or "another platform")
        mlir.register_lowering(primitive, lower, platform=platform)
    return primitive
