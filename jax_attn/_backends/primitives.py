"""A JAX primitive over pytrees, whose back end is chosen when it is lowered."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_attn._backends import partitioning, selection, sharding
from jax_attn._backends.selection import Request

Implementation = Callable[..., Sequence[jax.Array]]


class KernelPrimitive:
    """`primitive(*trees, request=..., **static)` gives a list of arrays.

    Every operand and result starts with the same batch axes, of which there may be any number.
    `result_types` and `portable` are called with `(*trees, **static)`, and each `native` back end
    with a `Partition` before those. The first tree is the kernel's inputs.
    """

    def __init__(
        self,
        name: str,
        result_types: Callable[..., Sequence[Any]],
        portable: Implementation,
        native: Mapping[str, Implementation],
    ) -> None:
        self.name = name
        self._result_types = result_types
        self._portable = portable
        self._native = native
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._evaluate_abstractly)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._differentiate
        for platform in ("cpu", "cuda", None):
            lower = functools.partial(self._lower, platform or "another platform")
            mlir.register_lowering(primitive, lower, platform=platform)
        self._compiled = jax.jit(
            lambda leaves, params: primitive.bind(*leaves, **dict(params)), static_argnums=1
        )

    def __call__(self, *trees: Any, request: Request, **static: Hashable) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(trees)
        return self._primitive.bind(*leaves, tree=tree, request=request, **static)

    def portably(self, *trees: Any, request: Request, **static: Hashable) -> list[jax.Array]:
        """The same results from plain JAX."""
        with jax.default_matmul_precision(request.precision):
            results = self._portable(*trees, **static)
        return sharding.vary_alike([trees[0][0], *results])[1:]

    def _run_eagerly(self, *leaves: jax.Array, **params: Hashable) -> list[jax.Array]:
        # On finding a NaN, jit would call the function again without compiling, and so end here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = self._compiled(leaves, tuple(params.items()))
        for kind, test in {"nan": jnp.isnan, "inf": jnp.isinf}.items():
            if jax.config.values[f"jax_debug_{kind}s"] and any(test(x).any() for x in results):
                raise FloatingPointError(f"invalid value ({kind}) encountered in {self.name}")
        return results

    def _evaluate_abstractly(
        self, *avals: Any, tree: Any, request: Request, **static: Hashable
    ) -> list[Any]:
        results = self._result_types(*tree.unflatten(avals), **static)
        return [sharding.abstract_like(avals[0], result) for result in results]

    def _batch(
        self, axis: Any, leaves: Sequence[Any], dims: Sequence[int | None], **params: Hashable
    ) -> tuple[list[jax.Array], list[int | None]]:
        mapped = any(dim is not None for dim in dims)
        if mapped:
            leaves = [
                batching.bdim_at_front(leaf, dim, axis.size)
                for leaf, dim in zip(leaves, dims, strict=True)
            ]
        results = self._primitive.bind(*sharding.vary_alike(leaves), **params)
        return results, [0 if mapped else None] * len(results)

    def _differentiate(
        self, leaves: Sequence[Any], tangents: Sequence[Any], *, tree: Any, **params: Any
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """For derivatives of gradients. The values still come from the kernel."""
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def portable(*moved: jax.Array) -> list[jax.Array]:
            operands = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
            return self.portably(*tree.unflatten(operands.values()), **params)

        _, changes = jax.jvp(portable, [leaves[i] for i in moving], [tangents[i] for i in moving])
        return self._primitive.bind(*leaves, tree=tree, **params), changes

    def _lower(
        self,
        platform: str,
        context: mlir.LoweringRuleContext,
        *values: Any,
        tree: Any,
        request: Request,
        **static: Hashable,
    ) -> Any:
        def run(*leaves: jax.Array) -> Sequence[jax.Array]:
            inputs, *others = tree.unflatten(leaves)
            chosen = selection.choose(request.backend, leaves[0].dtype, platform, inputs)
            if chosen == "xla":
                return self.portably(inputs, *others, request=request, **static)
            partition = partitioning.plan(context, inputs, request.head_shards)
            with jax.default_matmul_precision(request.precision):
                return self._native[chosen](partition, inputs, *others, **static)

        return mlir.lower_fun(run)(context, *values)
