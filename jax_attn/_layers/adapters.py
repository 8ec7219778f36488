"""Low-rank adapters (LoRA; Hu and others, 2021) on the linear layers of any NNX module."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_attn._core import checks
from jax_attn._core.dtypes import sum_dtype
from jax_attn._core.linear import linear_product
from jax_attn._layers.inputs import check_rngs

Module = TypeVar("Module", bound=nnx.Module)
Path = tuple[Any, ...]

# Their subclasses may compute something else.
_LINEAR = (nnx.Linear, nnx.LinearGeneral)


class Frozen(nnx.Variable):
    """A parameter that is no longer an `nnx.Param`, so that gradients and optimisers pass it by."""


class Adapted(nnx.Module):
    """A linear layer plus a product of two thin matrices. Flax's `LoRA` has no axis of heads."""

    def __init__(self, base: Any, rank: int, alpha: float, rngs: nnx.Rngs) -> None:
        self.base, self.alpha = base, alpha
        self._input_axes = len(base.in_features) if isinstance(base, nnx.LinearGeneral) else 1
        inputs = math.prod(base.kernel.shape[: self._input_axes])
        # Small steps would be lost in 16 bits.
        dtype, bound = sum_dtype(base.kernel.dtype), inputs**-0.5
        first = jax.random.uniform(rngs.params(), (inputs, rank), dtype, -bound, bound)
        self.lora_a = nnx.LoRAParam(first)
        self.lora_b = nnx.LoRAParam(jnp.zeros((rank, base.kernel.size // inputs), dtype))

    @property
    def rank(self) -> int:
        return self.lora_a.shape[1]

    # The layers and models read these of their linear layers.
    @property
    def bias(self) -> nnx.Variable | None:
        return self.base.bias

    @property
    def in_features(self) -> Any:
        return self.base.in_features

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    def __call__(self, x: Array) -> Array:
        y, tokens = self.base(x), x.ndim - self._input_axes
        first = self.lora_a[...].reshape(*x.shape[tokens:], -1)
        second = (self.alpha / self.rank * self.lora_b[...]).reshape(-1, *y.shape[tokens:])
        thin = linear_product(
            x.astype(y.dtype),
            first.astype(y.dtype),
            ((tuple(range(tokens, x.ndim)), tuple(range(self._input_axes))), ((), ())),
        )
        return y + jnp.tensordot(thin, second.astype(y.dtype), 1)

    def merged(self) -> nnx.Module:
        """Adds the product to the base layer's kernel, and returns that layer."""
        kernel = self.base.kernel[...]
        change = jnp.matmul(self.lora_a[...], self.lora_b[...], precision="highest")
        change = self.alpha / self.rank * change.reshape(kernel.shape)
        self.base.kernel.set_value((kernel.astype(change.dtype) + change).astype(kernel.dtype))
        return self.base


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _chosen(argument: str, names: Any, paths: Collection[Path], kind: str) -> set[Path]:
    """Returns the paths in which one of `names` stands, as whole steps."""
    if not checks.is_sequence(names) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of names, got {names!r:.60}.")
    chosen: set[Path] = set()
    for name in names:
        if not (found := {path for path in paths if f".{name}." in f".{name_of(path)}."}):
            steps = sorted({step for path in paths for step in path if isinstance(step, str)})
            raise ValueError(
                f"{argument} has {name!r}, which is in no {kind}'s path. Those paths are made of "
                f"{', '.join(steps)}."
            )
        chosen |= found
    return chosen


def _is_linear(node: Any) -> bool:
    """Whether it multiplies its input's last axes by one kernel."""
    axes = getattr(node, "axis", (-1,))
    is_last = tuple(axes) == tuple(range(-len(axes), 0)) if type(node) in _LINEAR else False
    return is_last and not getattr(node, "batch_axis", None)


def _with_parts_replaced(module: Module, replace: Callable[[Path, Any], Any]) -> Module:
    """Maps a copy's variables, and then its modules."""
    # `recursive_map` would copy a new variable's value into the old one, and keep its type.
    graph, state = nnx.split(module)
    copy = nnx.merge(graph, nnx.map_state(replace, state), copy=True)
    return nnx.recursive_map(lambda p, x: replace(p, x) if isinstance(x, nnx.Module) else x, copy)


def adapters_of(module: nnx.Module) -> dict[str, Adapted]:
    if not isinstance(module, nnx.Module):
        raise TypeError(f"module must be an NNX module, got {type(module).__name__}.")
    return {name_of(path): x for path, x in nnx.iter_modules(module) if isinstance(x, Adapted)}


def with_adapters(
    module: Module,
    rank: int,
    *,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    also_train: Sequence[str] = (),
    rngs: nnx.Rngs,
) -> Module:
    """Returns a copy of `module` with low-rank adapters (LoRA), in which only those train.

    An adapter adds `alpha / rank * x @ a @ b` to a linear layer's output, and `b` starts at zero.
    The adapters are `nnx.LoRAParam`s, and all other parameters stop being `nnx.Param`s. So
    `nnx.grad` and `nnx.Optimizer(..., wrt=nnx.Param)` need no change. No weight is copied.

    Args:
        module: Any NNX layer or model.
        rank: The width between an adapter's two matrices.
        alpha: The default is `rank`.
        targets: Adapts only the linear layers that have one of these names in their path, such as
            `"query"`, `"mlp"` or `"layers.0"`. The default is every linear layer outside
            `also_train`.
        also_train: The parameters that have one of these names in their path go on training whole,
            as a new head should.
        rngs: Draws each `a`.

    Examples:
        >>> layer = jax_attn.WindowedAttention(4, 64, window=16, rngs=nnx.Rngs(0))
        >>> layer = jax_attn.with_adapters(layer, 2, targets=["query"], rngs=nnx.Rngs(1))
        >>> [x.shape for _, x in nnx.to_flat_state(nnx.state(layer, nnx.Param))]
        [(64, 2), (2, 64)]
    """
    adapters_of(module)  # checks its type
    rank, rngs = checks.positive("rank", rank), check_rngs(rngs)
    alpha = checks.number("alpha", rank if alpha is None else alpha)
    nodes = list(nnx.iter_graph(module))
    parameters = [path for path, node in nodes if isinstance(node, nnx.Param)]
    training = _chosen("also_train", also_train, parameters, "parameter")
    linear = {path for path, node in nodes if _is_linear(node)}
    if targets is None:
        adapted = {path for path in linear if (*path, "kernel") not in training}
    else:
        adapted = _chosen("targets", targets, linear, "linear layer")
    if not adapted:
        raise ValueError(f"this {type(module).__name__} leaves no linear layer to adapt.")
    return adapt(module, {*map(name_of, adapted)}, {*map(name_of, training)}, rank, alpha, rngs)


def adapt(
    module: Module,
    linear: Collection[str],
    training: Collection[str],
    rank: int,
    alpha: float,
    rngs: nnx.Rngs,
) -> Module:
    """Adapts the `linear` layers, and freezes all but the `training` parameters, by whole path."""
    if adapters_of(module):
        raise ValueError("module has adapters already. Call merge_adapters before you add others.")

    def replace(path: Path, node: Any) -> Any:
        if isinstance(node, nnx.Param) and name_of(path) not in training:
            return Frozen(node.get_raw_value(), **node.get_metadata(), frozen_from=type(node))
        is_chosen = name_of(path) in linear and _is_linear(node)
        return Adapted(node, rank, alpha, rngs) if is_chosen else node

    return _with_parts_replaced(module, replace)


def merge_adapters(module: Module) -> Module:
    """Returns a copy of `module` whose adapters are added to its weights, which all train again.

    It gives the same results, up to rounding, with no work for the adapters.
    """

    def replace(_: Path, node: Any) -> Any:
        if isinstance(node, Frozen):
            metadata = dict(node.get_metadata())
            return metadata.pop("frozen_from")(node.get_raw_value(), **metadata)
        return node.merged() if isinstance(node, Adapted) else node

    adapters_of(module)  # checks its type
    return _with_parts_replaced(module, replace)
