"""A JAX primitive over pytrees, whose back end is chosen when it is lowered."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_attn._backends import selection
from jax_attn._backends.selection import Request

Implementation = Callable[..., Sequence[jax.Array]]


class KernelPrimitive:
    """`primitive(*trees, request=..., **static)` gives a list of arrays.

    Every operand and result starts with the same batch axes, of which there may be any number.
    `result_types` and the `implementations`, one for each back end, are called with
    `(*trees, **static)`. The first tree is the kernel's inputs, and starts with an activation.
    """

    def __init__(
        self,
        name: str,
        result_types: Callable[..., Sequence[Any]],
        implementations: Mapping[str, Implementation],
    ) -> None:
        self._result_types = result_types
        self._implementations = implementations
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._evaluate_abstractly)
        batching.fancy_primitive_batchers[primitive] = self._batch
        for platform in ("cpu", "cuda", None):
            lower = functools.partial(self._lower, platform or "another platform")
            mlir.register_lowering(primitive, mlir.lower_fun(lower), platform=platform)
        self._compiled = jax.jit(
            lambda leaves, params: primitive.bind(*leaves, **dict(params)), static_argnums=1
        )

    def __call__(self, *trees: Any, request: Request, **static: Hashable) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(trees)
        return self._primitive.bind(*leaves, tree=tree, request=request, **static)

    def _run_eagerly(self, *leaves: jax.Array, **params: Hashable) -> list[jax.Array]:
        with jax.disable_jit(False):
            return self._compiled(leaves, tuple(params.items()))

    def _evaluate_abstractly(
        self, *avals: Any, tree: Any, request: Request, **static: Hashable
    ) -> list[Any]:
        results = self._result_types(*tree.unflatten(avals), **static)
        return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]

    def _batch(
        self, axis: Any, leaves: Sequence[Any], dims: Sequence[int | None], **params: Hashable
    ) -> tuple[list[jax.Array], list[int | None]]:
        mapped = any(dim is not None for dim in dims)
        if mapped:
            leaves = [
                batching.bdim_at_front(leaf, dim, axis.size)
                for leaf, dim in zip(leaves, dims, strict=True)
            ]
        results = self._primitive.bind(*leaves, **params)
        return results, [0 if mapped else None] * len(results)

    def _lower(
        self, platform: str, *leaves: Any, tree: Any, request: Request, **static: Hashable
    ) -> Sequence[jax.Array]:
        trees = tree.unflatten(leaves)
        chosen = selection.choose(request.backend, leaves[0].dtype, platform, trees[0])
        with jax.default_matmul_precision(request.precision):
            return self._implementations[chosen](*trees, **static)
