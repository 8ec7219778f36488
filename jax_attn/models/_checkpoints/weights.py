"""Slots pair parameters with PyTorch's tensors, and serve both directions."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_attn._core.checks import Shape
from jax_attn.models._parts import LayerNorm

QKV = ("query", "key", "value")
_MOST_NAMED = 8


class Slot(NamedTuple):
    """Pairs one parameter with the PyTorch tensors, `sources`, from which `convert` makes it.

    `revert` gives the sources back. Slots that share a source give its rows in turn.
    """

    parameter: nnx.Variable
    sources: Mapping[str, Shape]
    convert: Callable[..., np.ndarray] = np.asarray
    revert: Callable[[np.ndarray], Sequence[np.ndarray]] = lambda x: [x]


def _require_plain(name: str, module: Any, *kinds: type) -> None:
    """A wrapper or a subclass may compute something that its parameters alone do not give."""
    if type(module) not in kinds:
        raise ValueError(
            f"the layer for {name} is a {type(module).__name__}, and PyTorch's weights describe "
            f"only a plain {kinds[0].__name__}."
        )


def same(name: str, parameter: nnx.Variable | None) -> Iterator[Slot]:
    if parameter is not None:
        yield Slot(parameter, {name: parameter.shape})


def linear(name: str, module: Any) -> Iterator[Slot]:
    """Yields the slots of an `nnx.Linear` or an `nnx.LinearGeneral`."""
    _require_plain(name, module, nnx.Linear, nnx.LinearGeneral)
    outputs, inputs = (int(np.prod(n)) for n in (module.out_features, module.in_features))
    sources = {f"{name}.weight": (outputs, inputs)}
    yield Slot(module.kernel, sources, np.transpose, lambda x: [x.reshape(inputs, outputs).T])
    if module.bias is not None:
        yield Slot(module.bias, {f"{name}.bias": (outputs,)})


def fused_linear(name: str, modules: Sequence[nnx.LinearGeneral]) -> Iterator[Slot]:
    """Yields the slots of one PyTorch linear layer that joins the outputs of all `modules`."""
    parts = [[*linear(name, module)] for module in modules]
    ends = np.cumsum([math.prod(module.out_features) for module in modules]).tolist()
    for slots, start, end in zip(parts, [0, *ends], ends, strict=False):
        for slot in slots:
            sources = {source: (ends[-1], *shape[1:]) for source, shape in slot.sources.items()}
            yield slot._replace(sources=sources, convert=lambda x, i=start, j=end: x[i:j].T)


def convolution(name: str, module: nnx.Conv) -> Iterator[Slot]:
    _require_plain(name, module, nnx.Conv)
    height, width, inputs, outputs = module.kernel.shape
    sources = {f"{name}.weight": (outputs, inputs, height, width)}
    yield Slot(
        module.kernel,
        sources,
        lambda x: x.transpose(2, 3, 1, 0),
        lambda x: [x.transpose(3, 2, 0, 1)],
    )
    yield from same(f"{name}.bias", module.bias)


def layer_norm(name: str, module: nnx.LayerNorm) -> Iterator[Slot]:
    _require_plain(name, module, nnx.LayerNorm, LayerNorm)
    yield from same(f"{name}.weight", module.scale)
    yield from same(f"{name}.bias", module.bias)


def attention_and_mlp(name: str, block: Any) -> Iterator[Slot]:
    """Yields the attention's and the MLP's slots in a block of transformers' BERT family."""
    for role in QKV:
        yield from linear(f"{name}.attention.self.{role}", getattr(block.attention, role))
    yield from linear(f"{name}.attention.output.dense", block.attention.out)
    yield from linear(f"{name}.intermediate.dense", block.mlp.hidden)
    yield from linear(f"{name}.output.dense", block.mlp.out)


def prefixed(prefix: str, slots: Iterable[Slot]) -> Iterator[Slot]:
    for slot in slots:
        yield slot._replace(sources={prefix + name: shape for name, shape in slot.sources.items()})


def shapes_of(slots: Iterable[Slot]) -> dict[str, Shape]:
    return {name: shape for slot in slots for name, shape in slot.sources.items()}


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more


def as_numpy(name: str, tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # PyTorch's, whose bfloat16 NumPy does not know
        tensor = tensor.detach().cpu()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        tensor = (tensor.float() if is_narrow else tensor).numpy()
    if not isinstance(tensor, np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a tensor or an array, got {type(tensor).__name__}.")
    return np.asarray(tensor)


def renamed(tensors: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """Renames tensors. Those that get the same name must be equal, as tied weights are."""
    result: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for old, tensor in tensors.items():
        new = rename(old)
        first = origins.setdefault(new, old)
        if first != old and not np.array_equal(as_numpy(old, tensor), as_numpy(first, result[new])):
            raise ValueError(f"{first} and {old} are one weight in this model, and they differ.")
        result[new] = tensor
    return result


def _mismatches(shapes: Mapping[str, Shape], tensors: Mapping[str, Any]) -> list[str]:
    found = {name: as_numpy(name, tensors[name]) for name in shapes if name in tensors}
    kinds = {
        "Missing": [name for name in shapes if name not in tensors],
        "Unexpected": sorted(str(name) for name in tensors if name not in shapes),
        "Misshapen": [
            f"{name} is {x.shape} and should be {shapes[name]}"
            for name, x in found.items()
            if x.shape != shapes[name]
        ],
        "Not floating-point": [
            f"{name} is {x.dtype}"
            for name, x in found.items()
            if not jnp.issubdtype(x.dtype, jnp.floating)
        ],
    }
    return [f"{kind}: {listed(items)}." for kind, items in kinds.items() if items]


def _converted(slot: Slot, tensors: Mapping[str, Any]) -> jax.Array:
    old = slot.parameter.get_value()
    value = slot.convert(*(as_numpy(name, tensors[name]) for name in slot.sources))
    # Always a copy: PyTorch may go on to change the tensor in place.
    value = np.array(value, old.dtype, order="C").reshape(old.shape)
    return jax.device_put(value, old.sharding if getattr(old, "committed", True) else None)


def fill(slots: Iterable[Slot], tensors: Mapping[str, Any], source: str, target: str) -> None:
    """Fills every parameter, or raises and fills none."""
    slots = list(slots)
    if mismatches := _mismatches(shapes_of(slots), tensors):
        raise ValueError("\n  ".join([f"{source} does not fit this {target}.", *mismatches]))
    values = [_converted(slot, tensors) for slot in slots]
    for slot, value in zip(slots, values, strict=True):
        slot.parameter.set_value(value)


def tensors_of(slots: Iterable[Slot]) -> dict[str, np.ndarray]:
    """Returns the parameters as new arrays under PyTorch's names, which inverts `fill`."""
    pieces: dict[str, list[np.ndarray]] = {}
    for slot in slots:
        values = slot.revert(np.asarray(slot.parameter.get_value()))
        for (name, shape), value in zip(slot.sources.items(), values, strict=True):
            pieces.setdefault(name, []).append(value.reshape(-1, *shape[1:]))
    return {name: np.ascontiguousarray(np.concatenate(rows)) for name, rows in pieces.items()}


def without_slots(module: nnx.Module, slots: Iterable[Slot]) -> list[str]:
    """The paths of the parameters that PyTorch's counterpart has no place for."""
    placed = {id(slot.parameter) for slot in slots}
    return [
        ".".join(map(str, path))
        for path, member in nnx.iter_graph(module)
        if isinstance(member, nnx.Param) and id(member) not in placed
    ]
